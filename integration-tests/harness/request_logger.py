"""A local stand-in for the service behind REQUEST_LOGGER_URL."""

import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def request_logger():
    """Yields its address, and a queue of the records that it gets."""
    records = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            records.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/records", records
        finally:
            server.shutdown()
