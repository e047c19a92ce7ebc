"""A loopback file server that counts what it sends, and can be slow or faulty."""

import http.client
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

FAULTS = ("429", "503", "stall", "cut")
PROBES = ("bytes=0-0", "bytes=0-8191")  # of a listing, and of a sample


class FileServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, root, latency=0.0, rate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency, self.rate = Path(root), latency, rate
        self.address = f"http://127.0.0.1:{self.server_address[1]}"
        self.honours_range = True
        self.forced_status, self.retry_after = None, "0"
        self._lock = threading.Lock()
        self.fail_every(0)
        self.reset()

    def reset(self):
        self.sent, self.requests, self.faults = 0, [], 0

    def fail_every(self, count, kinds=FAULTS, stall=1.0):
        self._every, self._kinds, self._seen, self.stall = count, cycle(kinds), 0, stall

    def next_fault(self):
        with self._lock:
            self._seen += 1
            if self._every and self._seen % self._every == 0:
                self.faults += 1
                return next(self._kinds)

    def urls(self, paths):
        return [f"{self.address}/{quote(str(Path(path).relative_to(self.root)))}" for path in paths]

    def opened(self):
        return {path.rpartition("/")[2] for _, path, wanted in self.requests if wanted not in PROBES}

    def settle(self):
        """Wait until nothing more is being sent, and give the bytes sent."""
        sent = None
        while sent != self.sent:
            sent = self.sent
            time.sleep(0.05 + 2 * self.latency)
        return sent

    def answer(self, request):
        return self.file_reply(request, self.root / unquote(urlsplit(request.path).path).lstrip("/"))

    def file_reply(self, request, path):
        """(status, headers, body), where a body is bytes or (path, start, stop)."""
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}-{status.st_size}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not wanted or not self.honours_range:
            return 200, headers, (path, 0, status.st_size)
        start, stop = int(wanted[1]), min(int(wanted[2] or status.st_size) + 1, status.st_size)
        if start >= status.st_size:
            return 416, {"Content-Range": f"bytes */{status.st_size}"}, b""
        return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{status.st_size}"}, (path, start, stop)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # clients hang up in mid-reply
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(FileServer):
    """Passes requests on to another loopback server, with this one's faults."""

    def __init__(self, port):
        super().__init__(".")
        self.port = port

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        passed = {
            name.title(): value
            for name, value in reply.getheaders()
            if name.lower() not in ("connection", "date", "server")
        }
        return reply.status, passed, reply.read()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.command, self.path, self.headers.get("Range")))
        fault = server.forced_status or server.next_fault()
        time.sleep(server.latency)
        status, headers, body = (
            (int(fault), {"Retry-After": server.retry_after}, b"") if str(fault).isdigit() else server.answer(self)
        )
        size = len(body) if isinstance(body, bytes) else body[2] - body[1]
        if fault in ("stall", "cut"):
            self.close_connection = True
            if size < 2 or self.command == "HEAD":
                return
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self._send(body, size // 2 if fault in ("stall", "cut") else size)
        time.sleep(server.stall if fault == "stall" else 0)

    do_HEAD = do_POST = do_GET

    def _send(self, body, size):
        server, began = self.server, time.perf_counter()
        if isinstance(body, bytes):
            self.wfile.write(body[:size])
            return
        with open(body[0], "rb") as file:
            for done in range(0, size, 1 << 18):
                count = min(1 << 18, size - done)
                if server.rate:
                    time.sleep(max(0, began + (done + count) / server.rate - time.perf_counter()))
                with server._lock:
                    server.sent += count
                self.connection.sendfile(file, body[1] + done, count)

    def log_message(self, *_):
        pass
