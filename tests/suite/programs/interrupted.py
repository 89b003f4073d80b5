"""Links, renames, allocates and execs while signals keep coming. Prints how many calls failed."""

import os
import signal
import sys
import threading
import time

source = sys.argv[1]
failures = 0
signals = 0


def count(*_: object) -> None:
    global signals
    signals += 1


def work(name: str) -> None:
    global failures
    with open(name, "w") as file:
        for _ in range(1000):
            try:
                os.link(name, f"{name}.new")
                os.replace(f"{name}.new", f"{name}.last")
                os.unlink(f"{name}.last")
                os.posix_fallocate(file.fileno(), 0, 1)
                os.kill(os.getpid(), signal.SIGWINCH)
                os.execv("/no/such/program", ["program"])
            except FileNotFoundError:
                pass
            except InterruptedError:
                failures += 1
                if os.path.exists(f"{name}.new"):
                    os.unlink(f"{name}.new")


def have_children() -> None:
    while True:
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)


signal.signal(signal.SIGALRM, count)
signal.signal(signal.SIGRTMIN, count)
if source == "timer":
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
elif source == "children":
    signal.signal(signal.SIGCHLD, count)
    # SIGCHLD goes to the thread that made the child, unless that one blocks it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    threading.Thread(target=have_children).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
elif os.fork() == 0:
    parent = os.getppid()
    signal.signal(signal.SIGRTMIN, signal.SIG_IGN)
    while os.getppid() == parent:
        os.kill(0 if source == "group" else parent, signal.SIGRTMIN)
        time.sleep(0.001)
    os._exit(0)
while signals == 0:
    time.sleep(0.001)
work("main")
# A thread that is made later, and is the only one to take the signals.
thread = threading.Thread(target=work, args=["thread"])
thread.start()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGRTMIN])
thread.join()
print(failures, flush=True)
# An orderly exit would drop the handlers while the signals still come.
os._exit(0)
