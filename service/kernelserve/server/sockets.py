"""The listening sockets. They are bound before anything slow, so that a mistake shows at once."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from kernelserve.errors import StartupError
from kernelserve.settings import Settings

BACKLOG = 2048
# Linux lets a TCP send buffer grow to 4 MiB, for long links, and gives a Unix socket 208 KiB. In
# between, the two ends of a local connection copy a large reply at once and through the cache.
_LOCAL_SEND_BUFFER = 512 << 10


def bind_tcp(settings: Settings) -> socket.socket:
    host = settings.host.strip("[]") or "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (settings.api_key or settings.allow_no_key or is_loopback(str(address[0]))):
            raise StartupError(
                f"--host {host} can be reached from other machines, and there is no API key. "
                "Set --api-key, or pass --allow-no-key to let anyone who can connect use it."
            )
        both = address[0] == "::"
        if both and not socket.has_dualstack_ipv6():  # `::` must also work on a node without IPv6
            return socket.create_server(("0.0.0.0", settings.port), backlog=BACKLOG)
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host} port {settings.port}: {error}") from error


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    # A socket on :: sees an IPv4 caller as ::ffff:127.0.0.1.
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def fit_send_buffer(transport: asyncio.BaseTransport) -> None:
    """Sets the send buffer for a caller on this host. A remote one keeps Linux's autotuning."""
    peer = transport.get_extra_info("peername")
    if not isinstance(peer, tuple) or is_loopback(peer[0]):
        with contextlib.suppress(OSError):  # the caller has left already
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_SEND_BUFFER)


def url_of(listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.contextmanager
def bind_unix(path: Path) -> Iterator[socket.socket]:
    """A socket at `path`, removed afterwards. The umask decides who may connect."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            listener.bind(str(path))
            listener.listen(BACKLOG)
        except OSError as error:
            raise StartupError(f"--uds: cannot listen on {path}: {error}") from error
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return True
    return False


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        if settings.tls_key:
            raise StartupError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # The empty password makes an encrypted key an error, and not a prompt.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(
            f"--tls-cert and --tls-key must be a PEM certificate and its unencrypted key: {error}"
        ) from error
    return context
