"""Rewrites the second half of operators.md from the operators' declarations. Run `make docs`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import OUT_DTYPE, Attr
from kernelserve.ops import OPERATORS

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest is written by `make docs`. -->\n"
_MOST_CHOICES_SHOWN = 8


def render() -> str:
    forward = [op for name, op in OPERATORS.items() if not name.endswith("_grad")]
    groups = groupby(forward, key=lambda op: (op.inputs, op.attrs, op.outputs))
    sections = ["\n".join(_section(list(group))) for _, group in groups]
    return PAGE.read_text().split(MARKER)[0] + MARKER + "\n" + "\n\n".join(sections) + "\n"


def _section(operators: list[Operator]) -> Iterator[str]:
    """Operators with one signature share a section."""
    first = operators[0]
    yield f"### {', '.join(op.name for op in operators)}\n"
    yield from [first.doc] if len(operators) == 1 else (f"- `{o.name}`: {o.doc}" for o in operators)
    yield "\n| Name | Is | Default | Meaning |\n| --- | --- | --- | --- |"
    for each in first.inputs:
        yield f"| `{each.name}` | {'optional ' * each.optional}input | | {each.doc} |"
    for attr in first.attrs:
        if attr is not OUT_DTYPE:
            yield _attribute(attr)
    for output in first.outputs:
        yield f"| `{output.name}` | output{', on request' * output.optional} | | {output.doc} |"
    if gradient := OPERATORS.get(f"{first.name}_grad"):
        names = (
            f"`{each.name}{'_0`, `grad_xs_1`, ...' if each.many else '`'}"
            for each in gradient.outputs
        )
        yield f"\nGradients: {', '.join(names)}"


def _attribute(attr: Attr) -> str:
    default = (
        "required"
        if attr.required
        else ""
        if attr.default is None
        else f"`{json.dumps(attr.default)}`"
    )
    choices = ", ".join(f"`{choice}`" for choice in attr.choices)
    meaning = f"{attr.doc}: {choices}" if 0 < len(attr.choices) <= _MOST_CHOICES_SHOWN else attr.doc
    return f"| `{attr.name}` | {'run-time ' * attr.runtime}attribute | {default} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(render())
