"""What the suites find, and its Markdown."""

import os
import platform
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.timing import LEAST_NOISE, Ratio, Series

Row = dict[str, str]
# For each row, each contender's samples.
Results = dict[str, dict[str, Series]]

LEGEND = (
    "A timing reads `median (p99, spread)`, in microseconds unless its table says otherwise. "
    "The spread is the range of the rounds' medians as a share of the median. A ratio is the "
    "median of the ratios within each round. It reads `level` if it is within two standard errors "
    f"of 1, or within {LEAST_NOISE:.0%}."
)


@dataclass
class Target:
    measure: str
    goal: str
    found: str
    met: bool


@dataclass
class Panel:
    """A part of the chart."""

    title: str
    results: Results
    as_rates: bool = False


@dataclass
class Section:
    title: str
    method: str
    tables: list[list[Row]]
    targets: list[Target] = field(default_factory=list)
    panel: Panel | None = None


def at_least(measure: str, ratio: float, goal: float) -> Target:
    return Target(measure, f"at least {goal:g}x", f"{ratio:.2f}x", ratio >= goal)


def at_most(measure: str, ratio: float, goal: float) -> Target:
    return Target(measure, f"at most {goal:g}x", f"{ratio:.2f}x", ratio <= goal)


def share_at_most(measure: str, share: float, goal: float) -> Target:
    return Target(measure, f"at most {goal:.0%}", f"{share:.1%}", share <= goal)


def times(ratio: float) -> str:
    if isinstance(ratio, Ratio) and ratio.is_within_noise:
        return "level" if ratio.is_level else f"{ratio:.2f}x (noisy)"
    return f"{ratio:.2f}x"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def timings(series: Mapping[str, Series], unit: float = 1) -> Row:
    return {
        name: f"{number(one.median / unit)} ({number(one.p99 / unit)}, {one.spread:.0%})"
        for name, one in series.items()
    }


def rates(series: Mapping[str, Series]) -> Row:
    """Calls a second, from the times for each call completed."""
    return {name: f"{number(1e6 / one.median)} ({one.spread:.0%})" for name, one in series.items()}


def table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[row.get(column, "-") for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(setting: Row, sections: Sequence[Section]) -> str:
    targets = [
        {
            "Measure": target.measure,
            "Target": target.goal,
            "Measured": target.found,
            "Result": "met" if target.met else "**missed**",
        }
        for section in sections
        for target in section.targets
    ]
    facts = [{"Setting": name, "Value": value} for name, value in setting.items()]
    blocks = ["## Setting", table(facts), _wrap(LEGEND)]
    for section in sections:
        blocks += [f"## {section.title}", _wrap(section.method)]
        blocks += [table(rows) for rows in section.tables if rows]
    if targets:
        blocks += ["## Targets", table(targets)]
    return "\n\n".join(blocks) + "\n"


def hardware(info: Mapping[str, Any]) -> str:
    cpu = dict(
        (part.strip() for part in line.split(":", 1))
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if ":" in line
    )
    name = cpu.get("model name", platform.machine())
    family = f"family {cpu.get('cpu family', '?')}, model {cpu.get('model', '?')}"
    return f"{len(os.sched_getaffinity(0))} CPUs of {name} ({family}), {info['isa']}"


def _wrap(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)
