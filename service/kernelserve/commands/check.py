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
    parser.add_argument(
        "--precision",
        choices=("bfloat16", "int8"),
        help="Load at this precision, and show the change in outputs, speed and memory",
    )
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE.safetensors",
        help="Compare the precisions on these inputs, and not on random ones",
    )


def run(args: argparse.Namespace) -> int:
    from kernelserve.runtime.inspection import Inspector  # loads oneDNN, which --help need not

    if args.inputs and not args.precision:
        print("kernelserve: --inputs needs --precision", file=sys.stderr)
        return 2
    try:
        inspector = Inspector(Settings())  # type: ignore[call-arg]
        paths = inspector.find(args.path)
    except (StartupError, ValidationError) as error:
        print(f"kernelserve: {error}", file=sys.stderr)
        return 1
    status = 0
    for index, (name, path) in enumerate(paths.items()):
        try:
            print("\n" * bool(index) + inspector.describe(name, path, args.precision, args.inputs))
        except StartupError as error:
            print(f"kernelserve: model {name!r}: {error}", file=sys.stderr)
            status = 1
    return status
