"""Log lines on standard error, as JSON or as text. A record's `fields` become keys of its line."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from kernelserve.settings import Settings

_BACKLOG = 10_000  # lines


@contextlib.contextmanager
def logging_to_stderr(settings: Settings) -> Iterator[None]:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and os.isatty(2))
    handler = _BackgroundHandler()
    handler.setFormatter(_Formatter(as_text))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("kernelserve").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        handler.finish()


class _Formatter(logging.Formatter):
    """Both forms escape control characters, so nothing that a caller sends can forge a line."""

    def __init__(self, as_text: bool) -> None:
        super().__init__()
        self._as_text = as_text

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if not self._as_text:
            return json.dumps(
                {"time": time, "level": level, "message": message, **fields}, default=str
            )
        pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return " ".join((time, level, json.dumps(message)[1:-1], *pairs))


class _BackgroundHandler(logging.Handler):
    """Writes from a thread, so that a reader who falls behind costs lines and not requests."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0  # by `emit`
        self._unwritten = 0  # by the writer
        self._reported = 0
        self._writer = threading.Thread(target=self._write, name="logs", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _BACKLOG:
            self._dropped += 1
            return
        try:
            self._lines.put(self.format(record))
        except Exception:  # whoever logs is often recovering from a failure, and must go on
            self._dropped += 1

    def finish(self) -> None:
        self._lines.put(None)
        self._writer.join(timeout=2)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            try:
                self._report_losses()
                _write_line(line)
            except Exception:
                self._unwritten += 1

    def _report_losses(self) -> None:
        if (lost := self._dropped + self._unwritten) > self._reported:
            fields = {"lines": lost - self._reported}
            notice = {"levelname": "WARNING", "msg": "log lines were lost", "fields": fields}
            _write_line(self.format(logging.makeLogRecord(notice)))
            self._reported = lost


def _write_line(line: str) -> None:
    data = f"{line}\n".encode()
    while data:  # not through sys.stderr, whose lock a stuck thread would hold at exit
        data = data[os.write(sys.stderr.fileno(), data) :]
