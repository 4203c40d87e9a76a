"""The second half of docs/operators.md."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import groupby

from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import OUT_DTYPE, Attr

from . import ROOT

PAGE = ROOT / "docs/operators.md"
MARKER = "<!-- The rest is written by `make generate`. -->\n"
_MOST_CHOICES_SHOWN = 8


def render(declared: Mapping[str, Operator]) -> str:
    forward = [op for name, op in declared.items() if not name.endswith("_grad")]
    groups = groupby(forward, key=lambda op: (op.inputs, op.attrs, op.outputs))
    sections = ["\n".join(_section(list(group), declared)) for _, group in groups]
    return PAGE.read_text().split(MARKER)[0] + MARKER + "\n" + "\n\n".join(sections) + "\n"


def _section(operators: list[Operator], declared: Mapping[str, Operator]) -> Iterator[str]:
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
    if gradient := declared.get(f"{first.name}_grad"):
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
