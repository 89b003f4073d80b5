"""A model server on loopback that speaks enough of the Responses API to make Codex run commands."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

CERTIFICATES = """
new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "$@"; }
new -subj /CN=test-authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign &&
new -subj /CN=model -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
"""


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self, commands: list[str], folder: Path, over_mcp: bool = False) -> None:
        """Its certificate is signed by `ca.pem`, which it makes in `folder`."""
        super().__init__(("127.0.0.1", 0), Handler)
        subprocess.run(CERTIFICATES, shell=True, check=True, cwd=folder, stderr=subprocess.DEVNULL)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.commands, self.over_mcp = commands, over_mcp
        self.logins: list[str] = []
        self.requests: list[Any] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_item(self) -> dict[str, Any]:
        if not self.commands:
            return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        command = self.commands.pop(0)
        call = {"type": "function_call", "call_id": f"c{len(self.logins)}"}
        if self.over_mcp:
            return call | {"namespace": "mcp__outside", "name": "exec", "arguments": json.dumps({"command": command})}
        return call | {"name": "exec_command", "arguments": json.dumps({"cmd": command})}


class Handler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_GET(self) -> None:
        self.send_error(404)

    def do_POST(self) -> None:
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.logins.append(self.headers["Authorization"])
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in (
            {"type": "response.created", "response": {"id": "r"}},
            {"type": "response.output_item.done", "item": self.server.next_item()},
            {"type": "response.completed", "response": {"id": "r"}},
        ):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
