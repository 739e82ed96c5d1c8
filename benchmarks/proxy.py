"""A proxy on loopback that counts what passes to the S3 server, and can delay it or spoil it as a bad network would."""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import http.server
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from benchmarks import s3


@dataclasses.dataclass
class Request:
    method: str
    path: str
    query: str
    start: int | None  # of its range
    stop: int | None
    time: float
    sent: int = 0  # bytes of body, so far

    def covers(self, offset: int) -> bool:
        return self.method == "GET" and not self.query and (self.start or 0) <= offset < (self.stop or 1 << 62)


# A status to answer with, "reset", "stall" or "short" in mid-body, "whole" to ignore the range, or None for no fault.
Fault = int | str | None


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, upstream: int, delay: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.delay, self.port = upstream, delay, self.server_address[1]
        self.fault: Callable[[Request], Fault] = lambda request: None
        self.requests: list[Request] = []
        self.closing = threading.Event()
        self.connections: set[socket.socket] = set()

    def sent_bytes(self) -> int:
        return sum(request.sent for request in self.requests)

    def handle_error(self, *_: object) -> None:
        """Clients hang up on what they no longer want."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as self._upstream:
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def _relay(self) -> None:
        path, _, query = self.path.partition("?")
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        span = (int(first), int(last) + 1) if first and last else (None, None)
        request = Request(self.command, unquote(path), query, *span, time.monotonic())
        self.server.requests.append(request)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay)
        fault = self.server.fault(request)
        if isinstance(fault, int):
            return self._refuse(fault)
        if fault == "whole" and request.start is not None:
            return self._send_whole(request)
        # The Host header stays, since it is signed.
        self._upstream.request(self.command, self.path, body or None, dict(self.headers))
        with self._upstream.getresponse() as response:
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            whole = response.read() if response.chunked else None
            if whole is not None:
                self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            if fault in ("reset", "stall", "short"):
                data = whole or response.read()
                return self._break(fault, data[: len(data) // 2])
            for piece in [whole] if whole else iter(lambda: response.read1(1 << 20), b""):
                request.sent += len(piece)
                self.wfile.write(piece)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _send_whole(self, request: Request) -> None:
        """The range is signed, so the request cannot be passed on without it."""
        _, bucket, key = request.path.split("/", 2)
        found = s3.client(self.server.upstream, bucket).get(key)
        self.send_response_only(200)
        self.send_header("ETag", found.meta["e_tag"])
        self.send_header("Content-Length", str(found.meta["size"]))
        self.end_headers()
        self.wfile.write(found.bytes())

    def _refuse(self, status: int) -> None:
        """As S3 does, it echoes what it was sent."""
        code = "RequestTimeout" if status == 400 else http.HTTPStatus(status).phrase.replace(" ", "")
        body = f"<Error><Code>{code}</Code><Sent>{self.path} {self.headers['Authorization']}</Sent></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _break(self, how: str, part: bytes) -> None:
        self.wfile.write(part)
        self.close_connection = True
        if how == "stall":
            self.server.closing.wait()
        if how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()


@contextlib.contextmanager
def proxy(upstream: int, delay: float = 0.0) -> Iterator[Proxy]:
    with Proxy(upstream, delay) as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield running
        finally:
            running.closing.set()
            running.shutdown()
            thread.join()
            for connection in list(running.connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
