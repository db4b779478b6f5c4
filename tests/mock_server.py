"""A loopback stand-in for a model hub, an object store and a webhook. It records what reaches it."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager

WEIGHTS = b"real weights" * 1000


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def parse_request(self):
        self.server.arrived.append(self.raw_requestline.decode().rpartition(" ")[0])
        return super().parse_request()

    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.dumps([]).encode() if "/api/" in self.path else WEIGHTS
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.send_header("etag", f'"{hashlib.sha256(self.path.encode()).hexdigest()}"')
        self.send_header("x-repo-commit", "a" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.arrived, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
