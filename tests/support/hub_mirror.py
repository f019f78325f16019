"""A mock of a hub's mirror on loopback: it serves files by name and lists nothing."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def mirror(respond):
    """Yields its port. `respond` takes a request's path and headers, and gives a file or the status of a failure."""

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = respond(self.path, self.headers)
            data = b"" if isinstance(found, int) else found.read_bytes()
            self.send_response(200 if data else found)
            if data:
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
