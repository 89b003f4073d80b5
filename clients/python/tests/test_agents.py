"""Real agents, with scripted models."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import codex_cli_bin
import pytest
from conftest import CHECK, PINFOLD, log, pinfold
from minisweagent.environments.local import LocalEnvironment
from scripted_model import ScriptedModel

from pinfold.mini_swe_agent import PinfoldEnvironment

COMMANDS = [CHECK, "sed -i 's/a - b/a + b/' calc.py", CHECK, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
MINI = f"""
import sys
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output
model = DeterministicModel(outputs=[make_output("", [{{"command": command}}], 0) for command in {COMMANDS!r}])
environment = get_environment({{"environment_class": sys.argv[1]}})
print(DefaultAgent(model, environment, system_template="", instance_template="").run("Mend add")["exit_status"])
"""


def assert_mended(project: Path, commands: list[str]) -> None:
    steps = [step for step in log("last") if step["tool"] == "exec"]
    assert len(steps) == len(commands)
    assert all(step["argv"][-1].endswith(command) for step, command in zip(steps, commands))
    assert [step["exit_code"] for step in steps[:3]] == [1, 0, 0]
    assert steps[1]["changes"] == [{"path": "calc.py", "kind": "modified"}]
    assert "a - b" in (project / "calc.py").read_text()
    pinfold("apply", "last")
    assert "a + b" in (project / "calc.py").read_text()


def run_codex(
    model: ScriptedModel, project: Path, monkeypatch: pytest.MonkeyPatch, settings: str, policy: str = ""
) -> str:
    host = f"127.0.0.1:{model.server_port}"
    (Path.home() / ".codex").mkdir()
    (Path.home() / ".codex/config.toml").write_text(
        f'openai_base_url = "https://{host}/v1"\nmodel = "my-choice"\n{settings}'
    )
    # The built-in policy, with the key sent to the scripted server in place of the real one.
    Path("../policy.toml").write_text(
        f'extends = "codex"\nsecrets.OPENAI_API_KEY = {{ env = "KEY", hosts = ["{host}"] }}\n{policy}'
    )
    monkeypatch.setenv("KEY", "sk-the-real-value")
    monkeypatch.setenv("SSL_CERT_FILE", str(project.parent / "ca.pem"))
    monkeypatch.setenv("PATH", f"{Path(codex_cli_bin.__file__).parent / 'bin'}:/usr/bin:/bin")
    try:
        return pinfold("run", "--agent", "--policy", "../policy.toml", "--", "codex", "exec", "Mend add")
    finally:
        model.shutdown()


def serve_mcp(listener: socket.socket) -> None:
    with listener.accept()[0] as client:
        subprocess.run([PINFOLD, "mcp", "--wait", "10m"], stdin=client, stdout=client)


def test_mini_swe_agent_works_through_the_environment_class(project: Path) -> None:
    said = subprocess.check_output([sys.executable, "-c", MINI, "pinfold.mini_swe_agent.PinfoldEnvironment"], text=True)
    assert said.splitlines()[-1] == "Submitted"
    assert json.loads(pinfold("status", "last", "--json"))["state"] == "stopped"
    assert_mended(project, COMMANDS)


def test_mini_swe_agent_sees_what_its_own_environment_would_show() -> None:
    ours, theirs = PinfoldEnvironment(), LocalEnvironment()
    for command, timeout in (
        ("seq 400000; seq 400000 >&2; exit 3", 600),
        (r"printf 'a\377b'", 600),
        ("echo begun; sleep 600", 3),
        ("echo \0", 600),
    ):
        seen, wanted = (environment.execute({"command": command}, timeout=timeout) for environment in (ours, theirs))
        assert (seen["output"] == wanted["output"], seen["returncode"]) == (True, wanted["returncode"]), command
        assert seen.keys() == wanted.keys() and bool(seen["exception_info"]) == bool(wanted["exception_info"])
    flood = ours.execute({"command": "head -c 129M /dev/zero; echo end"}, timeout=600)
    assert flood["output"].endswith("end\n") and "only the last" in flood["exception_info"]
    ours.cleanup()


def test_codex_shows_its_model_each_result_whole(project: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    commands = ["seq 3000 | xargs touch; seq 90000; seq 90000 >&2", "seq 90000; git push"]
    with (
        ScriptedModel(list(commands), project.parent, over_mcp=True) as model,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        # Codex runs in a session, where it can reach only these two, and `pinfold mcp` runs outside.
        relay = ["-c", "exec 3<>/dev/tcp/127.0.0.1/7000; cat <&3 & cat >&3"]
        settings = f"mcp_servers.outside = {{ command = 'bash', args = {json.dumps(relay)}, required = true }}"
        forward = f"network.forward.7000 = '127.0.0.1:{listener.getsockname()[1]}'"
        threading.Thread(target=serve_mcp, args=[listener], daemon=True).start()
        assert run_codex(model, project, monkeypatch, settings, forward) == "Done.\n"
    shown = [item["output"] for item in model.requests[-1]["input"] if item["type"] == "function_call_output"]
    made, refused = (json.loads(output[output.index("{") :]) for output in shown)
    assert made["totals"] == {"changes": 3000} and "read_more" in made["hints"][-1]
    assert "commit locally" in refused["denials"][0]["reason"]
    assert "truncated…" not in str(shown)


def test_mini_swe_agent_works_whole_as_an_agent(project: Path) -> None:
    Path("../policy.toml").write_text(f"filesystem.read = {json.dumps([sys.prefix, sys.base_prefix])}")
    said = pinfold("run", "--agent", "--policy", "../policy.toml", "--", sys.executable, "-c", MINI, "local")
    assert said.splitlines()[-1] == "Submitted"
    assert_mended(project, COMMANDS)


def test_codex_edits_a_file_as_an_agent_without_seeing_its_key(project: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    commands = [*COMMANDS[:3], "env; cat ~/.codex/auth.json"]
    with ScriptedModel(list(commands), project.parent) as model:
        assert run_codex(model, project, monkeypatch, pinfold("mcp", "--print-config", "codex")) == "Done.\n"
    assert set(model.logins) == {"Bearer sk-the-real-value"}
    assert model.requests[0]["model"] == "my-choice"
    assert "placeholder" in str(model.requests[-1]) and "real-value" not in str(model.requests)
    assert [denial for step in log("last") for denial in step["denials"]] == []
    assert {made["target"]["port"] for step in log("last") for made in step["connections"]} == {model.server_port}
    assert_mended(project, commands)
