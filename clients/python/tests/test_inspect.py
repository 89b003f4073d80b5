"""Inspect's own conformance suite, and a whole evaluation."""

import subprocess
from collections.abc import AsyncIterator

import inspect_ai
import pytest
from conftest import log, pinfold
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, TaskState, solver
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandbox,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from pinfold.inspect import PinfoldSandbox

pytestmark = pytest.mark.anyio
NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest) -> AsyncIterator[SandboxEnvironment]:
    if request.node.originalname in NEED_A_SECOND_USER:
        request.node.add_marker(pytest.mark.xfail(reason="a session has one user", strict=True))
    environments = await PinfoldSandbox.sample_init("self-check", None, {})
    yield environments["default"]
    await PinfoldSandbox.sample_cleanup("self-check", None, environments, False)


async def test_output_is_whole_up_to_inspects_limit_and_an_error_past_it(sandbox_env: SandboxEnvironment) -> None:
    whole = subprocess.check_output(["seq", "400000"], text=True)
    result = await sandbox_env.exec(["sh", "-c", "seq 400000; seq 400000 >&2"])
    assert (result.stdout == whole, result.stderr == whole) == (True, True)
    assert len((await sandbox_env.exec(["head", "-c", "10M", "/dev/zero"])).stdout) == 10 << 20
    for redirection in ("", ">&2"):
        with pytest.raises(OutputLimitExceededError, match="10 MiB") as caught:
            await sandbox_env.exec(["sh", "-c", f"seq 2000000 {redirection}"])
        assert caught.value.truncated_output.endswith("\n2000000\n")


async def test_a_timeout_and_a_stopped_session_are_inspects_own_errors(sandbox_env: SandboxEnvironment) -> None:
    with pytest.raises(SandboxTimeoutError) as caught:
        await sandbox_env.exec(["sh", "-c", "echo begun; sleep 600"], timeout=3)
    assert (caught.value.reason, caught.value.truncated_output) == ("command", "begun\n")
    pinfold("stop", "last")
    with pytest.raises(SandboxUnavailableError, match="stopped"):
        await sandbox_env.exec(["true"])


def test_an_evaluation_runs_in_a_session_that_is_kept() -> None:
    @solver
    def look():
        async def solve(state: TaskState, generate: Generate) -> TaskState:
            state.output.completion = (await sandbox().exec(["sh", "-c", "cat given; git push"])).stderr
            return state

        return solve

    task = inspect_ai.Task([Sample("go", files={"given": "text"})], solver=look(), sandbox="pinfold")
    [result] = inspect_ai.eval(task, model="mockllm/model", log_dir="../logs", display="none")
    assert result.status == "success"
    assert "git push: commit locally" in result.samples[0].output.completion
    assert ["write", "given"] in [[step["tool"], step["argv"][0]] for step in log("last")]
