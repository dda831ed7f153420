"""Connections to one server, kept between calls. Every failure is an OSError."""

import asyncio
import os
import socket
import ssl
import time
from collections import deque
from pathlib import Path
from urllib.parse import urlsplit

import httptools

from f3.artifacts.errors import F3Error
from f3.processor.serving.protocol import JSON, PACKED

READ_BYTES = 1 << 16


class Reply:
    """Reads itself from a server's bytes."""

    def __init__(self) -> None:
        self.status, self.headers, self.body = 0, dict[bytes, bytes](), bytearray()
        self.keeps_alive = False
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, received: bytes) -> None:
        if not received:
            raise ConnectionResetError("the server closed the connection")
        try:
            self._parser.feed_data(received)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("the reply is not HTTP") from None
        if self.status:
            del self._parser  # It refers back to this.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.status, self.keeps_alive = self._parser.get_status_code(), self._parser.should_keep_alive()


class Host:
    """`exchange` is safe from many threads, and `exchange_async` from many tasks of one event loop."""

    def __init__(self, url: str, token: str | None, ca_file: Path | str | None) -> None:
        try:
            parts = urlsplit(url)
            self._name, self._port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            self._name = ""
        if not self._name or parts.scheme not in ("http", "https") or "@" in parts.netloc or not _is_plain(url):
            raise F3Error(
                "a server's address looks like http://127.0.0.1:8080, with no password; give a token as token="
            )
        if token is not None and not _is_plain(token):
            raise F3Error("a token is made of ASCII characters, with no spaces or line breaks")
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None
        except OSError as error:
            raise F3Error(f"cannot read the certificates in {ca_file}: {error.strerror or error}") from None
        self.url, self._prefix = url, parts.path.rstrip("/").encode()
        self._headers = b"host: %b\r\naccept: %b\r\ncontent-type: %b\r\n" % (parts.netloc.encode(), PACKED, JSON)
        self._headers += f"authorization: Bearer {token}\r\n".encode() if token else b""
        self._sockets: deque[socket.socket] = deque()
        self._pid = os.getpid()  # Of the process that opened those.
        self._streams: deque[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = deque()
        self.avoid_until = 0.0  # It failed a moment ago, so the others are asked first.

    def message(self, path: bytes, body: bytes = b"") -> bytes:
        head = b"POST" if body else b"GET", self._prefix, path, self._headers, len(body), body
        return b"%b %b%b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % head

    def exchange(self, message: bytes, seconds: float) -> Reply:
        deadline, reply = time.monotonic() + seconds, Reply()
        if self._pid != os.getpid():  # Two processes on one connection would read each other's answers.
            self._sockets, self._pid = deque(), os.getpid()
        try:
            connection, was_idle = self._sockets.pop(), True
        except IndexError:
            connection, was_idle = self._connect(seconds), False
        try:
            connection.settimeout(max(deadline - time.monotonic(), 1e-6))
            connection.sendall(message)
            reply.feed(connection.recv(READ_BYTES))
            while not reply.status:
                connection.settimeout(max(deadline - time.monotonic(), 1e-6))
                reply.feed(connection.recv(READ_BYTES))
        except BaseException as error:
            connection.close()
            if was_idle and isinstance(error, ConnectionError):  # The server may merely have dropped it meanwhile.
                return self.exchange(message, max(deadline - time.monotonic(), 1e-6))
            raise
        if reply.keeps_alive:
            self._sockets.append(connection)
        else:
            connection.close()
        return reply

    def _connect(self, seconds: float) -> socket.socket:
        connection = socket.create_connection((self._name, self._port), seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return self._tls.wrap_socket(connection, server_hostname=self._name) if self._tls else connection

    async def exchange_async(self, message: bytes, seconds: float) -> Reply:
        async with asyncio.timeout(seconds):
            while True:
                was_idle, reply = bool(self._streams), Reply()
                reader, writer = (
                    self._streams.pop()
                    if was_idle
                    else await asyncio.open_connection(self._name, self._port, ssl=self._tls)
                )
                try:
                    if reader.at_eof() or writer.is_closing():
                        reply.feed(b"")
                    writer.write(message)
                    while not reply.status:
                        reply.feed(await reader.read(READ_BYTES))
                except BaseException as error:
                    writer.close()
                    if was_idle and isinstance(error, ConnectionError):
                        continue
                    raise
                if reply.keeps_alive:
                    self._streams.append((reader, writer))
                else:
                    writer.close()
                return reply

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
        while self._streams:
            self._streams.pop()[1].close()


def _is_plain(text: str) -> bool:
    return all("!" <= letter <= "~" for letter in text)
