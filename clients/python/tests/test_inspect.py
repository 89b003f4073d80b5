"""Inspect's own conformance suite, and a whole evaluation."""

from collections.abc import AsyncIterator

import inspect_ai
import pytest
from conftest import log
from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, TaskState, solver
from inspect_ai.util import SandboxEnvironment, sandbox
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
