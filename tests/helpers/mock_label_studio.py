"""A server on loopback that answers like Label Studio's file and token routes, and records its requests."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LEGACY_TOKEN = "legacy-secret"
REFRESH_TOKEN = "refresh.secret.signature"


class MockLabelStudio(ThreadingHTTPServer):
    """Serves `responses`, which maps a path to its status code, headers and body, to authorized requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses = {}
        self.requested_paths = []
        self.access_token = "access-secret"
        self.is_closing = threading.Event()

    def add_file(self, path, content, headers=None):
        self.responses[path] = (200, {"Content-Length": len(content)} if headers is None else headers, content)

    def add_redirect(self, path, location):
        self.responses[path] = (302, {"Location": location}, b"")


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        authorization = self.headers["Authorization"]
        if authorization in (f"Token {LEGACY_TOKEN}", f"Bearer {self.server.access_token}"):
            self._send_response(*self.server.responses.get(self.path, (404, {}, b"")))
        else:
            self._send_response(401, {}, f"invalid: {authorization}".encode())

    def do_POST(self):
        is_valid = json.loads(self.rfile.read(int(self.headers["Content-Length"]))) == {"refresh": REFRESH_TOKEN}
        self._send_response(200 if is_valid else 401, {}, json.dumps({"access": self.server.access_token}).encode())

    def _send_response(self, status_code, headers, body):
        """Stall after a `body` that is shorter than its Content-Length."""
        self.server.requested_paths.append(self.path)
        self.send_response(status_code)
        for name, value in headers.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
        if len(body) < headers.get("Content-Length", 0):
            self.server.is_closing.wait()

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_label_studio():
    with MockLabelStudio() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
