"""The bodies and replies that are held at one time, against max_in_flight_bytes."""

from __future__ import annotations

import threading

from kernelserve.errors import ServiceError

# So little is always let in, so that a few large transfers cannot shut out every caller.
SMALL = 64 << 10


class InFlight:
    """One reply at a time may be larger than half the limit. It is set apart, or its reader could
    keep everyone else out for as long as it liked."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.counted = 0
        self.apart: Share | None = None
        self.lock = threading.Lock()

    @property
    def total(self) -> int:
        apart = self.apart
        return self.counted + (apart.reply if apart else 0)


class Share:
    """What one request holds."""

    __slots__ = ("_all", "body", "reply")

    def __init__(self, in_flight: InFlight) -> None:
        self._all = in_flight
        self.body = self.reply = 0

    def take_body(self, size: int) -> None:
        """Counts `size` more bytes of the body."""
        with self._all.lock:
            if self._all.counted + size > self._all.limit and self.body + size > SMALL:
                raise _overloaded()
            self._all.counted += size
            self.body += size

    def reserve_reply(self, size: int) -> None:
        """Call it once, from any thread, before the reply is computed."""
        if size <= SMALL:
            return
        everyone = self._all
        with everyone.lock:
            if size > everyone.limit // 2:
                if everyone.apart:
                    raise _overloaded()
                everyone.apart = self
            elif everyone.counted - self.body + size > everyone.limit:
                raise _overloaded()
            else:
                everyone.counted += size
            self.reply = size

    def keep_only(self, reply: int) -> None:
        """Gives back all but a reply of this size."""
        everyone = self._all
        with everyone.lock:
            everyone.counted -= self.body
            if everyone.apart is not self:
                everyone.counted += reply - self.reply
            elif not reply:
                everyone.apart = None
            self.body, self.reply = 0, reply


def _overloaded() -> ServiceError:
    message = "other requests hold too many bytes (max_in_flight_bytes); try again"
    return ServiceError("overloaded", message)
