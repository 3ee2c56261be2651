"""A relay between a job and the tests' MinIO that holds a chosen request, so that a fault strikes at an exact point.

The job runs as it does anywhere, with no hook for tests. The held connection also tells which process made the request.
"""

import re
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Hold:
    """`port` is the client's end of the connection whose request is held."""

    pattern: str
    when: object
    port: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    passes: bool = True
    reply: bytes = b""

    def release(self):
        self.released.set()

    def drop(self):
        self.passes = False
        self.released.set()

    def answer(self, status, code):
        """Refuse the request as an S3 server would. The answer to a HEAD has no code."""
        body = code and f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>"
        self.reply = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self.drop()


class Tripwire(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = ("127.0.0.1", int(minio.endpoint.rpartition(":")[2]))
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self._holds, self._lock = [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        for hold in self._holds:
            hold.drop()
        self.shutdown()
        self.server_close()

    def hold(self, pattern, when=lambda port: True):
        """Hold the first request whose first line, such as `PUT /bucket/key`, matches while `when(port)` is true."""
        self._holds.append(Hold(pattern, when))
        return self._holds[-1]

    def lets_pass(self, data, client, port):
        line = data.partition(b"\r\n")[0].decode("latin-1")
        with self._lock:
            waiting = (hold for hold in self._holds if not hold.reached.is_set() and re.match(hold.pattern, line))
            if (hold := next((hold for hold in waiting if hold.when(port)), None)) is None:
                return True
            hold.port = port
            hold.reached.set()
        hold.released.wait()
        client.sendall(hold.reply)
        return hold.passes


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=(upstream,), daemon=True).start()
            port = self.client_address[1]
            while (data := self.request.recv(1 << 16)) and self.server.lets_pass(data, self.request, port):
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def _answer(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(1 << 16):
                self.request.sendall(data)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)
