"""Many operators in one round trip."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Unpack

from ._arrays import as_array, as_dtype, as_list, dtype_name, is_bare
from ._gradients import OperatorsWithGradients
from ._model_folder import Options, options_for, write_model
from ._models import RUN_MODEL, Model, Steps
from ._operands import (
    Operand,
    entries,
    is_write,
    located,
    plain_attributes,
    sole_output,
    whole_dtype,
)
from ._origins import Origin, callers_line
from ._residents import Constant, Variable
from ._results import Result, SparseRows
from ._subscripts import written
from ._symbols import Symbol
from ._tables import LIST_INPUT
from ._values import CONSTANT_PREFIX, TensorSpec
from ._wire import pack

_Key = tuple[int, str]  # a step's index and one of its outputs


@dataclass(slots=True)
class _Step:
    op: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    usual_output: str = "out"


class _Server(Protocol):
    """What `save` needs of a `Client`."""

    def load(
        self,
        source: Program,
        *,
        precision: str = ...,
        skip_padding: str | None = ...,
        state: dict[str, str] | None = ...,
    ) -> Model: ...
    def warmup(self, target: Program, inputs: Mapping[str, Operand]) -> object: ...


class Program(OperatorsWithGradients[Symbol]):
    """Records operator calls as steps, for `Client.run` or `save`. It needs no server.

    An operand is a symbolic value, a number, a `Constant`, a `Variable`, or an array, which is
    copied into a constant. A step computes only the outputs that something uses. It prints as its
    steps.
    """

    def __init__(self) -> None:
        self._inputs: dict[str, dict[str, Any] | None] = {}
        self._captured: dict[str, Constant | Variable | SparseRows] = {}
        self._captured_names: dict[object, str] = {}
        self._models: dict[str, Model] = {}
        self._steps: list[_Step] = []
        self._origins: list[Origin] = []
        self._used: dict[_Key, None] = {}
        self._outputs: dict[_Key, str] = {}
        self._packed: bytes | None = None
        self._stored: tuple[bytes, str] | None = None  # a description, and its name on a server
        self._writes = False

    def input(
        self, name: str, dtype: Any = None, shape: Sequence[int | str] | None = None
    ) -> Symbol:
        """Declares an input. A string in `shape` names a dimension that each run may change.

        Without dtype and shape it takes any value, such as a learning rate or sparse rows.
        """
        self._check_new(name)
        if (dtype is None) != (shape is None) or isinstance(shape, str):
            raise ValueError(f"input {name!r}: give a dtype and a list of sizes, or neither")
        self._inputs[name] = None
        if shape is not None:
            sizes = [size if isinstance(size, str) else operator.index(size) for size in shape]
            self._inputs[name] = {"dtype": dtype_name(dtype), "shape": sizes}
        self._packed = None
        return Symbol(self, name)

    def output(self, /, **values: Symbol) -> None:
        """Names the values that a run returns."""
        for name, symbol in values.items():
            self._check_new(name)
            key = self._use(symbol) if isinstance(symbol, Symbol) else None
            if not isinstance(key, tuple):
                raise ValueError(f"output {name!r} must be the result of a step")
            if key in self._outputs:
                raise ValueError(f"output {name!r} is already returned as {self._outputs[key]!r}")
            self._outputs[key] = name
            self._packed = None

    def call(
        self,
        op: str,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Symbol:
        """Adds a step. `outputs` is accepted so that code written for a client runs unchanged."""
        attrs = attrs or {}
        symbolic = {name: self._use(each) for name, each in attrs.items() if type(each) is Symbol}
        step = _Step(op, {}, plain_attributes(op, {**attrs, **dict.fromkeys(symbolic)}) | symbolic)
        for name, operand in inputs.items():
            whole = whole_dtype(op, name, step.attrs)
            try:
                if name == LIST_INPUT:
                    step.inputs[name] = [self._operand(entry, whole) for entry in entries(operand)]
                elif operand is not None:
                    step.inputs[name] = self._operand(operand, whole)
            except (TypeError, ValueError) as error:
                raise located(error, op, name) from None
        return self._add(step, is_write(op, step.attrs))

    def run_model(self, model: Model | str, inputs: Mapping[str, Operand]) -> Symbol:
        """Adds a step that runs a `Model`, or one of the server's own.

        The symbol's attributes are the model's outputs, and `symbol["name"]` may also be a value
        inside an ONNX graph. If a `Model` has one output, the symbol itself stands for that.
        """
        name = model.name if isinstance(model, Model) else model
        step, writes = _Step(RUN_MODEL, {}, {"model": name}), name.startswith(CONSTANT_PREFIX)
        operands: dict[str, Any] = dict(inputs)
        if isinstance(model, Model):
            self._models[name] = model
            # A program's tensors become this one's, so they are re-sent and saved like any other.
            operands |= model._captured
            writes = isinstance(model._source, Steps) and model._source.writes
            if len(model.outputs) == 1:
                (step.usual_output,) = model.outputs
        for role, operand in operands.items():
            try:  # The server reads bare numbers as the dtype that the model declares.
                bare = is_bare(operand)
                step.inputs[role] = as_list(operand) if bare else self._operand(operand, None)
            except (TypeError, ValueError) as error:
                raise located(error, RUN_MODEL, role) from None
        return self._add(step, writes)

    def gradients(
        self, loss: Symbol, values: Iterable[Symbol | Variable | Constant]
    ) -> list[Symbol]:
        """The gradient of `loss`, which is one number, for each variable, input or result given.

        Each has its value's dtype and shape. A table that only `embedding` reads gets sparse rows.
        """
        if not isinstance(loss, Symbol):
            raise TypeError(f"gradients: loss must be a symbolic value, not {type(loss).__name__}")
        if isinstance(values, Symbol | Variable | Constant | Mapping) or hasattr(values, "shape"):
            raise TypeError("gradients: values must be a list, as in gradients(loss, [weight])")
        names = []
        for value in values:
            if not isinstance(value, Symbol | Variable | Constant):  # equal arrays would be one
                kind = type(value).__name__
                raise TypeError(f"gradients: make each value a variable or an input, not {kind}")
            names.append(self._operand(value, None))
        step = self._add(_Step("gradients", {"loss": self._use(loss), "values": names}, {}), False)
        return [step[f"grad_{index}"] for index in range(len(names))]

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        warmup: Iterable[Mapping[str, int]] = (),
        check: _Server | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Writes a model folder, in which each variable is a constant with its present value.

        Each `warmup` entry gives every named dimension a size. `check` is a `Client`. Its server
        first loads the program and builds those plans, and nothing is written if it refuses.

        `precision`, `skip_padding` and `state` are as for `Client.load`, and `pooling` is for
        /v1/embeddings. One that is not given keeps the value that the folder has, and None
        removes it.
        """
        if check is not None and not callable(getattr(check, "__enter__", None)):
            raise TypeError(f"check must be a Client, not {type(check).__name__}")
        if undeclared := [name for name, declared in self._inputs.items() if declared is None]:
            raise ValueError(f"a model's inputs need a dtype and a shape, but not {undeclared}")
        kept = options_for(Path(folder), options, self._inputs)
        checking = None if check is None else partial(self._without_variables()._check, check, kept)
        write_model(Path(folder), replace(self._as_steps(), options=kept), warmup, checking)

    def __repr__(self) -> str:
        """The steps as text. An unreturned result is named for its step: %3, or %3.mean."""
        results: list[list[_Key]] = [[] for _ in self._steps]
        for key in self._used:
            results[key[0]].append(key)
        lines = [
            f"input {name}" + (f": {_type_text(**declared)}" if declared else "")
            for name, declared in self._inputs.items()
        ]
        for index, (step, origin) in enumerate(zip(self._steps, self._origins, strict=True)):
            targets = ", ".join(map(self._text, results[index]))
            call = f"{self._expression(step)}  # step {index}, {origin.line}"
            lines.append(f"{targets} = {call}" if targets else call)
        return "\n".join([*lines, f"return {', '.join(self._outputs.values())}".rstrip()])

    def _expression(self, step: _Step) -> str:
        if step.op == "slice" and "x" in step.inputs and (subscript := written(step.attrs)):
            return f"{self._text(step.inputs['x'])}[{subscript}]"
        arguments = [f"{role}={self._text(each)}" for role, each in step.inputs.items()]
        arguments += [
            f"{name}={self._text(each) if self._is_symbolic(each) else repr(each)}"
            for name, each in step.attrs.items()
            if each is not None
        ]
        return f"{step.op}({', '.join(arguments)})"

    def _is_symbolic(self, attribute: object) -> bool:
        return type(attribute) is tuple or (type(attribute) is str and attribute in self._inputs)

    def _text(self, operand: Any) -> str:
        match operand:
            case list():
                return f"[{', '.join(map(self._text, operand))}]"
            case (index, output):
                usual = output == self._steps[index].usual_output
                return self._outputs.get(operand, f"%{index}" if usual else f"%{index}.{output}")
            case str() if operand in self._captured:
                return self._text(self._captured[operand])
            case Variable():
                return f"<variable {operand.name}: {_type_text(operand.dtype, operand.shape)}>"
            case Constant():
                return f"<{_type_text(operand.dtype, operand.shape)}>"
            case SparseRows():
                return f"<rows of {operand.height}: {self._text(operand.values)}>"
        return str(operand)

    def _without_variables(self) -> Program:
        """A copy that takes the variables as inputs, so that any server can check it."""
        other = copy.copy(self)
        other._inputs, other._captured, other._packed = dict(self._inputs), {}, None
        for name, each in self._captured.items():
            if isinstance(each, Variable):
                other._inputs[name] = {"dtype": each.dtype, "shape": list(each.shape)}
            else:
                other._captured[name] = each
        return other

    def _check(
        self, server: _Server, options: Mapping[str, Any], warmup: list[dict[str, int]]
    ) -> None:
        # A server checks for every size, but only once it holds all that the program uses.
        uploaded = {name: value for name, value in options.items() if name != "pooling"}
        if not all(port["dtype"] for port in server.load(self, **uploaded).outputs.values()):
            warmup = warmup or [{}]
        for dims in warmup:
            specs = {
                name: TensorSpec(port["dtype"], tuple(_size(each, dims) for each in port["shape"]))
                for name, port in self._inputs.items()
                if port
            }
            server.warmup(self, specs)

    def _as_steps(self) -> Steps:
        captured, models = dict(self._captured), dict(self._models)
        return Steps(self._describe(), captured, models, self._writes, origins=tuple(self._origins))

    def _add(self, step: _Step, writes: bool) -> Symbol:
        inner = None
        if step.op == RUN_MODEL:
            model = self._models.get(step.attrs["model"])
            inner = model._origins if model else ()
        self._steps.append(step)
        self._origins.append(Origin(step.op, callers_line(), inner))
        self._writes |= writes
        self._packed = None
        return Symbol(self, len(self._steps) - 1)

    def _bind(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's inputs, together with what the steps captured."""
        given = {name for name, value in inputs.items() if value is not None}
        if given != self._inputs.keys():
            raise ValueError(f"the program takes {list(self._inputs)}, but got {sorted(given)}")
        return {**inputs, **self._captured}

    def _packed_description(self) -> bytes:
        if self._packed is None:
            self._packed = b"".join(pack(self._describe()))
        return self._packed

    def _describe(self) -> dict[str, Any]:
        if not self._outputs and not self._writes:
            raise ValueError("the program returns nothing: name its results with output()")
        names = {key: f"_{self._steps[key[0]].op}{key[0]}_{key[1]}" for key in self._used}
        names |= self._outputs

        def named(value: Any) -> Any:
            if isinstance(value, list):
                return [named(entry) for entry in value]
            return names[value] if isinstance(value, tuple) else value

        steps: list[dict[str, Any]] = [
            {
                "op": step.op,
                "inputs": {name: named(value) for name, value in step.inputs.items()},
                "attrs": {name: named(value) for name, value in step.attrs.items()},
                "outputs": {},
            }
            for step in self._steps
        ]
        for (index, output), name in names.items():
            steps[index]["outputs"][output] = name
        signature = {name: declared for name, declared in self._inputs.items() if declared}
        return {"signature": signature, "steps": steps, "outputs": list(self._outputs.values())}

    def _operand(self, operand: Any, whole: str | None) -> _Key | str | float:
        if type(operand) in (float, int):
            return operand  # type: ignore[no-any-return]
        if isinstance(operand, Symbol):
            return self._use(operand)
        if isinstance(operand, Result):
            operand = sole_output(operand)
        if isinstance(operand, SparseRows):
            rows, values = _resident(operand.rows, "int64"), _resident(operand.values, whole)
            operand = SparseRows(rows, values, operand.height)
        else:
            operand = _resident(operand, whole)
        key = getattr(operand, "name", operand)
        if key not in self._captured_names:
            label = operand.name if isinstance(operand, Variable) else "weight"
            self._captured_names[key] = f"_{len(self._captured)}_{label}"
            self._captured[self._captured_names[key]] = operand
        return self._captured_names[key]

    def _use(self, symbol: Symbol) -> _Key | str:
        if symbol._program is not self:
            raise ValueError(f"{symbol!r} belongs to another program")
        if isinstance(symbol._source, str):
            return symbol._source
        key = (symbol._source, symbol._output or self._steps[symbol._source].usual_output)
        self._used[key] = None
        return key

    def _check_new(self, name: str) -> None:
        if not name or name.startswith("_"):
            raise ValueError(f"a name cannot be empty or start with an underscore: {name!r}")
        if name in self._inputs or name in self._outputs.values():
            raise ValueError(f"the program already has a value named {name!r}")


def _type_text(dtype: str, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _size(entry: int | str, dims: Mapping[str, int]) -> int:
    return dims.get(entry, 1) if isinstance(entry, str) else entry


def _resident(operand: Any, whole: str | None) -> Constant | Variable:
    if isinstance(operand, Symbol):
        raise TypeError("sparse rows cannot be built from symbolic values; make them an input")
    if isinstance(operand, Constant | Variable):
        return operand
    if (
        whole
        and is_bare(operand)
        and (whole == "float64" or as_array(operand, indices=True).dtype.kind == "i")
    ):
        with suppress(ValueError):
            return Constant(as_dtype(operand, whole))
    return Constant(as_array(operand))
