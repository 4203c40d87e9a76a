"""`kernelserve serve`: a flag for each setting."""

from __future__ import annotations

import argparse
import sys

from pydantic import ValidationError

from kernelserve.errors import StartupError
from kernelserve.settings import DERIVED, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a variable: --max-queue is KERNELSERVE_MAX_QUEUE. "
        "Sizes may have a unit, as in 64MiB."
    )
    for name, field in Settings.model_fields.items():
        default = "from --max-memory" if name in DERIVED else field.default
        parser.add_argument(
            _flag(name),
            action=argparse.BooleanOptionalAction if field.annotation is bool else "store",
            default=argparse.SUPPRESS,
            help=f"{field.description}"
            + ("" if default in (None, "") else f" (default {default})"),
        )
    parser.add_argument(
        "--no-data-dir",
        dest="data_dir",
        action="store_const",
        const=None,
        default=argparse.SUPPRESS,
        help="Keep the variables in memory only",
    )


def run(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if name in Settings.model_fields}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        for problem in error.errors():
            name = str(problem["loc"][0])
            source = _flag(name) if name in given else f"KERNELSERVE_{name.upper()}"
            print(f"kernelserve: {source}: {problem['msg']}", file=sys.stderr)
        return 2

    from .lifecycle import serve  # loads oneDNN and FastAPI, which --help should not wait for

    try:
        serve(settings)
    except StartupError as error:
        print(f"kernelserve: {error}", file=sys.stderr)
        return 1
    return 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
