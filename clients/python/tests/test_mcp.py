"""`pinfold mcp`, through the official client, which checks each result against its tool's schema."""

import json
import os
import subprocess
import tomllib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import pytest
from conftest import CHECK, PINFOLD, log, pinfold
from mcp import ClientSession, StdioServerParameters, stdio_client

pytestmark = pytest.mark.anyio


class Model:
    def __init__(self, session: ClientSession) -> None:
        self.session = session

    async def ok(self, tool: str, **arguments: Any) -> Any:
        result = await self.session.call_tool(tool, arguments)
        assert not result.is_error, result
        return result.structured_content

    async def error(self, tool: str, **arguments: Any) -> str:
        result = await self.session.call_tool(tool, arguments)
        assert result.is_error, result
        return result.content[0].text


@asynccontextmanager
async def connected(*args: str) -> AsyncIterator[Model]:
    server = StdioServerParameters(command=PINFOLD, args=["mcp", *args], env=dict(os.environ))
    with open("../mcp.log", "a") as errors:
        async with stdio_client(server, errors) as streams, ClientSession(*streams) as session:
            await session.initialize()
            yield Model(session)


async def test_a_model_edits_tests_is_refused_runs_out_of_budget_and_rolls_back() -> None:
    Path("../policy.toml").write_text("budget.calls = 6")
    async with connected("--policy", "../policy.toml", "--name", "s") as model:
        tools = {tool.name: tool for tool in (await model.session.list_tools()).tools}
        assert tools["read_file"].annotations.read_only_hint and not tools["exec"].annotations.read_only_hint
        assert not {"apply", "approve", "extend", "submit_plan"} & set(tools)
        assert (await model.ok("exec", command=CHECK))["exit_code"] == 1
        edited = await model.ok("edit_file", path="calc.py", old="a - b", new="a + b")
        assert (await model.ok("exec", command=CHECK))["exit_code"] == 0
        assert 'rule:       "git push"' in await model.error("exec", command="git push")
        await model.ok("write_file", path="new/file", content="é\n" * 3)
        assert (await model.ok("read_file", path="new/file", offset=2, limit=1))["stdout"] == "é\n"
        assert "budget.calls" in await model.error("exec", command="true")
        assert "missing field `command`" in await model.error("exec")
        assert "+    return a + b" in (await model.ok("diff"))["text"]
        await model.ok("rollback", step=edited["step"])
        assert (await model.ok("diff", names_only=True))["text"] == "M calc.py\n"
        assert [step["step"] for step in (await model.ok("history", limit=2))["steps"]] == [7, 8]
    assert json.loads(pinfold("status", "s", "--json"))["state"] == "stopped"
    assert pinfold("diff", "s", "--name-status") == "M\tcalc.py\n"
    async with connected("--name", "s", "--resume") as model:
        assert "budget.calls" in await model.error("exec", command="true")


async def test_long_output_and_long_files_come_in_pages() -> None:
    whole = "".join(f"{number}\n" for number in range(1, 30001))
    async with connected() as model:
        ran = await model.ok("exec", command="seq 30000 | tee long")
        assert ran["truncated"] and ran["stdout"].startswith("1\n") and ran["stdout"].endswith("\n30000\n")
        for tool, arguments, offset in (("job_output", {"job": ran["call"]}, 0), ("read_file", {"path": "long"}, 1)):
            pages = []
            while offset is not None:
                page = await model.ok(tool, **arguments, offset=offset)
                pages.append(page["stdout"])
                offset = page["next_offset"]
            assert len(pages) > 2 and "".join(pages) == whole


async def test_a_result_that_was_cut_fits_its_schema_and_leads_to_the_rest() -> None:
    async with connected("--wait", "10m") as model:
        command = "seq -f é%0200g 3000 | xargs touch; seq 9000; for n in $(seq 20); do git push $n $(seq 900); done; :"
        ran = await model.ok("exec", command=command)
        assert ran["totals"] == {"changes": 3000, "denials": 20}
        rest = await model.ok("read_more", result=1)
        back = await model.ok("rollback", step=0)
        assert "read_more with result 1" in ran["hints"][-1] and rest["next_offset"] and back["changes"]
        assert all(len(json.dumps(result)) < 12_000 for result in (ran, rest, back))


