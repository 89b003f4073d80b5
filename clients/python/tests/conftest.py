"""These tests need `$PINFOLD_BIN`, and the packages in requirements.txt."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

PINFOLD = os.environ["PINFOLD_BIN"]
CHECK = "python3 -B -c 'from calc import add; assert add(2, 2) == 4'"


def pinfold(*args: str) -> str:
    return subprocess.run(
        [PINFOLD, *args], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def log(session: str) -> list[Any]:
    return [json.loads(line) for line in pinfold("log", session, "--json").splitlines()]


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture(autouse=True)
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """A small repository with one fault, as the current folder, with a home and a state folder of its own."""
    source = tmp_path / "source"
    source.mkdir()
    (tmp_path / "home").mkdir()
    (source / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    monkeypatch.chdir(source)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    subprocess.run(
        "git init -q && git add -A && git -c user.name=T -c user.email=t@example.com commit -qm base",
        shell=True,
        check=True,
    )
    yield source
    for session in json.loads(pinfold("ls", "--json")):
        pinfold("rm", "--force", session["session"])
