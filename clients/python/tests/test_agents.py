"""Real agents, with scripted models."""

import json
import subprocess
import sys
from pathlib import Path

import codex_cli_bin
import pytest
from conftest import CHECK, log, pinfold
from scripted_model import ScriptedModel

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


def test_mini_swe_agent_works_through_the_environment_class(project: Path) -> None:
    said = subprocess.check_output([sys.executable, "-c", MINI, "pinfold.mini_swe_agent.PinfoldEnvironment"], text=True)
    assert said.splitlines()[-1] == "Submitted"
    assert json.loads(pinfold("status", "last", "--json"))["state"] == "stopped"
    assert_mended(project, COMMANDS)


def test_mini_swe_agent_works_whole_as_an_agent(project: Path) -> None:
    Path("../policy.toml").write_text(f"filesystem.read = {json.dumps([sys.prefix, sys.base_prefix])}")
    said = pinfold("run", "--agent", "--policy", "../policy.toml", "--", sys.executable, "-c", MINI, "local")
    assert said.splitlines()[-1] == "Submitted"
    assert_mended(project, COMMANDS)


def test_codex_edits_a_file_as_an_agent_without_seeing_its_key(project: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    commands = [*COMMANDS[:3], "env; cat ~/.codex/auth.json"]
    with ScriptedModel(list(commands), project.parent) as model:
        host = f"127.0.0.1:{model.server_port}"
        (Path.home() / ".codex").mkdir()
        (Path.home() / ".codex/config.toml").write_text(
            f'openai_base_url = "https://{host}/v1"\nmodel = "my-choice"\n' + pinfold("mcp", "--print-config", "codex")
        )
        # The built-in policy, with the key sent to the scripted server in place of the real one.
        Path("../policy.toml").write_text(
            f'extends = "codex"\nsecrets.OPENAI_API_KEY = {{ env = "KEY", hosts = ["{host}"] }}'
        )
        monkeypatch.setenv("KEY", "sk-the-real-value")
        monkeypatch.setenv("SSL_CERT_FILE", str(project.parent / "ca.pem"))
        monkeypatch.setenv("PATH", f"{Path(codex_cli_bin.__file__).parent / 'bin'}:/usr/bin:/bin")
        assert pinfold("run", "--agent", "--policy", "../policy.toml", "--", "codex", "exec", "Mend add") == "Done.\n"
        model.shutdown()
    assert set(model.logins) == {"Bearer sk-the-real-value"}
    assert model.requests[0]["model"] == "my-choice"
    assert "placeholder" in str(model.requests[-1]) and "real-value" not in str(model.requests)
    assert [denial for step in log("last") for denial in step["denials"]] == []
    assert {made["target"]["port"] for step in log("last") for made in step["connections"]} == {model.server_port}
    assert_mended(project, commands)
