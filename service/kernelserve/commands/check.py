"""`kernelserve check`: loads models as the server would, and describes them or their faults."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from pydantic import ValidationError

from kernelserve.errors import StartupError
from kernelserve.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="Anything that --models takes")


def run(args: argparse.Namespace) -> int:
    from kernelserve.runtime.inspection import Inspector  # loads oneDNN, which --help need not

    try:
        inspector = Inspector(Settings())  # type: ignore[call-arg]
        paths = inspector.find(args.path)
    except (StartupError, ValidationError) as error:
        print(f"kernelserve: {error}", file=sys.stderr)
        return 1
    status = 0
    for index, (name, path) in enumerate(paths.items()):
        try:
            print("\n" * bool(index) + inspector.describe(name, path))
        except StartupError as error:
            print(f"kernelserve: model {name!r}: {error}", file=sys.stderr)
            status = 1
    return status
