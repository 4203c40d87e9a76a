"""A real `kernelserve serve` on loopback, and timed calls to it."""

import http.client
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from benchmarks import LOOPBACK
from benchmarks.cases import Arrays
from benchmarks.processes import Process, free_port
from benchmarks.timing import Timed
from kernelserve_client import Client


class Server(Process):
    """Ready on entry. `client` is an SDK client with default settings."""

    def __init__(
        self,
        *flags: object,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        python: object = sys.executable,
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.client = Client(self.url)
        address = "--host", LOOPBACK, "--port", self.port
        # Its variables go to a folder of its own, and not while something is being timed.
        self._folder = tempfile.TemporaryDirectory()
        command = [python, "-m", "kernelserve", "serve", *address, "--checkpoint-interval", 0]
        super().__init__([*command, *flags], env, cwd=self._folder.name)

    def __enter__(self) -> "Server":
        try:
            self.wait_until_ready(self.port, "/readyz")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        super().__exit__()
        self._folder.cleanup()

    def reload(self) -> None:
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=60)) as connection:
            connection.request("POST", "/v1/reload")
            if connection.getresponse().status != http.client.OK:
                raise self.failure("did not reload")

    def resident(self, arrays: Arrays, names: Any = None) -> dict[str, Any]:
        """The arrays, with those in `names` (by default all) replaced by constants."""
        names = arrays if names is None else names
        return arrays | {name: self.client.put(arrays[name]) for name in names}

    def compute_time(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        output: str | None = "out",
    ) -> Timed:
        """A call whose time is the `compute_us` that the server reports."""
        outputs = [output] if output else None

        def timed() -> tuple[float, Any]:
            result = self.client.call(op, inputs, attrs, outputs)
            return result.timing.compute_us, result.outputs.get(output)

        return timed
