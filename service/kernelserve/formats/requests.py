"""From a decoded body to the engine's messages. Only the form is checked here."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from kernelserve import wire
from kernelserve.errors import ServiceError, StartupError, unknown_name
from kernelserve.messages import Call, Declared, ModelRun, ModelShapes, Program, Run, Step
from kernelserve.ops import OPERATORS
from kernelserve.settings import Settings
from kernelserve.wire import Tensor, brief

T = TypeVar("T")
Warmup = Call | Run | ModelShapes

_CALL_KEYS = frozenset({"inputs", "attrs", "outputs"})
_STEP_KEYS = _CALL_KEYS | {"op"}
_RUN_KEYS = frozenset({"inputs", "steps", "outputs", "signature"})


def read_call(op: str, document: Any, specs: bool = False) -> Call:
    try:
        fields = read_fields(document, _STEP_KEYS, "the body")
        if fields.get("op") not in (None, op):
            raise invalid(f"the body names another operator, {brief(fields['op'])}")
        return Call(
            op,
            _read_inputs(fields.get("inputs"), specs=specs),
            read_attrs(op, fields.get("attrs")),
            _read_names(fields.get("outputs")),
        )
    except ServiceError as error:
        raise error.within(op[:80]) from None


def read_run(settings: Settings, document: Any, specs: bool = False) -> Run:
    fields = read_fields(document, _RUN_KEYS, "a program")
    steps, outputs = fields.get("steps"), _read_names(fields.get("outputs"))
    if type(steps) is not list:
        raise invalid(f"a program's steps must be a list, but are {brief(steps)}")
    if outputs is None:
        raise invalid("a program needs outputs: a list of the names to return, which may be empty")
    signature = read_map(fields.get("signature"), "signature")
    inputs = read_map(fields.get("inputs"), "inputs")
    _check_program_size(settings, len(steps), max(len(inputs), len(signature), len(outputs)))
    program = Program(
        [_read_step(index, step, specs) for index, step in enumerate(steps)],
        outputs,
        {name: _read_declared(name, entry) for name, entry in signature.items()},
    )
    return Run(program, _read_inputs(inputs, specs=specs))


def _check_program_size(settings: Settings, steps: int, names: int) -> None:
    """Before each of them has cost some Python."""
    most_names = 4 * settings.max_steps + settings.max_list_inputs
    if steps > settings.max_steps:
        message = f"the program has {steps} steps, and max_steps is {settings.max_steps}"
        raise ServiceError("too_large", message)
    if names > most_names:
        message = f"the program has {names} inputs or outputs, and max_steps allows {most_names}"
        raise ServiceError("too_large", message)


def read_model_run(name: str, document: Any) -> ModelRun:
    try:
        fields = read_fields(document, {"inputs", "outputs"}, "the body")
        return ModelRun(
            name, _read_inputs(fields.get("inputs")), _read_names(fields.get("outputs"))
        )
    except ServiceError as error:
        raise error.within(name) from None


def read_stored(document: Any) -> Tensor:
    """The body of an upload."""
    if type(document) in (list, int, float):
        document = {"dtype": "float32", "data": document}
    return checked("the body", wire.read_tensor, document)


def read_plans(settings: Settings, document: Any) -> list[Warmup]:
    if type(document) is dict and "plans" in document:
        document = read_fields(document, {"plans"}, "a warm-up")["plans"]
    plans = []
    for index, entry in enumerate(document if type(document) is list else [document]):
        try:
            plans.append(_read_plan(settings, entry))
        except ServiceError as error:
            raise error.within(f"plan {index}") from None
    return plans


def read_warmup_file(settings: Settings, path: Path) -> list[Warmup]:
    try:
        return read_plans(settings, wire.load_json(path.read_bytes()))
    except (OSError, wire.WireError, ServiceError, RecursionError) as error:
        raise StartupError(f"--warmup {path}: {error}".replace("the body", "the file")) from error


def read_attrs(op: str, node: Any) -> dict[str, Any]:
    """The attributes as sent, but for JSON's spelling of numbers and other spellings of dtypes."""
    if node is None:
        return {}
    attrs = read_map(node, "attrs")
    declared = OPERATORS[op].attr_named if op in OPERATORS else {}
    for name, value in attrs.items():
        if type(value) is not str or name not in declared:
            continue
        if declared[name].kind == "dtype":
            try:
                attrs[name] = wire.parse_dtype(value)[0]
            except wire.WireError as error:
                raise ServiceError("invalid_attribute", f"{name}: {error}") from None
        elif declared[name].kind in ("number", "scale"):
            attrs[name] = wire.NON_FINITE.get(value, value)
    return attrs


