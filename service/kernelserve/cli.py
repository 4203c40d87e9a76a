"""The `kernelserve` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

# Each module has add_arguments(parser) and run(args). Only the chosen one is imported.
_COMMANDS = {
    "serve": ("kernelserve.server.command", "Serve kernels over HTTP"),
    "check": (
        "kernelserve.commands.check.command",
        "Load a model, and describe it or what is wrong",
    ),
    "demo": ("kernelserve.commands.demo", "Start a server and call each kernel family"),
    "bench": ("kernelserve.commands.bench", "Measure a running server"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if "serve" in argv[:1]:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # before the imports, which take a while
    elif "demo" in argv[:1] and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # or its server would outlive it

    from kernelserve import bundled_sdk

    with bundled_sdk.checked():
        return _run(argv)


def _run(argv: Sequence[str]) -> int:
    from kernelserve import __version__

    parser = argparse.ArgumentParser(
        prog="kernelserve", description="oneDNN CPU kernels as a network service"
    )
    parser.add_argument("--version", action="version", version=f"kernelserve {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    args = parser.parse_args(argv)
    try:
        status: int = args.run_command(args)
    except KeyboardInterrupt:
        return 130
    return status
