"""Random file operations in the current folder, for the model test.

`churn.py SEED` changes the folder, `churn.py load` makes it the listing on standard input,
and both then print a listing: hex path -> [kind, mode, hex content, mtime].
"""

import json
import mmap
import os
import random
import shutil
import stat
import sys

NAMES = [b"a", b"b", b"c", b"d", b" lead", b"new\nline", "日本語".encode(), b"\xff", b"-rf", b"x" * 200]
Listing = dict[str, tuple[str, int, str, int]]


def walk(folder: bytes = b"") -> list[bytes]:
    found = []
    for name in sorted(os.listdir(folder or b".")):
        path = os.path.join(folder, name)
        found += [path] + (walk(path) if is_folder(path) else [])
    return found


def is_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def remove(path: bytes) -> None:
    if is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def write(path: bytes, content: bytes, mode: str = "wb") -> None:
    with open(path, mode) as file:
        file.write(content)


def change_file(dice: random.Random, file: bytes, spare: bytes) -> None:
    before = os.stat(file)
    choice = dice.randrange(5)
    if choice == 0:
        write(file, dice.randbytes(8), "ab")
    elif choice == 1:
        write(file, dice.randbytes(before.st_size), "r+b")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif choice == 2:
        os.chmod(file, dice.choice([0o600, 0o644, 0o755]))
    elif choice == 3 and before.st_size:
        with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
            mapped[0] = dice.randrange(256)
    elif not os.path.lexists(spare):
        os.link(file, spare)
        write(spare, b"by another name", "ab")
        os.unlink(spare)


def churn(dice: random.Random) -> None:
    paths = walk()
    folders = [path for path in paths if is_folder(path)]
    files = [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]
    place = os.path.join(dice.choice([b"", *folders]), dice.choice(NAMES))
    choice = dice.randrange(100)
    if choice < 30 and files:
        change_file(dice, dice.choice(files), place)
    elif choice < 45 and paths:
        moved = dice.choice(dice.choice([folders or paths, paths]))
        if not (place + b"/").startswith(moved + b"/") and not moved.startswith(place + b"/"):
            remove(place)
            os.rename(moved, place)
    elif choice < 52 and paths:
        remove(dice.choice(paths))
    elif choice < 55 and folders:
        os.chmod(dice.choice(folders), dice.choice([0o700, 0o755]))
    elif choice < 57 and len(files) > 1:
        # More events than the kernel queues.
        for turn in range(20_000):
            os.utime(files[turn % 2])
    elif choice < 59 and not os.path.lexists(place):
        os.mkdir(place)
        for number in range(140):
            write(os.path.join(place, b"%d" % number), b"one of many")
    else:
        remove(place)
        if choice < 65:
            os.symlink(dice.choice([b"nowhere", b"/etc", b".."]), place)
        elif choice < 80:
            os.mkdir(place)
        else:
            write(place, dice.randbytes(dice.choice([0, 10, 5000])))


def load(wanted: Listing) -> None:
    for name in os.listdir(b"."):
        remove(name)
    for key, (kind, mode, content, _) in sorted(wanted.items()):
        path = bytes.fromhex(key)
        if kind == "link":
            os.symlink(bytes.fromhex(content), path)
            continue
        if kind == "folder":
            os.mkdir(path)
        else:
            write(path, bytes.fromhex(content))
        os.chmod(path, mode)


def describe(path: bytes) -> tuple[str, int, str, int]:
    status = os.lstat(path)
    if os.path.islink(path):
        kind, content = "link", os.readlink(path)
    elif os.path.isdir(path):
        kind, content = "folder", b""
    else:
        with open(path, "rb") as file:
            kind, content = "file", file.read()
    return kind, stat.S_IMODE(status.st_mode), content.hex(), status.st_mtime_ns


def main() -> None:
    os.umask(0o022)
    if sys.argv[1] == "load":
        load(json.load(sys.stdin))
    elif sys.argv[1] != "list":
        dice = random.Random(int(sys.argv[1]))
        for _ in range(dice.randrange(1, 8)):
            churn(dice)
    json.dump({path.hex(): describe(path) for path in walk()}, sys.stdout)


main()