def read_fields(node: Any, known: Collection[str], what: str) -> dict[str, Any]:
    """A map with a fixed set of keys. A misspelt one would otherwise be ignored in silence."""
    if type(node) is not dict:
        raise invalid(f"{what} must be a map of {', '.join(sorted(known))}, but is {brief(node)}")
    for key in node:
        if key not in known and node[key] is not None:
            raise unknown_name("invalid_request", "key", str(key), sorted(known))
    return node


def checked(place: str, read: Callable[[Any], T], node: Any) -> T:
    """`read(node)`, with the codec's complaint as a refusal that names `place`."""
    try:
        return read(node)
    except wire.WireError as error:
        raise _refusal(place, error) from None


def invalid(message: str) -> ServiceError:
    return ServiceError("invalid_request", message)


def _refusal(place: str, error: wire.WireError) -> ServiceError:
    code = "too_large" if isinstance(error, wire.TooLarge) else "invalid_tensor"
    return ServiceError(code, f"{place}: {error}")


def read_map(node: Any, what: str) -> dict[str, Any]:
    """A map whose keys the sender chooses, less its nulls."""
    if node is None:
        return {}
    if type(node) is not dict:
        raise invalid(f"{what} must be a map by name, but is {brief(node)}")
    entries = {}
    for name, value in node.items():
        if type(name) is not str:
            raise invalid(f"the keys of {what} must be strings, but one is {brief(name)}")
        if value is not None:
            entries[name] = value
    return entries


def _read_inputs(node: Any, specs: bool = False, names: bool = False) -> dict[str, Any]:
    inputs = read_map(node, "inputs")
    for name, value in inputs.items():
        try:
            inputs[name] = wire.read_value(value, specs=specs, names=names)
        except wire.WireError as error:
            raise _refusal(f"input {brief(name)}", error) from None
    return inputs


def _read_names(node: Any) -> list[str] | None:
    if node is not None and (type(node) is not list or any(type(n) is not str for n in node)):
        raise invalid(f"outputs must be a list of names, but is {brief(node)}")
    return node


def _read_step(index: int, node: Any, specs: bool) -> Step:
    op = None
    try:
        fields = read_fields(node, _STEP_KEYS, "a step")
        op = fields.get("op")
        if type(op) is not str:
            raise invalid(f"op must be an operator's name, but is {brief(op)}")
        outputs = read_map(fields.get("outputs"), "a step's outputs")
        for name in outputs.values():
            if type(name) is not str:
                raise invalid(f'outputs must name results, as {{"out": "h"}}, not {brief(outputs)}')
        inputs = _read_inputs(fields.get("inputs"), specs=specs, names=True)
        return Step(op, inputs, read_attrs(op, fields.get("attrs")), outputs)
    except ServiceError as error:
        known = type(op) is str and op in OPERATORS
        raise error.within(f"step {index} ({op})" if known else f"step {index}") from None


def _read_declared(name: str, node: Any) -> Declared:
    place = f"signature of {brief(name)}"
    fields = read_fields(node, {"dtype", "shape"}, place)
    shape = fields.get("shape")
    if type(shape) is not list or not all(_is_size(n) or (type(n) is str and n) for n in shape):
        raise invalid(f"{place}: shape must list sizes and dimension names, but is {brief(shape)}")
    return Declared(checked(place, wire.parse_dtype, fields.get("dtype"))[0], tuple(shape))


def _read_plan(settings: Settings, entry: Any) -> Warmup:
    if type(entry) is dict and entry.get("steps") is not None:
        return read_run(settings, entry, specs=True)
    if type(entry) is dict and type(entry.get("op")) is str:
        return read_call(entry["op"], entry, specs=True)
    if type(entry) is dict and type(entry.get("model")) is str:
        dims = read_map(read_fields(entry, {"model", "dims"}, "a plan").get("dims"), "dims")
        if not all(map(_is_size, dims.values())):
            raise invalid(f"dims must give each dimension a size, but is {brief(dims)}")
        return ModelShapes(entry["model"], dims)
    raise invalid(f"a plan must have an op, steps or a model, but is {brief(entry)}")


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62
