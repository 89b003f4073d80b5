"""`pinfold serve`, through the client and as plain HTTP."""

import inspect
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import pytest
from conftest import PINFOLD, log, pinfold
from openapi_spec_validator import validate

from pinfold import Client, PinfoldError, Session, serve


class Server:
    def __init__(self, url: str, token: str) -> None:
        self.url, self.token, self.client = url, token, Client(url, token)

    def request(self, line: str, body: Any = None, **headers: str) -> HTTPResponse:
        connection = HTTPConnection(self.url.removeprefix("http://"))
        headers = {"Authorization": f"Bearer {self.token}", "Connection": "close"} | headers
        connection.request(*line.split(), body and json.dumps(body), headers)
        return connection.getresponse()


@contextmanager
def server(*args: str) -> Iterator[Server]:
    with subprocess.Popen([PINFOLD, "serve", "--json", "--listen", "0", *args], stdout=subprocess.PIPE) as process:
        try:
            said = json.loads(process.stdout.readline())
            yield Server(said["url"], Path(said["token_file"]).read_text().strip())
        finally:
            process.kill()


def status_of(act: Any, *args: Any, **more: Any) -> int:
    with pytest.raises(PinfoldError) as caught:
        act(*args, **more)
    return caught.value.status


def test_the_client_works_in_a_session_and_brings_the_work_home(project: Path) -> None:
    with serve() as client, client.start() as session:
        session.edit("calc.py", "a - b", "a + b")
        session.write("bytes", b"\xff\0")
        assert session.read("bytes") == b"\xff\0"
        assert session.exec(["git", "push"]).outcome == "denied"
        pieces = []
        assert (
            session.exec(["cat"], stdin="x" * 3_000_000, on_output=lambda _, piece: pieces.append(piece)).exit_code == 0
        )
        assert b"".join(pieces) == b"x" * 3_000_000
        with session.fork(at=1) as fork:
            pytest.raises(FileNotFoundError, fork.read, "bytes")
        job = session.exec(["sleep", "600"], background=True).job
        session.kill_job(job)
        assert session.job_output(job) == {"stdout": "", "stderr": ""}
        session.undo(2)
        assert b"+    return a + b" in session.diff() and b"bytes" not in session.diff()
        assert [step["tool"] for step in session.steps(after=5)] == ["exec", "undo"]
        assert status_of(session.remove) == 409
        session.apply()
    assert "a + b" in (project / "calc.py").read_text()


def test_a_request_gets_only_what_the_operator_named(project: Path) -> None:
    Path("../other").mkdir()
    Path("link").symlink_to("../other")
    Path("../team.toml").write_text("")
    pinfold("start", "--name", "private", "--allow", "*")
    with server("--policy", "../team.toml", "--policy", "readonly") as running:
        client = running.client
        for outside in (
            {"dir": "../other"},
            {"dir": "link"},
            {"dir": "/"},
            {"policy": "default"},
            {"policy": "../team.toml"},
        ):
            assert status_of(client.start, **outside) == 403
        assert status_of(client.session("private").status) == 404
        mine, other = client.start(policy="team"), client.start(policy="readonly")
        assert {session.name for session in client.sessions()} == {mine.name, other.name}

        holder = Client(running.url, mine.token)
        own = holder.session(mine.name)
        assert own.exec(["true"]).exit_code == 0
        assert [status_of(act) for act in (own.apply, own.fork, own.stop, own.remove)] == [403] * 4
        assert [status_of(act) for act in (holder.session(other.name).status, holder.start, holder.sessions)] == [
            401
        ] * 3

        route = f"/v1/sessions/{mine.name}"
        assert running.request(f"GET {route}").status == 200
        assert running.request(f"GET {route}", Authorization="").status == 401
        assert running.request(f"GET {route}", Host="rebound.example.com").status == 403
        assert running.request(f"GET {route}", Origin="http://page.example.com").status == 403
        assert running.request(f"POST {route}/exec", **{"Content-Length": str(200 << 20)}).status == 413
        assert b"unknown field `allow`" in running.request("POST /v1/sessions", {"allow": ["*"]}).read()


