"""Runs the benchmark suites, and prints their report as Markdown."""

import argparse
import os
import platform
import re
import shlex
import signal
import sys
import time
from pathlib import Path

from benchmarks import BUILD, ROOT, report
from benchmarks.bench import Bench, Options
from benchmarks.server import Server
from benchmarks.suites import CHARTED, SUITES
from benchmarks.worker import Worker

ROUNDS, QUICK_ROUNDS = 7, 3
RELEASE = "fe1b898"
README_CHART = ROOT / "docs" / "benchmark.png"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    add("--rows", type=re.compile, default="", help="a regular expression that picks rows by name")
    add("--quick", action="store_true", help="fewer and shorter rounds")
    add("--rounds", type=int, help=f"{ROUNDS} by default, or {QUICK_ROUNDS} with --quick")
    add("--threads", type=int, help="for every contender; by default as many as the server picks")
    add(
        "--baseline",
        default=RELEASE,
        help=f"for regression: a git revision ({RELEASE}) or a Python",
    )
    add("--out", type=Path, default=BUILD, help="the folder for report.md and benchmark.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    if any(count is not None and count < 1 for count in (arguments.rounds, arguments.threads)):
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def run_suites(
    names: list[str], options: Options, versions: dict[str, str]
) -> list[report.Section]:
    """The sections of the suites that had a row to measure. Adds to the peers' `versions`."""
    sections = []
    for name in names:
        print(name, file=sys.stderr)
        start = time.monotonic()
        with Bench(options) as bench:
            section = SUITES[name](bench)
        print(f"  took {time.monotonic() - start:.0f} s", file=sys.stderr)
        if section is None:
            continue
        if bench.left_out:
            for target in section.targets:
                target.measure += " (selected rows only)"
        sections.append(section)
        versions |= bench.versions
    return sections


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped
    load = os.getloadavg()[0]
    with Server() as server:
        info = server.client.info()
    options = Options(
        threads=arguments.threads or info["threads"],
        rounds=arguments.rounds or (QUICK_ROUNDS if arguments.quick else ROUNDS),
        quick=arguments.quick,
        rows=arguments.rows,
        baseline=arguments.baseline,
    )
    versions = {"Python": platform.python_version(), "oneDNN": info["onednn"]}
    sections = run_suites(arguments.suites or list(SUITES), options, versions)
    if not sections:
        sys.exit(f"No row matches {arguments.rows.pattern!r}.")

    setting = {
        "Command": f"`{shlex.join(['python', '-m', 'benchmarks', *sys.argv[1:]])}`",
        "Hardware": report.hardware(info),
        "Threads": f"{options.threads} for every contender; callers run on the same CPUs",
        "Rounds": f"{options.rounds}, or fewer for slow rows",
        "Load average at the start": f"{load:.1f}",
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    text = report.markdown(setting, sections)
    print(text)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "report.md").write_text(text)

    if panels := [each.panel for each in sections if each.panel and each.panel.results]:
        chart = arguments.out.resolve() / README_CHART.name
        caption = f"float32 unless named, {options.threads} threads, {setting['Hardware']}"
        with Worker("chart") as painter:
            painter.call("benchmarks.chart:draw", panels, caption, chart)
        if len(panels) == len(CHARTED) and not (arguments.quick or arguments.rows.pattern):
            README_CHART.write_bytes(chart.read_bytes())
    print(f"Saved in {arguments.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
