"""From the flags of `kernelserve bench` to the call that it repeats."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kernelserve.wire import FLOAT_DTYPES, NUMPY_DTYPES, parse_dtype
from kernelserve_client import Client, Result

DEFAULT_OP = "matmul"
DEFAULT_INPUTS = [("x", "8x768"), ("y", "768x3072")]
DEFAULT_RESIDENT = ["y"]
_SHAPE = re.compile(r"(\d+(?:x\d+)*)(?::(\w+))?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--op", help="an operator; by default matmul of 8x768 by resident 768x3072")
    target.add_argument("--model", help="a model that the server loaded")
    repeated = partial(parser.add_argument, action="append", default=[])
    repeated(
        "--input",
        type=_assignment,
        metavar="NAME=VALUE",
        help="random values of a shape (8x768, 8x768:bfloat16), a .npy file, or JSON such as "
        "[50,20] or 2.0; repeat xs for each entry of that list",
    )
    repeated("--resident", metavar="NAME", help="store this input as a constant first")
    repeated("--attr", type=_assignment, metavar="NAME=VALUE", help="such as activation=gelu")
    repeated(
        "--dim",
        type=_assignment,
        metavar="NAME=SIZE",
        help="size a model's named dimension (default 1) for the inputs that are not given",
    )


class Workload(NamedTuple):
    description: str
    call: Callable[[], Result]
    profiled: Callable[[], Result]  # the same, with names and shapes in its kernels


def build(ks: Client, args: argparse.Namespace) -> Workload:
    """The call that the flags describe. Raises ValueError if they describe none."""
    generator = np.random.default_rng(0)
    given, resident = args.input, args.resident
    if not (args.op or args.model or given):
        given, resident = DEFAULT_INPUTS, resident or DEFAULT_RESIDENT
    values = [(name, _value(text, generator)) for name, text in given]
    if args.model:
        if args.attr:
            raise ValueError("a model takes no --attr")
        values += _model_inputs(ks, args.model, dict(values), dict(args.dim), generator)
    elif args.dim:
        raise ValueError("--dim needs --model")
    if unknown := set(resident) - {name for name, _ in values}:
        raise ValueError(f"--resident names {sorted(unknown)}, which no --input gives")

    inputs: dict[str, Any] = {}
    for name, value in values:
        operand = ks.put(value) if name in resident else value
        inputs[name] = [*inputs.get(name, []), operand] if name == "xs" and args.op else operand
    summary = ", ".join(_summary(name, value, name in resident) for name, value in values)
    if args.model:
        run = partial(ks.run_model, args.model, inputs)
        return Workload(f"model {args.model}: {summary}", run, partial(run, profile=True))
    op, attrs = args.op or DEFAULT_OP, {name: _attribute(text) for name, text in args.attr}
    call = partial(ks.call, op, inputs, attrs)
    return Workload(f"{op}: {summary}", call, lambda: _with_shapes(call()))


def _with_shapes(result: Result) -> Result:
    """Adds the outputs' shapes to a single operator's report, as a profile would have them."""
    shapes = [np.shape(getattr(each, "values", each)) for each in result.outputs.values()]
    result.kernels = [msgspec.structs.replace(each, shapes=shapes) for each in result.kernels]
    return result


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    return name, value


def _attribute(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _value(text: str, generator: np.random.Generator) -> Any:
    if text.endswith(".npy"):
        return np.load(text)
    if found := _SHAPE.fullmatch(text):
        shape = [int(size) for size in found[1].split("x")]
        return _random(parse_dtype(found[2] or "float32")[0], shape, generator)
    value = _attribute(text)
    if not isinstance(value, list | float | int):
        raise ValueError(f"--input takes a shape such as 8x768, a .npy file or JSON, not {text!r}")
    return value


def _random(dtype: str, shape: list[int], generator: np.random.Generator) -> NDArray[Any]:
    if dtype in FLOAT_DTYPES:
        return generator.uniform(-0.5, 0.5, shape).astype(NUMPY_DTYPES[dtype])
    # Wide integers are usually ids, labels or masks, for all of which 0 and 1 are valid.
    limit = 128 if dtype.endswith("int8") else 2
    return generator.integers(0, limit, shape).astype(dtype)


def _model_inputs(
    ks: Client,
    model: str,
    given: dict[str, Any],
    dims: dict[str, str],
    generator: np.random.Generator,
) -> list[tuple[str, Any]]:
    signatures = {each["name"]: each["inputs"] for each in ks.models()}
    if model not in signatures:
        raise ValueError(f"the server has no model {model!r}, only {list(signatures)}")
    signature = signatures[model]
    shapes = [each["shape"] or () for each in signature.values()]
    named = {size for shape in shapes for size in shape if isinstance(size, str)}
    if not dims.keys() <= named or not all(size.isdigit() for size in dims.values()):
        raise ValueError(f"--dim takes a whole size for each of {sorted(named)}, but got {dims}")
    values = []
    for name, declared in signature.items():
        if name not in given:
            if declared["shape"] is None:
                raise ValueError(f"the model declares no shape for {name!r}, so give it an --input")
            shape = [
                int(dims.get(size, 1)) if size in named else size for size in declared["shape"]
            ]
            values.append((name, _random(declared["dtype"], shape, generator)))
    return values


def _summary(name: str, value: Any, resident: bool) -> str:
    form = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else str(value)[:40]
    return f"{name} {form}{' resident' if resident else ''}"
