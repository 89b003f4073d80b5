"""JSON over HTTP, to a port or a Unix socket."""

import json
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

on_connect: ContextVar[Callable[[socket.socket], None] | None] = ContextVar("on_connect", default=None)
"""Is given the socket of each request. Shutting that down kills the request's call."""


class PinfoldError(Exception):
    """The server refused a request, or failed. A refused command is a `Result` instead."""

    def __init__(self, status: int, error: dict[str, Any]) -> None:
        self.status = status
        self.hint: str | None = error.get("hint")
        super().__init__(error["message"] + (f" ({self.hint})" if self.hint else ""))


class UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.path)


class Transport:
    """Each request has its own connection, so threads can share one of these."""

    def __init__(self, url: str, token: str) -> None:
        self.url, self.token = url, token

    @contextmanager
    def open(self, method: str, route: str, /, **fields: Any) -> Iterator[HTTPResponse]:
        fields = {name: value for name, value in fields.items() if value is not None}
        query = urlencode({name: json.dumps(value) for name, value in fields.items()}) if method != "POST" else ""
        body = json.dumps(fields).encode() if method == "POST" else None
        with closing(self._connection()) as connection:
            headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
            connection.connect()
            if watch := on_connect.get():
                watch(connection.sock)
            # The server may refuse a body before it has all of it.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, f"{route}?{query}", body, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    is_ours = response.headers.get_content_type() == "application/json"
                    error = json.load(response)["error"] if is_ours else {"message": response.reason}
                    raise PinfoldError(response.status, error)
                yield response

    def ask(self, method: str, route: str, /, **fields: Any) -> Any:
        with self.open(method, route, **fields) as response:
            return json.load(response)

    def _connection(self) -> HTTPConnection:
        if self.url.startswith("unix:"):
            return UnixConnection(self.url.removeprefix("unix:"))
        url = urlsplit(self.url)
        return (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc)
