"""One session: its calls, its history and its life."""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self
from urllib.parse import quote

from ._transport import PinfoldError, Transport

LARGEST_OUTPUT = 128 << 20


@dataclass(frozen=True)
class Result:
    """How a call ended, as `pinfold exec --json` has it."""

    step: int
    outcome: str
    exit_code: int | None
    raw_stdout: bytes
    raw_stderr: bytes
    truncated: bool
    """Whether some of the output is missing."""
    duration_ms: float
    changes: list[dict[str, Any]]
    denials: list[dict[str, Any]]
    job: int | None
    budget_left: dict[str, Any]
    errno: int | None

    @classmethod
    def parse(cls, answer: dict[str, Any]) -> Self:
        answer |= {f"raw_{name}": b64decode(answer[name]) for name in ("stdout", "stderr")}
        return cls(**{field.name: answer[field.name] for field in fields(cls)})

    @property
    def stdout(self) -> str:
        return self.raw_stdout.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.raw_stderr.decode(errors="replace")

    @property
    def refusals(self) -> str:
        """The denials, a line each, for a model to read."""
        return "".join(f"pinfold: {denial['subject']}: {denial['reason']}\n" for denial in self.denials)

    def checked(self, path: str) -> Self:
        """Raises what Python's own file functions would, if a file call failed."""
        if self.exit_code != 0:
            kind = PermissionError if self.denials else OSError
            said = (self.stderr + self.refusals).strip()
            raise OSError(self.errno, os.strerror(self.errno), path) if self.errno else kind(said)
        return self


class Tail:
    """The end of a stream."""

    def __init__(self, limit: int) -> None:
        self.limit, self.kept, self.is_cut = limit, bytearray(), False

    def add(self, piece: bytes) -> None:
        self.kept += piece
        if len(self.kept) > self.limit:
            del self.kept[: len(self.kept) - self.limit]
            self.is_cut = True


def encoded(content: str | bytes) -> str:
    return b64encode(content.encode() if isinstance(content, str) else content).decode()


class Session:
    """As a context manager, it stops the session at the end and keeps its work."""

    def __init__(self, transport: Transport, name: str, token: str | None = None) -> None:
        self._transport, self._route = transport, f"/v1/sessions/{quote(name, safe='')}"
        self.name = name
        self.token = token
        """It can make this session's calls, and nothing else."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def exec(
        self,
        argv: Sequence[str],
        *,
        stdin: str | bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        background: bool = False,
        agent: bool = False,
        limit: int = LARGEST_OUTPUT,
        on_output: Callable[[str, bytes], None] | None = None,
    ) -> Result:
        """Each stream comes whole up to `limit` bytes. Of a longer one the result has the end, and is `truncated`.

        With `on_output`, each piece of "stdout" and "stderr" goes there as it comes, and not into the result.
        """
        if isinstance(argv, str):
            raise TypeError('argv is a list of words; for a shell command, use ["sh", "-c", command]')
        request: dict[str, Any] = dict(
            argv=[str(word) for word in argv], stdin=encoded(stdin), cwd=cwd, env=env and dict(env), timeout=timeout
        )
        request |= dict(background=background, agent=agent, encoding="base64")
        if on_output is not None:
            return self._stream(request, on_output)
        # An answer that is not streamed has only what the trace keeps.
        tails = {"stdout": Tail(limit), "stderr": Tail(limit)}
        result = self._stream(request, lambda stream, piece: tails[stream].add(piece))
        return replace(
            result,
            raw_stdout=bytes(tails["stdout"].kept),
            raw_stderr=bytes(tails["stderr"].kept),
            truncated=any(tail.is_cut for tail in tails.values()),
        )

    def _stream(self, request: dict[str, Any], on_output: Callable[[str, bytes], None]) -> Result:
        with self._transport.open("POST", f"{self._route}/exec", stream=True, **request) as response:
            for line in response:
                [(kind, value)] = json.loads(line).items()
                if kind == "result":
                    return Result.parse(value)
                if kind == "error":
                    raise PinfoldError(400, value)
                if kind != "approval":
                    on_output(kind, b64decode(value))
        raise ConnectionError("the server went away during the call")

    def read(self, path: str, *, limit: int | None = None) -> bytes:
        """Raises `OverflowError` for a file larger than `limit`, or than the server sends."""
        result = Result.parse(self._post("read", path=path, limit=limit, encoding="base64")).checked(path)
        if result.truncated:
            raise OverflowError(f"{path} is larger than {len(result.raw_stdout)} bytes")
        return result.raw_stdout

    def write(self, path: str, content: str | bytes) -> Result:
        return Result.parse(self._post("write", path=path, content=encoded(content), encoding="base64")).checked(path)

    def edit(self, path: str, old: str, new: str, *, all: bool = False) -> Result:
        answer = self._post("edit", path=path, old=old, new=new, all=all)
        return Result.parse(answer | {name: encoded(answer[name]) for name in ("stdout", "stderr")}).checked(path)

    def status(self) -> dict[str, Any]:
        return dict(self._transport.ask("GET", self._route))

    def steps(self, after: int = 0) -> Iterator[dict[str, Any]]:
        with self._transport.open("GET", f"{self._route}/steps", after=after) as response:
            yield from map(json.loads, response)

    def diff(self) -> bytes:
        with self._transport.open("GET", f"{self._route}/diff") as response:
            return response.read()

    def job_output(self, job: int) -> dict[str, str]:
        return dict(self._transport.ask("GET", f"{self._route}/jobs/{job}"))

    def kill_job(self, job: int) -> None:
        self._transport.ask("DELETE", f"{self._route}/jobs/{job}")

    def rollback(self, step: int) -> dict[str, Any]:
        return self._post("rollback", step=step)

    def undo(self, step: int) -> dict[str, Any]:
        return self._post("undo", step=step)

    def fork(self, *, at: int | None = None, name: str | None = None) -> "Session":
        forked = self._post("fork", at=at, name=name)
        return Session(self._transport, forked["session"], forked["token"])

    def apply(self, *, branch: str | None = None, dry_run: bool = False) -> dict[str, Any]:
        return self._post("apply", branch=branch, dry_run=dry_run)

    def charge(self, **counters: int) -> None:
        self._post("charge", counters=counters)

    def stop(self) -> None:
        self._post("stop")

    def resume(self) -> None:
        self._post("resume")

    def remove(self, *, force: bool = False) -> None:
        self._transport.ask("DELETE", self._route, force=force)

    def _post(self, verb: str, /, **request: Any) -> dict[str, Any]:
        return dict(self._transport.ask("POST", f"{self._route}/{verb}", **request))
