"""What the examples share: finding a server, and checking a claim."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kernelserve_client import Client, KernelserveError


def command_line(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--url", help="use this server instead of starting one")
    return parser


@contextlib.contextmanager
def connect(url: str | None, *flags: str) -> Iterator[Client]:
    """A client for `url`, or else for a server with `flags` that lasts as long as the block."""
    try:
        with contextlib.ExitStack() as stack:
            url = url or stack.enter_context(_own_server(flags))
            yield stack.enter_context(Client(url))
    except KernelserveError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def check(claim: str, holds: bool) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


@contextlib.contextmanager
def _own_server(flags: tuple[str, ...]) -> Iterator[str]:
    command = [sys.executable, "-m", "kernelserve", "serve", "--port", "0", "--no-data-dir", *flags]
    # Settings meant for another server, such as its data folder, must not reach this one.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELSERVE_")}
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        with subprocess.Popen(command, stdout=file, stderr=file, env=env) as process:
            try:
                while "ready to serve" not in log.read_text():
                    if process.poll() is not None:
                        sys.exit(f"The server did not start:\n{log.read_text()}")
                    time.sleep(0.05)
                yield re.findall(r"listening on (http://[\d.]+:\d+)", log.read_text())[0]
            finally:
                process.terminate()
