"""Start a private server, and call each kernel family cold and then warm."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kernelserve_client import Client, KernelserveError, Result, SparseRows, Unavailable

START_SECONDS = 60
STOP_SECONDS = 10
# Any other setting could point the demo at a real data folder, or make it ask for a key.
INHERITED_SETTINGS = ("KERNELSERVE_THREADS", "KERNELSERVE_ISA")
ROW = "{:<11} {:<34} {:<10} {:>10} {:>9} {:>9} {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, help="kernel threads; by default every CPU")


def run(args: argparse.Namespace) -> int:
    try:
        with _private_server(args.threads) as url, Client(url, api_key="") as ks:
            _show(ks)
    except KernelserveError as error:
        print(f"kernelserve demo: {error}", file=sys.stderr)
        return 1
    return 0


def _show(ks: Client) -> None:
    print(f"A private server is running at {ks.url}. Times are in microseconds.\n")
    print(
        ROW.format(
            "operator", "work", "plan", "round trip", "server", "prepare", "compute", "kernel"
        )
    )
    for work, call in _calls(ks):
        for turn in ("cold", "warm"):
            start = time.perf_counter()
            result = call()
            round_trip = (time.perf_counter() - start) * 1e6
            kernel, timing = result.kernels[0], result.timing
            times = (round_trip, timing.total_us, timing.prepare_us, timing.compute_us)
            about = (kernel.op, work if turn == "cold" else "", f"{turn} {kernel.cache}")
            print(ROW.format(*about, *(f"{each:.0f}" for each in times), kernel.impl))


def _calls(ks: Client) -> list[tuple[str, Callable[[], Result]]]:
    generator = np.random.default_rng(0)

    def random(*shape: int) -> NDArray[np.float32]:
        return generator.normal(0, 0.05, shape).astype(np.float32)

    x, activations, table = random(8, 768), random(128, 768), random(1000, 128)
    weight, bias = ks.put(random(768, 3072)), ks.put(random(3072))
    weight_x, weight_h = ks.put(random(256, 1024)), ks.put(random(256, 1024))
    rows = SparseRows(generator.integers(0, 1000, 256), random(256, 128), height=1000)
    variable = ks.variable("table", table)
    return [
        (
            "50 steps, width 256, peepholes",
            partial(ks.lstm, random(50, 256), weight_x, weight_h, peepholes=random(768)),
        ),
        ("[8, 768] by [768, 3072]", partial(ks.mul, x, weight)),
        ("both gradients of that", partial(ks.mul_grad, x, weight, random(8, 3072))),
        ("the same with bias and gelu", partial(ks.matmul, x, weight, bias, activation="gelu")),
        ("[768] + [128, 768]", partial(ks.add, random(768), activations)),
        ("[128, 768]", partial(ks.layer_norm, activations, random(768), random(768))),
        ("[128, 768]", partial(ks.axpy, activations, activations, alpha=0.5)),
        ("twice 256 sparse rows of 128", partial(ks.sum, [rows, rows])),
        (
            "256 sparse rows, in place",
            partial(ks.sgd, variable, rows, learning_rate=0.1, in_place=True),
        ),
    ]


@contextlib.contextmanager
def _private_server(threads: int | None) -> Iterator[str]:
    command = [sys.executable, "-m", "kernelserve", "serve", "--port", "0", "--no-data-dir"]
    if threads is not None:
        command += ["--threads", str(threads)]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("KERNELSERVE_") or name in INHERITED_SETTINGS
    }
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            yield _wait_for_url(server, Path(log.name))
        finally:
            server.terminate()
            try:
                server.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()


def _wait_for_url(server: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        text = log.read_text(errors="replace")
        if "ready to serve" in text and (
            found := re.search(r"listening on (http://\S+:\d+)", text)
        ):
            return found[1]
        time.sleep(0.05)
    raise Unavailable(f"the server did not start:\n{log.read_text(errors='replace')}")
