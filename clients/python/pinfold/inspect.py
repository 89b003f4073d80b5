"""A sandbox provider for Inspect: `Task(sandbox="pinfold")`, or `("pinfold", "policy.toml")`."""

import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal, overload

from anyio import to_thread
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import PinfoldError, serve
from ._transport import on_connect

LARGEST_READ = 128 << 20
"""The most that the server sends of a file."""


class PinfoldConfig(BaseModel, frozen=True):
    policy: str = "default"
    source: str | None = None
    """The default is an empty folder."""
    args: tuple[str, ...] = ()
    """More for `pinfold serve`, such as `--image`."""


@sandboxenv(name="pinfold")
class PinfoldSandbox(SandboxEnvironment):
    """Each sample is one session, which is stopped at the end and kept for review."""

    def __init__(self, task_name: str, config: PinfoldConfig) -> None:
        super().__init__()
        with ExitStack() as stack:
            source = config.source or stack.enter_context(tempfile.TemporaryDirectory(prefix="inspect-"))
            client = stack.enter_context(serve(source, config.policy, args=config.args))
            self.session = stack.enter_context(
                client.start(dir=os.path.abspath(source), labels={"inspect.task": task_name})
            )
            self._stack = stack.pop_all()

    @classmethod
    def config_deserialize(cls, config: dict[str, object]) -> BaseModel:
        return PinfoldConfig.model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        own = PinfoldConfig.model_validate({"policy": config} if isinstance(config, str) else config or {})
        return {"default": await to_thread.run_sync(cls, task_name, own)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await to_thread.run_sync(environment.as_type(PinfoldSandbox)._stack.close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        refuse_other_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        call = partial(self.session.exec, cmd, stdin=input or b"", cwd=cwd, env=env, timeout=timeout, limit=limit)
        sockets: list[socket.socket] = []
        earlier = on_connect.set(sockets.append)
        try:
            result = await to_thread.run_sync(call, abandon_on_cancel=True)
        except PinfoldError as error:
            if (await to_thread.run_sync(self.session.status))["state"] == "stopped":
                raise SandboxUnavailableError(str(error)) from error
            raise
        finally:
            on_connect.reset(earlier)
            for left in sockets:
                with suppress(OSError):
                    left.shutdown(socket.SHUT_RDWR)
        if result.outcome == "timed_out":
            raise SandboxTimeoutError(result.refusals.strip(), result.stdout + result.stderr, reason="command")
        if result.truncated:
            stated = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(stated, result.stdout + result.stderr + result.refusals)
        if result.errno:
            result.checked(cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code or 0, result.stdout, result.stderr + result.refusals)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        refuse_other_user(user)
        await to_thread.run_sync(self.session.write, file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        refuse_other_user(user)
        try:
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
            content = await to_thread.run_sync(partial(self.session.read, file, limit=limit))
        except OverflowError:
            stated = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(stated if limit <= LARGEST_READ else "128 MiB", None) from None
        return content.decode() if text else content


def refuse_other_user(user: str | None) -> None:
    if user is not None:
        raise SandboxUserUnsupportedError(f"a Pinfold session has one user, and can't act as {user!r}")
