"""Serves one file over HTTP on loopback, as slow storage would."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.process import process

_PIECE = 1 << 16


@contextlib.contextmanager
def served(path: Path, latency: float, bytes_per_second: float) -> Iterator[str]:
    """Gives its URL. The server has a process of its own, and one link, which each request holds for `latency`."""
    with process("the server") as own:
        yield f"http://127.0.0.1:{own.call(_serve, path, latency, bytes_per_second)}/{path.name}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *request: object) -> None:
        """A loader that is closed drops its connections."""


def _serve(path: Path, latency: float, bytes_per_second: float) -> int:
    data, link = memoryview(path.read_bytes()), threading.Lock()

    def occupy(seconds: float) -> None:
        with link:
            time.sleep(seconds)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_HEAD(self) -> memoryview:
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            start, stop = (int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))) if asked else (0, len(data))
            occupy(latency)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            self.send_header("Content-Length", str(stop - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            return data[start:stop]

        def do_GET(self) -> None:
            body = self.do_HEAD()
            for start in range(0, len(body), _PIECE):
                occupy(len(piece := body[start : start + _PIECE]) / bytes_per_second)
                self.wfile.write(piece)

        def log_message(self, *arguments: object) -> None:
            pass

    server = _Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port
