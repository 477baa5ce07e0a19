"""A web server on this machine that serves one picture, and misbehaves under some paths."""

import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.seen.append((self.path, self.headers["Authorization"]))
        redirects = {
            "/moved": "/cat",
            "/loop": "/loop",
            "/away": f"http://localhost:{server.server_port}/cat",
        }
        self.send_response(302 if self.path in redirects else 404 if self.path in server.missing else 200)
        if self.path in redirects:
            self.send_header("Location", redirects[self.path])
        self.end_headers()
        with suppress(OSError):  # the client gave up
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 20))
            while self.path == "/slow" and not server.closing.wait(0.02):
                self.wfile.write(b" ")
            self.wfile.write(server.picture.read())

    def log_message(self, *_):
        pass


@contextmanager
def picture_server(picture):
    with (
        mock.patch.dict(os.environ, no_proxy="127.0.0.1,localhost"),
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        server.seen = []
        server.picture = picture
        server.missing = {"/gone"}
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
