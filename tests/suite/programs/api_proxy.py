"""An unreliable proxy on loopback, in front of the test cluster's API server.

Its arguments are the server's address and its authority's certificate, in base64. It prints its port, and notes what
it does to requests in `proxy.log`.
"""

import asyncio
import base64
import json
import re
import ssl
import sys
import time
import urllib.parse

IDLE_SECONDS = 4
SERVER = urllib.parse.urlsplit(sys.argv[1])
TLS = ssl.create_default_context(cadata=base64.b64decode(sys.argv[2]).decode())

# What the first requests of each kind get in place of an answer.
REFUSALS = {
    "create": [(409, "Conflict"), (429, "TooManyRequests"), (500, "InternalError")],
    "take": [(502, "BadGateway")],
}
# After how many bytes the first streams of each kind are cut. No stream may carry the whole of a large result.
CUTS = {"take": [100_000], "watch": [100], "give": [200_000] * 1000}


def note(text: str) -> None:
    with open("proxy.log", "a") as log:
        print(text, file=log)


class Stream:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.began = self.last_used = time.monotonic()
        self.bytes_left = CUTS[kind].pop(0) if CUTS.get(kind) else sys.maxsize

    async def copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(16384):
            self.last_used = time.monotonic()
            writer.write(data)
            await writer.drain()
            self.bytes_left -= len(data)
            if self.bytes_left < 0:
                return note(f"cut {self.kind}")

    async def until_idle(self) -> None:
        while time.monotonic() - self.last_used < IDLE_SECONDS:
            await asyncio.sleep(0.5)
            if time.monotonic() - self.began > 2 * IDLE_SECONDS:
                note(f"lasting {self.kind}")
        note(f"idle {self.kind}")


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    verb = re.search(rb"command=(take|watch|give)", head)
    kind = verb[1].decode() if verb else "create" if head.startswith(b"POST") else "other"
    if REFUSALS.get(kind):
        code, reason = REFUSALS[kind].pop(0)
        note(f"refused {kind} {code}")
        length = re.search(rb"content-length: (\d+)", head)
        await reader.readexactly(int(length[1]) if length else 0)
        status = json.dumps({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason})
        writer.write(f"HTTP/1.1 {code} {reason}\r\nconnection: close\r\n\r\n{status}".encode())
    else:
        answers, requests = await asyncio.open_connection(SERVER.hostname, SERVER.port, ssl=TLS)
        # One request to a connection, so that each is seen.
        requests.write(head if verb else head[:-2] + b"connection: close\r\n\r\n")
        stream = Stream(kind)
        parts = [stream.copy(reader, requests), stream.copy(answers, writer), stream.until_idle()]
        _, rest = await asyncio.wait(map(asyncio.create_task, parts), return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        requests.transport.abort()
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
