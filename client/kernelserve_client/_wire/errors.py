"""What the codec raises."""

import reprlib


class WireError(ValueError):
    """A value that the wire format cannot carry, or that breaks its rules."""


class Unreadable(WireError):
    """Bytes that are not msgpack, or not JSON."""


class TooLarge(WireError):
    """A message whose structure is too deep or too long to read."""


def brief(value: object) -> str:
    """A sender's value, short and printable enough to quote in a message."""
    if isinstance(value, bytes | memoryview):
        return f"{len(value)} bytes of binary data"
    return reprlib.repr(value)[:120]
