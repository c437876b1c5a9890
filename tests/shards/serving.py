"""An HTTP server on loopback that counts what it sends, and fails on request."""

import http.server
import re
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Server:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.port = folder, 0
        self.sent, self.ranges = Counter(), Counter()  # whole files and parts, by name
        # By name, what its next downloads meet: a status, "drop", "cut", "flip", or "stall" until `go` is set.
        self.faults = defaultdict(list)
        self.go = threading.Event()
        self.lists = self.takes_ranges = True
        self.token = ""
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        self._server = _Listener(("127.0.0.1", self.port), partial(_Handler, self))
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.go.set()
        self._server.shutdown()
        self._server.server_close()

    def shards_sent(self):
        return {name: count for name, count in self.sent.items() if ".tar" in name}


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 64  # past the default of 5, a client waits a second to connect again


class _Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, owner, *request):
        self.owner = owner
        with suppress(ConnectionError):
            super().__init__(*request, directory=owner.folder)

    def log_message(self, *ignored):
        pass

    def send_head(self):
        if self.owner.token not in self.path:
            return self.send_error(403)
        return super().send_head()

    def list_directory(self, path):
        return super().list_directory(path) if self.owner.lists else self.send_error(404)

    def do_GET(self):
        owner, path = self.owner, Path(self.translate_path(self.path))
        if not path.is_file() or owner.token not in self.path:
            return super().do_GET()
        fault = owner.faults[path.name].pop(0) if owner.faults[path.name] else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "drop":
            return None
        data = path.read_bytes()
        span = owner.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        (owner.ranges if span else owner.sent)[path.name] += 1
        if span:
            data = data[int(span[1]) : int(span[2]) + 1]
        if fault == "flip":
            data = data.replace(b"JFIF", b"JFIG", 1)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2])
        if fault == "stall":
            owner.go.wait()
        if fault != "cut":
            self.wfile.write(data[len(data) // 2 :])
