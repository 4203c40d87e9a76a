"""Counts the bodies and replies that are held at one time, against max_in_flight_bytes."""

from __future__ import annotations

import threading

from kernelserve.errors import ServiceError

# A body or reply up to this size is always admitted, so large ones cannot shut out every caller.
SMALL = 64 << 10


class InFlight:
    """The bytes that all requests hold.

    One reply at a time may be larger than half the limit. That one is `oversized`, and is not
    counted: a slow reader of it would otherwise keep everyone else out.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.counted = 0
        self.oversized: Share | None = None
        self.lock = threading.Lock()

    @property
    def total(self) -> int:
        oversized = self.oversized
        return self.counted + (oversized.reply if oversized else 0)


class Share:
    """The bytes in flight that one request holds."""

    __slots__ = ("_all", "_held", "body", "reply")

    def __init__(self, in_flight: InFlight) -> None:
        self._all = in_flight
        self.body = self.reply = self._held = 0

    def take_body(self, size: int) -> None:
        """Counts `size` more bytes of the body."""
        with self._all.lock:
            if self._all.counted + size > self._all.limit and self.body + size > SMALL:
                raise _overloaded()
            self._all.counted += size
            self.body += size

    def hold(self, size: int) -> None:
        """Counts, with the body, the most that a call keeps between two of its jobs. One that keeps
        more than half the limit counts as half, so that it can run at all."""
        if (more := min(size, self._all.limit // 2) - self._held) > 0:
            self.take_body(more)
            self._held += more

    def reserve_reply(self, size: int) -> None:
        """Counts the reply. Call it once, from any thread, before the reply is computed."""
        if size <= SMALL:
            return
        everyone = self._all
        with everyone.lock:
            if size > everyone.limit // 2:
                if everyone.oversized:
                    raise _overloaded()
                everyone.oversized = self
            elif everyone.counted - self.body + size > everyone.limit:
                raise _overloaded()
            else:
                everyone.counted += size
            self.reply = size

    def keep_only(self, reply: int) -> None:
        """Releases the body, and all of the reply but this many bytes."""
        everyone = self._all
        with everyone.lock:
            everyone.counted -= self.body
            if everyone.oversized is not self:
                everyone.counted += reply - self.reply
            elif not reply:
                everyone.oversized = None
            self.body, self.reply = 0, reply


def _overloaded() -> ServiceError:
    message = "other requests hold too many bytes (max_in_flight_bytes); try again"
    return ServiceError("overloaded", message)
