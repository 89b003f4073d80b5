"""A server on loopback for the network tests. It serves its folder, echoes headers, and can act as a proxy.

It prints its port, and notes each request in `requests.log`. Its arguments are a certificate and a key, for TLS.
"""

import http.server
import select
import socket
import ssl
import sys
import time


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.path != "/echo":
            return super().do_GET()
        echo = self.headers.get("Authorization", "nothing").encode()
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("X-Echo", echo.decode())
        self.end_headers()
        for chunk in (echo[:-5], echo[-5:], b""):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            time.sleep(0.05)

    def do_CONNECT(self) -> None:
        """Whatever the name, it leads to that port on loopback."""
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as server:
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            while True:
                ready = select.select([server, self.connection], [], [])[0][0]
                data = ready.recv(65536)
                if not data:
                    return
                (self.connection if ready is server else server).sendall(data)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        with open("requests.log", "a") as log:
            login = self.headers.get("Authorization") or self.headers.get("Proxy-Authorization")
            print(self.command, self.path, login, file=log)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if len(sys.argv) > 1:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1], sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