async def test_a_long_command_reports_progress_and_becomes_a_job() -> None:
    heard = []

    async def hear(progress: float, total: float | None, message: str | None) -> None:
        heard.append(message)

    async with connected("--wait", "3s") as model:
        command = "echo begun; until test -e /tmp/go; do sleep 0.1; done; echo ended"
        first = (await model.session.call_tool("exec", {"command": command}, progress_callback=hear)).structured_content
        assert (first["outcome"], first["stdout"], heard[0]) == ("running", "begun\n", "running for 2s")
        await model.ok("exec", command="touch /tmp/go")
        last = await model.ok("job_output", job=first["job"])
        assert (last["exit_code"], last["stdout"]) == (0, "begun\nended\n")

        job = (await model.ok("exec", command="sleep 600", background=True))["job"]
        assert (await model.ok("job_output", job=job))["outcome"] == "running"
        await model.ok("kill_job", job=job)
        assert "interrupted" in await model.error("job_output", job=job)

        job = (await model.ok("exec", command="sleep 0.5; git push", background=True))["job"]
        assert 'rule:       "git push"' in await model.error("job_output", job=job)
        assert "takes no input" in await model.error("exec", command="cat", background=True, stdin="lost")


async def test_a_line_that_is_longer_than_a_page_is_cut_and_says_so() -> None:
    Path("wide").write_text("x" * 200_000 + "\nlast\n")
    async with connected() as model:
        page = await model.ok("read_file", path="wide")
        assert len(page["stdout"]) < 12_000 and "this line goes on" in page["stdout"]
        assert (await model.ok("read_file", path="wide", offset=page["next_offset"]))["stdout"] == "last\n"


async def test_cancelling_a_request_kills_its_command() -> None:
    async with connected("--name", "s", "--wait", "10m") as model:
        async with anyio.create_task_group() as group:
            group.start_soon(model.session.call_tool, "exec", {"command": "sleep 600"})
            while "sleep" not in pinfold("jobs", "s"):
                await anyio.sleep(0.05)
            group.cancel_scope.cancel()
        with anyio.fail_after(60):
            while not log("s"):
                await anyio.sleep(0.05)
        assert log("s")[0]["outcome"] == "interrupted"


async def test_a_task_waits_for_its_plan_and_is_verified() -> None:
    check = f"check = [{{ name = 'unit', run = {json.dumps(CHECK)} }}]"
    Path("../task.toml").write_text(
        f"[[task]]\nid = 't'\ndir = 'source'\ngoal = 'Mend add'\nplan = 'approved'\n{check}"
    )
    async with connected("--task", "../task.toml") as model:
        mend = dict(path="calc.py", old="a - b", new="a + b")
        assert "Read-only" in await model.error("edit_file", **mend)
        await model.ok("submit_plan", text="Change the sign")
        pinfold("approve", "t:plan")
        assert not (await model.ok("verify"))["passed"]
        await model.ok("edit_file", **mend)
        await model.ok("note", text="It was the sign", kind="decision")
        assert (await model.ok("verify"))["passed"]
        assert (await model.ok("handoff"))["notes"] == [{"kind": "decision", "text": "It was the sign"}]
        await model.ok("block", text="Needs a review")
        assert "stopped" in await model.error("exec", command="true")
    again = subprocess.run(
        [PINFOLD, "mcp", "--task", "../task.toml", "--resume"], input="", capture_output=True, text=True
    )
    assert again.returncode == 1 and "is blocked" in again.stderr


def test_each_client_gets_settings_that_it_can_parse(project: Path) -> None:
    Path("../my policy.toml").write_text("")
    files = {}
    for client in ("claude", "codex", "cursor"):
        printed = json.loads(pinfold("mcp", "--print-config", client, "--policy=../my policy.toml", "--json"))
        for file in printed["files"]:
            files[file["path"]] = files.get(file["path"], "") + file["content"]
    args = ["mcp", "--policy", str(project.parent / "my policy.toml")]
    codex = tomllib.loads(files["~/.codex/config.toml"])
    assert codex["mcp_servers"]["pinfold"]["args"] == args and not codex["features"]["shell_tool"]
    assert json.loads(files[".mcp.json"])["mcpServers"]["pinfold"]["args"] == [*args, "--dir", str(project)]
    assert "Bash" in json.loads(files[".claude/settings.json"])["permissions"]["deny"]
    assert "Shell(*)" in json.loads(files[".cursor/cli.json"])["permissions"]["deny"]
    assert pinfold("ls", "--json") == "[]\n"
