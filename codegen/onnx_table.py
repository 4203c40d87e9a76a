"""The end of docs/models.md."""

import textwrap

from kernelserve.formats.onnx import supported_operators

from . import ROOT
from .reference import MARKER

PAGE = ROOT / "docs/models.md"


def render() -> str:
    operators = supported_operators()
    whole = ", ".join(f"`{name}`" for name, limits in operators if not limits)
    lines = [textwrap.fill(f"These have no limits of their own: {whole}.", 100), ""]
    lines += ["| Operator | Limits |", "| --- | --- |"]
    lines += [f"| `{name}` | {limits} |" for name, limits in operators if limits]
    return PAGE.read_text().split(MARKER)[0] + MARKER + "\n" + "\n".join(lines) + "\n"
