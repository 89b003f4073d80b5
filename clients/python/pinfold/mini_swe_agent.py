"""An environment for mini-swe-agent: `--environment-class pinfold.mini_swe_agent.PinfoldEnvironment`."""

import os
import platform
import weakref
from contextlib import ExitStack
from typing import Any

from minisweagent.environments.local import LocalEnvironment, LocalEnvironmentConfig

from . import PinfoldError, Result, serve


class PinfoldEnvironmentConfig(LocalEnvironmentConfig):
    policy: str = "default"
    name: str | None = None
    args: list[str] = []
    """More for `pinfold serve`, such as `--image`."""


class PinfoldEnvironment(LocalEnvironment):
    """Runs each command as a call, in one session on a copy of `cwd`. The work stays there until it is applied."""

    config: PinfoldEnvironmentConfig

    def __init__(self, **config: Any) -> None:
        super().__init__(config_class=PinfoldEnvironmentConfig, **config)
        source = self.config.cwd or "."
        with ExitStack() as stack:
            client = stack.enter_context(serve(source, self.config.policy, args=self.config.args))
            self.session = stack.enter_context(client.start(dir=os.path.abspath(source), name=self.config.name))
            self.cleanup = weakref.finalize(self, stack.pop_all().close)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        argv = ["bash", "-c", "exec 2>&1; " + action.get("command", "")]
        timeout = timeout or self.config.timeout
        try:
            output = observed(self.session.exec(argv, cwd=cwd or None, env=self.config.env, timeout=timeout))
        except PinfoldError as error:
            output = failed("", type(error).__name__, str(error))
        self._check_finished(output)
        return output

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        # The local environment adds the host's variables, which a session must not learn.
        return self.config.model_dump() | platform.uname()._asdict() | more


def observed(result: Result) -> dict[str, Any]:
    output = result.stdout + result.stderr
    if result.outcome == "timed_out":
        return failed(output, "TimeoutExpired", f"it timed out.\n{result.refusals}")
    if result.truncated:
        why = f"it exited with {result.exit_code}, and only the last {len(result.raw_stdout)} bytes of its output are kept"
        return failed(output, "OverflowError", why)
    return {"output": output, "returncode": result.exit_code, "exception_info": result.refusals}


def failed(output: str, kind: str, why: str) -> dict[str, Any]:
    """In the form that mini-swe-agent's own environments give a command that they could not see through."""
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"The command did not complete as it should: {why}",
        "extra": {"exception_type": kind, "exception": why},
    }