def test_no_argument_of_the_client_lifts_a_bound_for_a_sessions_token() -> None:
    Path("../policy.toml").write_text("limits.timeout = '200ms'")
    bounded = {
        "argv": dict(argv=["sh", "-i"]),
        "stdin": dict(stdin="sleep 600\n"),
        "cwd": dict(cwd="/"),
        "env": dict(env={"PINFOLD_CEILING": ""}),
        "timeout": dict(timeout=1e9),
        "limit": dict(limit=1 << 40),
        "on_output": dict(on_output=print),
    }
    # A new argument fails this until it is tried below.
    assert set(inspect.signature(Session.exec).parameters) == {"self", "agent", "background", *bounded}
    with server("--policy", "../policy.toml") as running:
        own = Client(running.url, running.client.start(name="s").token).session("s")
        for arguments in bounded.values():
            assert own.exec(**dict(argv=["sleep", "600"], stdin="sleep 600\n") | arguments).outcome == "timed_out"
        assert own.exec(["sleep", "600"], background=True).job
        assert status_of(own.exec, ["true"], agent=True) == 403
        assert own.status()["spent"]["calls"] == len(bounded) + 1

        allowed = {"exec", "read", "write", "edit", "status", "steps", "diff", "job_output", "kill_job"}
        for name in {name for name in vars(Session) if not name.startswith("_")} - allowed:
            assert status_of(getattr(own, name), *([0] if name in ("rollback", "undo") else [])) == 403, name


def test_output_and_files_come_whole_or_say_that_they_do_not() -> None:
    whole = bytes(range(256)) * 10_000
    with serve() as client, client.start() as session:
        result = session.exec(["sh", "-c", "tee file; cat file >&2"], stdin=whole)
        assert (result.raw_stdout == whole, result.raw_stderr == whole, result.truncated) == (True, True, False)
        assert session.read("file") == whole
        pytest.raises(OverflowError, session.read, "file", limit=len(whole) - 1)
        result = session.exec(["cat", "file"], limit=3)
        assert (result.raw_stdout, result.truncated) == (whole[-3:], True)
        assert not session.exec(["cat", "file"], on_output=lambda *_: None).truncated


def test_a_body_past_the_limit_is_the_servers_refusal_and_not_a_broken_connection() -> None:
    with server() as running, running.client.start() as session:
        assert status_of(session.write, "file", bytes(100 << 20)) == 413
        assert session.exec(["true"]).step == 1


def test_sessions_and_their_tokens_outlive_the_server() -> None:
    with server() as first:
        session = first.client.start(name="s")
        session.exec(["sh", "-c", "echo kept >/tmp/note"])
    with server() as second:
        assert Client(second.url, session.token).session("s").read("/tmp/note") == b"kept\n"
        second.client.session("s").remove()
        second.client.start(name="s")
        assert status_of(Client(second.url, session.token).session("s").status) == 401


def test_output_and_events_stream_and_a_client_that_leaves_ends_its_call() -> None:
    with server() as running:
        session = running.client.start(name="s")
        events = running.request("GET /v1/sessions/s/events")
        script = r"printf '\303'; sleep 0.2; printf '\251'; sleep 600"
        with running.request("POST /v1/sessions/s/exec", {"argv": ["sh", "-c", script], "stream": True}) as output:
            assert next(text for line in output if (text := json.loads(line)["stdout"])) == "é"
        assert events.readline() == b"event: step\n"
        assert log("s")[0]["outcome"] == "interrupted"
        session.exec(["git", "push"])
        metrics = running.request("GET /metrics").read().decode().splitlines()
        assert {"pinfold_sessions_running 1", 'pinfold_calls_total{outcome="denied"} 1'} <= set(metrics)
        session.stop()
        assert events.read().endswith(b"event: stopped\ndata: {}\n\n")


def test_the_description_is_valid_openapi() -> None:
    with server() as running:
        description = json.load(running.request("GET /openapi.json"))
    validate(description)
    assert description == json.loads(pinfold("serve", "--openapi"))


def test_a_request_cannot_get_round_the_policy_that_was_named(project: Path) -> None:
    Path("secrets").mkdir()
    Path("secrets/key").write_text("hidden")
    subprocess.run(["git", "init", "-q", "secrets"], check=True)
    Path("team.toml").write_text("workspace.hide = ['secrets/']\nbudget.calls = 1")
    with server("--policy", "team.toml") as served:
        assert status_of(served.client.start, dir="secrets") == 400
        Path("team.toml").write_text("")
        with served.client.start(name="s") as session:
            assert session.exec(["cat", "secrets/key"]).exit_code == 1
            assert session.exec(["echo", *["x" * 100_000] * 10]).outcome == "over_budget"
            assert len(json.dumps(log("s")[1])) < 30_000
    Path("../team.toml").write_text("")
    with server("--policy", "../team.toml") as served:
        assert served.client.sessions() == []
