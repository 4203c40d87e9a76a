"""Rewrites the generated files. Run `make generate`."""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

from kernelserve.ops import OPERATORS

from . import ROOT, onnx_table, reference, sdk


def is_current(path: Path, text: str) -> bool:
    if not path.exists():
        return False
    if path.suffix == ".py":  # its layout is ruff's business
        return ast.dump(ast.parse(path.read_text())) == ast.dump(ast.parse(text))
    return path.read_text() == text


def main() -> None:
    parser = argparse.ArgumentParser("python -m codegen", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a file is stale")
    check = parser.parse_args().check
    modules = sdk.render(list(OPERATORS.values()))
    files = {
        reference.PAGE: reference.render(OPERATORS),
        onnx_table.PAGE: onnx_table.render(),
        **modules,
    }
    if not check:
        for path, text in files.items():
            path.write_text(text)
        subprocess.run(["ruff", "format", "--quiet", *modules], cwd=ROOT, check=True)
    elif stale := [path.name for path, text in files.items() if not is_current(path, text)]:
        sys.exit(f"Stale: {', '.join(stale)}. Run `make generate`.")


if __name__ == "__main__":
    main()
