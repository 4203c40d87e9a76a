"""Measure an operator or a model on a running server, with your own shapes and concurrency."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kernelserve_client import Client, KernelserveError, Overloaded, Result

from . import _profile, _workload

MAX_CALLERS = 1024
PAUSE_WHEN_REFUSED = 0.01
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
PHASES = ("receive", "decode", "queue", "prepare", "compute", "encode", "total")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="such as http://127.0.0.1:8000 or unix:///path/to/socket")
    _workload.add_arguments(parser)
    parser.add_argument(
        "--concurrency",
        type=_caller_counts,
        default=[1],
        metavar="N[,N...]",
        help="callers at once; a list measures each in turn (default 1)",
    )
    parser.add_argument("--seconds", type=_seconds, default=3.0, help="per measurement (default 3)")
    parser.add_argument("--requests", type=_count, help="stop sooner, after this many requests")
    parser.add_argument(
        "--profile", action="store_true", help="also show the time by layer and by operator"
    )
    parser.add_argument("--api-key", help="default: KERNELSERVE_API_KEY")
    parser.add_argument("--ca-file", help="default: KERNELSERVE_CA_FILE")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        # Without retries, so that a refusal is counted and not hidden in a latency.
        with Client(args.url, api_key=args.api_key, ca_file=args.ca_file, retry_for=0) as ks:
            work, call, profiled = _workload.build(ks, args)
            start = time.perf_counter()
            kernels = call().kernels
            report = {
                "work": work,
                "first_call_us": (time.perf_counter() - start) * 1e6,
                "first_call_cache": kernels[0].cache if kernels else "unknown",
                "kernels": sorted({name for each in kernels for name in each.impl.split("+")}),
                "runs": [_measure(call, n, args.seconds, args.requests) for n in args.concurrency],
            }
            if args.profile:
                report["profile"] = _profile.measure(profiled, args.seconds, args.requests)
    except (KernelserveError, ValueError, TypeError, OSError, MemoryError) as error:
        print(f"kernelserve bench: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def _measure(
    call: Callable[[], Result], callers: int, seconds: float, requests: int | None
) -> dict[str, Any]:
    samples: list[tuple[float, Any]] = []
    tickets = itertools.count()
    stop = threading.Event()
    start = time.perf_counter()

    def keep_calling() -> int:
        refused = 0
        while not stop.is_set() and next(tickets) < (requests or math.inf):
            sent = time.perf_counter()
            try:
                timing = call().timing
                samples.append((time.perf_counter() - sent, timing))
            except Overloaded:
                refused += 1
                time.sleep(PAUSE_WHEN_REFUSED)
            if time.perf_counter() - start >= seconds:
                break
        return refused

    with ThreadPoolExecutor(callers) as pool:
        try:
            futures = [pool.submit(keep_calling) for _ in range(callers)]
            refused = sum(future.result() for future in futures)
        finally:
            stop.set()
    elapsed = time.perf_counter() - start
    if not samples:
        raise Overloaded(f"the server refused all {refused} requests")

    latencies = np.percentile([latency * 1e6 for latency, _ in samples], [*PERCENTILES.values()])
    return {
        "callers": callers,
        "requests": len(samples),
        "refused": refused,
        "requests_per_second": len(samples) / elapsed,
        "latency_us": dict(zip(PERCENTILES, latencies.tolist(), strict=True)),
        "server_us": {
            phase: float(np.median([getattr(timing, f"{phase}_us") for _, timing in samples]))
            for phase in PHASES
        },
    }


def _as_text(report: dict[str, Any]) -> str:
    def row(*cells: object) -> str:
        return "".join(f"{f'{cell:.0f}' if type(cell) is float else cell:>11}" for cell in cells)

    counts = ("callers", "requests", "refused", "requests_per_second")
    return "\n".join(
        [
            report["work"],
            f"kernels: {', '.join(report['kernels'])}",
            f"first call: {report['first_call_us']:.0f} us, cache {report['first_call_cache']}",
            "\nRound trip, in microseconds",
            row("callers", "requests", "refused", "requests/s", *PERCENTILES),
            *(row(*map(run.get, counts), *run["latency_us"].values()) for run in report["runs"]),
            "\nOn the server, medians in microseconds",
            row("callers", *PHASES),
            *(row(run["callers"], *run["server_us"].values()) for run in report["runs"]),
            *([_profile.as_text(report["profile"])] if "profile" in report else []),
        ]
    )


def _count(text: str) -> int:
    if not text.strip().isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, but got {text!r}")
    return int(text)


def _caller_counts(text: str) -> list[int]:
    counts = [_count(part) for part in text.split(",")]
    if max(counts) > MAX_CALLERS:
        raise argparse.ArgumentTypeError(f"at most {MAX_CALLERS} callers, but got {max(counts)}")
    return counts


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite, positive time, but got {text!r}")
    return float(text)
