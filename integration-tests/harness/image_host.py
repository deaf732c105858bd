"""A web server on 127.0.0.1 that images are fetched from."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ImageHost:
    def __init__(self, port):
        self.port = port
        # The path and the headers of each request.
        self.requests = []
        self.replies = {}
        self.closing = threading.Event()

    def publish(self, path, body=b"", status=200, headers=None, stalls=False):
        """Returns its URL. Without a Content-Length, a body ends with its connection."""
        self.replies[path] = (status, headers or {}, body, stalls)
        return f"http://127.0.0.1:{self.port}{path}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server.host
        host.requests.append((self.path, self.headers))
        status, headers, body, stalls = host.replies.get(self.path, (404, {}, b"", False))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
        if stalls:
            host.closing.wait()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host = ImageHost(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.host
        finally:
            server.host.closing.set()
            server.shutdown()
