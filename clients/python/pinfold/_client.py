"""Reaching a server, or starting one."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ._session import Session
from ._transport import PinfoldError, Transport


class Client:
    def __init__(self, url: str, token: str) -> None:
        """`url` is `http://HOST:PORT` or `unix:PATH`. `token` is the server's, or one session's."""
        self._transport = Transport(url, token)
        self.url = url

    def start(
        self,
        *,
        name: str | None = None,
        dir: str | None = None,
        policy: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Session:
        started = self._transport.ask("POST", "/v1/sessions", name=name, dir=dir, policy=policy, labels=labels)
        return Session(self._transport, started["session"], started["token"])

    def session(self, name: str) -> Session:
        return Session(self._transport, name)

    def sessions(self) -> list[Session]:
        listed = self._transport.ask("GET", "/v1/sessions")
        return [Session(self._transport, one["session"], one["token"]) for one in listed]


@contextmanager
def serve(
    source: str | os.PathLike[str] = ".", policy: str | os.PathLike[str] = "default", *, args: Sequence[str] = ()
) -> Iterator[Client]:
    """Runs a private `pinfold serve`, with any further `args`. `$PINFOLD_BIN` names the binary if it is not on PATH."""
    with tempfile.TemporaryDirectory(prefix="pinfold-") as folder:
        command = [os.environ.get("PINFOLD_BIN", "pinfold"), "serve", "--json", "--until-eof", *args]
        command += [f"--listen=unix:{folder}/socket", f"--source={source}", f"--policy={policy}"]
        # In a session of its own, so that after Ctrl-C it is still there to stop what it started.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as server:
            said = json.loads((server.stdout and server.stdout.readline()) or "{}")
            if "url" not in said:
                raise PinfoldError(500, said.get("error", {"message": "pinfold serve did not start"}))
            try:
                yield Client(said["url"], Path(said["token_file"]).read_text().strip())
            finally:
                server.terminate()
