"""The end of docs/models.md."""

import inspect
import textwrap

from kernelserve.formats.onnx.converters import CONVERTERS

from . import ROOT
from .reference import MARKER

PAGE = ROOT / "docs/models.md"


def render() -> str:
    docs = {"If": ""} | {name: inspect.getdoc(each) or "" for name, each in CONVERTERS.items()}
    operators = [(name, " ".join(doc.split())) for name, doc in sorted(docs.items())]
    whole = ", ".join(f"`{name}`" for name, limits in operators if not limits)
    lines = [textwrap.fill(f"These have no limits of their own: {whole}.", 100), ""]
    lines += ["| Operator | Limits |", "| --- | --- |"]
    lines += [f"| `{name}` | {limits} |" for name, limits in operators if limits]
    return PAGE.read_text().split(MARKER)[0] + MARKER + "\n" + "\n".join(lines) + "\n"
