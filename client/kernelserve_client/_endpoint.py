"""Where a server is, and how to open a socket to it."""

from __future__ import annotations

import errno
import os
import socket
import ssl
import time
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ._waits import LONGEST_WAIT, Lookup, Ready, Waiting

# A host that drops packets should cost one attempt, not the call's whole time.
CONNECT_SECONDS = 5.0
DEFAULT_PORTS = {"http": 80, "https": 443}
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def until_ready(sock: socket.socket, write: bool, deadline: float) -> Ready:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return Ready(sock.fileno(), write, min(left, LONGEST_WAIT))


class Endpoint:
    def __init__(self, url: str, ca_file: str | None) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise ValueError("the server's URL cannot hold a user or a password; pass api_key")
        self.url = url
        self._scheme = parts.scheme
        self._ca_file = ca_file
        if parts.query or parts.fragment:
            raise ValueError(f"the server's URL cannot have a query or a fragment: {url!r}")
        if parts.scheme == "unix" and parts.path and not parts.netloc:
            self._socket_path = unquote(parts.path)
            self.host_header, self.prefix = "localhost", ""
        elif parts.scheme in DEFAULT_PORTS and parts.hostname:
            self._host = parts.hostname
            self._port = parts.port or DEFAULT_PORTS[parts.scheme]
            self.host_header = parts.netloc.encode("idna").decode()
            self.prefix = quote(parts.path.rstrip("/"), safe="/%:@")
        else:
            raise ValueError(
                "the server's URL must look like http://host:8000, https://host/prefix or "
                f"unix:///path/to/socket, but is {url!r}"
            )
        if ca_file is not None and not os.path.isfile(ca_file):
            raise FileNotFoundError(errno.ENOENT, "ca_file is not a file", ca_file)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._ca_file)

    def connect(self, deadline: float) -> Waiting[socket.socket]:
        """A connected, non-blocking socket."""
        if self._scheme == "unix":
            return (yield from self._open(socket.AF_UNIX, self._socket_path, deadline))
        lookup = Lookup(self._host, self._port)
        yield lookup
        failure = lookup.error or OSError(f"{self._host} has no address")
        for family, address in lookup.addresses:
            try:
                return (yield from self._open(family, address, deadline))
            except ssl.SSLError:
                raise
            except OSError as error:
                failure = error
        raise failure

    def _open(self, family: int, address: Any, deadline: float) -> Waiting[socket.socket]:
        deadline = min(deadline, time.monotonic() + CONNECT_SECONDS)
        sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            sock.setblocking(False)
            if self._scheme != "unix":
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield from _reach(sock, address, deadline)
            if self._scheme == "https":
                sock = self._tls.wrap_socket(
                    sock, server_hostname=self._host, do_handshake_on_connect=False
                )
                yield from _shake_hands(sock, deadline)
        except BaseException:
            sock.close()
            raise
        return sock


def _reach(sock: socket.socket, address: Any, deadline: float) -> Waiting[None]:
    try:
        sock.connect(address)
    except BlockingIOError:
        yield until_ready(sock, True, deadline)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code)) from None
        try:
            sock.getpeername()
        except OSError:
            raise TimeoutError("the server did not accept the connection") from None


def _shake_hands(sock: ssl.SSLSocket, deadline: float) -> Waiting[None]:
    while True:
        try:
            return sock.do_handshake()
        except WOULD_BLOCK as blocked:
            write = isinstance(blocked, ssl.SSLWantWriteError)
        yield until_ready(sock, write, deadline)
