"""Where one call's compute time goes, for `kernelserve bench --profile`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelserve_client import Result

from . import printable

_MOST_CALLS = 50
_BAR_WIDTH = 20


def measure(call: Callable[[], Result], seconds: float, requests: int | None) -> dict[str, Any]:
    """Each layer's median time, from calls that go one at a time."""
    deadline, calls = time.perf_counter() + seconds, [call().kernels]
    while len(calls) < min(requests or _MOST_CALLS, _MOST_CALLS) and time.perf_counter() < deadline:
        calls.append(call().kernels)
    layers = [
        {
            "name": first.name or first.op,
            "op": first.op,
            "impl": first.impl,
            "shapes": first.shapes or [],
            "compute_us": float(np.median([each.compute_us for each in (first, *others)])),
        }
        for first, *others in zip(*calls, strict=True)
    ]
    operators: dict[object, dict[str, Any]] = {}
    for layer in layers:
        entry = operators.setdefault(layer["op"], {"op": layer["op"], "layers": 0, "compute_us": 0})
        entry["layers"] += 1
        entry["compute_us"] += layer["compute_us"]
    ranked = sorted(operators.values(), key=lambda entry: -entry["compute_us"])
    return {"calls": len(calls), "layers": layers, "operators": ranked}


def as_text(profile: dict[str, Any]) -> str:
    layers, operators = profile["layers"], profile["operators"]
    total = sum(each["compute_us"] for each in layers) or 1

    def timed(entry: dict[str, Any]) -> list[str]:
        return [f"{entry['compute_us']:9.1f}", f"{entry['compute_us'] / total:6.1%}"]

    by_layer = [
        [*timed(each), each["op"], ", ".join(map(_shape, each["shapes"])), printable(each["name"])]
        for each in layers
    ]
    by_operator = [
        [
            *timed(each),
            each["op"],
            f"{each['layers']:6}",
            "#" * round(_BAR_WIDTH * each["compute_us"] / total),
        ]
        for each in operators
    ]
    times = [f"{'us':>9}", " share"]
    return "\n".join(
        [
            f"\nBy layer, medians of {profile['calls']} calls",
            *_table([[*times, "operator", "outputs", "name"], *by_layer]),
            "\nBy operator",
            *_table([[*times, "operator", "layers", ""], *by_operator]),
        ]
    )


def _shape(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
