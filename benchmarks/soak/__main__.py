"""Soaks a server of its own on loopback, and exits with 1 unless every requirement holds."""

import argparse
import asyncio
import signal
import sys
import time

from benchmarks.report import table
from benchmarks.soak import Finding, mixed, overload, restart, shapes, state

TRIALS = {
    "shapes": shapes.run,
    "overload": overload.run,
    "restart": restart.run,
    "mixed": mixed.run,
    "state": state.run,
}
LONGEST_TRIAL_SECONDS = 600


def run_trial(name: str, quick: bool) -> list[Finding]:
    try:
        return asyncio.run(asyncio.wait_for(TRIALS[name](quick), LONGEST_TRIAL_SECONDS))
    except TimeoutError:
        return [Finding(f"It ends within {LONGEST_TRIAL_SECONDS} s", "it was stopped", False)]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="trial", help=f"any of {', '.join(TRIALS)}")
    parser.add_argument("--quick", action="store_true", help="fewer shapes and shorter loads")
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - set(TRIALS):
        parser.error(f"no trial named {', '.join(sorted(unknown))}; there are {', '.join(TRIALS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children are stopped

    findings = []
    for name in arguments.trials or TRIALS:
        start = time.monotonic()
        findings += [(name, finding) for finding in run_trial(name, arguments.quick)]
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    rows = [
        {
            "Trial": name,
            "Requirement": finding.requirement,
            "Found": finding.found,
            "Result": "holds" if finding.holds else "**fails**",
        }
        for name, finding in findings
    ]
    print(table(rows))
    return 0 if all(finding.holds for _, finding in findings) else 1


if __name__ == "__main__":
    sys.exit(main())
