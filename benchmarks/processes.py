"""Child processes that can be frozen while another is measured, and that never outlive a run."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from benchmarks import LOOPBACK, ROOT

START_SECONDS = 120
STOP_SECONDS = 15


class Process:
    """A command in a process group of its own, so that signals reach its children too."""

    def __init__(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        cwd: Path | str = ROOT,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self._popen = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self._popen.returncode is not None:
            return
        self._signal_group(signal.SIGCONT)
        self._popen.send_signal(how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(STOP_SECONDS)
        self._signal_group(signal.SIGKILL)
        self._popen.wait()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self._signal_group(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal_group(signal.SIGCONT)

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def memory(self, field: str = "VmRSS") -> int:
        """Resident bytes: now, or with "VmHWM" at their peak."""
        status = Path(f"/proc/{self._popen.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def failure(self, what: str) -> RuntimeError:
        self._log.seek(0)
        tail = self._log.read()[-4000:].decode(errors="replace")
        return RuntimeError(f"{self._popen.args} {what}. Its output ends:\n{tail}")

    def wait_until_ready(self, port: int, path: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(port, path):
            if not self.running or time.monotonic() > deadline:
                raise self.failure("did not become ready")
            time.sleep(0.01)  # loading is timed by this

    def _signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, number)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def _answers(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False
