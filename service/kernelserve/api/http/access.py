"""Who may call: the API key, and the defences against web pages."""

from __future__ import annotations

import base64
import functools
import hashlib
import hmac
import ipaddress

from kernelserve.errors import ServiceError
from kernelserve.settings import Settings

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PAGES = ("/", "/docs")
_FOREIGN_SITES = (b"cross-site", b"same-site")


class Access:
    def __init__(self, settings: Settings, loopback: bool) -> None:
        key = settings.api_key
        self._key_digest = _digest(key.get_secret_value().encode()) if key else None
        self._loopback = loopback
        self._allowed_hosts = frozenset(settings.allowed_hosts.lower().replace(",", " ").split())

    def check(self, path: str, headers: dict[bytes, bytes]) -> None:
        if b"origin" in headers or b"sec-fetch-site" in headers:
            _check_origin(path, headers)
        if path in HEALTH_PATHS:
            return
        if self._key_digest:
            offered = _offered_key(path, headers.get(b"authorization", b""))
            # Digests, so that the time taken does not show the key's length either.
            if not hmac.compare_digest(_digest(offered), self._key_digest):
                problem = "the API key is wrong" if offered else "this server needs an API key"
                advice = "send Authorization: Bearer KEY"
                if is_for_browsers(path):
                    advice += ", or in a browser give the key as the password, with any user name"
                raise ServiceError("unauthorized", f"{problem}; {advice}")
        elif domain := _public_domain(headers.get(b"host", b"")):
            self._check_domain(domain, headers)

    def _check_domain(self, domain: str, headers: dict[bytes, bytes]) -> None:
        """Against DNS rebinding, by which a web page points its own domain at this address."""
        from_browser = b"origin" in headers or b"Mozilla/" in headers.get(b"user-agent", b"")
        if (self._loopback or from_browser) and domain not in self._allowed_hosts:
            raise ServiceError(
                "forbidden",
                f"a server without an API key does not answer to the Host {domain[:80]!r}; "
                "use its address, or add the name to --allowed-hosts",
            )


def challenge(path: str) -> tuple[bytes, bytes]:
    """The WWW-Authenticate header of a 401."""
    scheme = b"Basic" if is_for_browsers(path) else b"Bearer"
    return b"www-authenticate", scheme + b' realm="kernelserve"'


def _check_origin(path: str, headers: dict[bytes, bytes]) -> None:
    if origin := headers.get(b"origin"):
        foreign = origin.lower().partition(b"://")[2] != headers.get(b"host", b"?").lower()
    else:  # an image or a script on another site; following a link to a page is harmless
        foreign = headers.get(b"sec-fetch-site") in _FOREIGN_SITES and path not in _PAGES
    if foreign:
        raise ServiceError("forbidden", "a browser request from another origin is refused")


def _offered_key(path: str, authorization: bytes) -> bytes:
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    # A browser cannot add a header to open the page, but it can ask for a password.
    if scheme.lower() == b"basic" and is_for_browsers(path):
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            pass
    return b""


def is_documentation(path: str) -> bool:
    """Whether the path is the OpenAPI document, or an asset of its page."""
    return path == "/openapi.json" or path.startswith("/docs/")


def is_for_browsers(path: str) -> bool:
    return path in _PAGES or is_documentation(path)


@functools.lru_cache(maxsize=64)
def _public_domain(host: bytes) -> str | None:
    """The name in a Host header, if it is one that a stranger could own."""
    name = host.decode("latin-1").lower().partition(":")[0].rstrip(".")
    if "." not in name or name.endswith(".localhost"):
        return None
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name
    return None


def _digest(key: bytes) -> bytes:
    return hashlib.blake2s(key).digest()
