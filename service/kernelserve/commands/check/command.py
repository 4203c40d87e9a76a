"""`kernelserve check`: loads models as the server would, and describes them or their faults."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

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
    parser.add_argument("--pooling", choices=("mean", "cls", "last"), help="As for serve")
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE.safetensors",
        help="Compare the precisions on these inputs, and not on random ones",
    )


def run(args: argparse.Namespace) -> int:
    from .inspection import Inspector  # loads oneDNN, which --help should not wait for

    if args.inputs and not args.precision:
        print("kernelserve: --inputs needs --precision", file=sys.stderr)
        return 2
    try:
        given: dict[str, Any] = {"pooling": args.pooling} if args.pooling else {}
        inspector = Inspector(Settings(**given))
        found = inspector.find(args.path)
    except (StartupError, ValidationError) as error:
        print(f"kernelserve: {error}", file=sys.stderr)
        return 1
    status, gap = 0, ""
    for name, model in found.items():
        try:
            versions = inspector.versions(name, model)
        except StartupError as error:
            status, versions = _fail(name, error), []
        for source in versions:
            try:
                print(gap + inspector.describe(name, source, args.precision, args.inputs))
                gap = "\n"
            except StartupError as error:
                status = _fail(name, error, source.version)
    return status


def _fail(name: str, error: StartupError, version: str | None = None) -> int:
    place = f"model {name!r}: " + (f"version {version}: " if version else "")
    print(f"kernelserve: {place}{error}", file=sys.stderr)
    return 1
