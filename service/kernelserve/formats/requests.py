"""From a decoded body to the engine's messages. Only the form is checked here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kernelserve import wire
from kernelserve.errors import ServiceError, StartupError, unknown_name, within
from kernelserve.messages import Call, Generate, ModelRun, ModelShapes, SequenceStep
from kernelserve.settings import Settings
from kernelserve.wire import Tensor, brief

from .program import Program, read_program

T = TypeVar("T")
Warmup = Call | Program | ModelShapes

_CALL_KEYS = frozenset({"op", "inputs", "attrs", "outputs"})
_LONGEST_ID = 128

Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, and the test of that
_FLAG: Rule = "true or false", lambda x: type(x) is bool
_COUNT: Rule = "a whole number from 0 up", lambda x: _is_size(x)
GENERATION: dict[str, Rule] = {
    "max_new_tokens": _COUNT,
    "temperature": ("a number from 0 up", lambda x: type(x) in (int, float) and 0 <= x < 1e30),
    "top_k": _COUNT,
    "top_p": ("a number from 0 to 1", lambda x: type(x) in (int, float) and 0 <= x <= 1),
    "seed": ("a whole number", lambda x: type(x) is int),
    "stop_tokens": ("a list of token ids", lambda x: type(x) is list and all(map(_is_size, x))),
    "stream": _FLAG,
}


def read_call(op: str, document: Any, specs: bool = False) -> Call:
    try:
        fields = read_fields(document, _CALL_KEYS, "the body")
        if fields.get("op") not in (None, op):
            raise invalid(f"the body names another operator, {brief(fields['op'])}")
        return Call(
            op,
            _read_inputs(fields.get("inputs"), specs=specs),
            read_map(fields.get("attrs"), "attrs"),
            _read_names(fields.get("outputs")),
        )
    except ServiceError as error:
        raise error.within(op[:80]) from None


def read_run(settings: Settings, document: Any, specs: bool = False) -> Program:
    if type(document) is dict:
        parts = map(document.get, ("steps", "inputs", "signature", "outputs"))
        steps, *names = (len(part) if isinstance(part, list | dict) else 0 for part in parts)
        _check_program_size(settings, steps, max(names))
    return read_program(document, specs=specs)


def _check_program_size(settings: Settings, steps: int, names: int) -> None:
    """Refuses a long program before any time is spent on its steps."""
    most_names = 4 * settings.max_steps + settings.max_list_inputs
    if steps > settings.max_steps:
        message = f"the program has {steps} steps, and max_steps is {settings.max_steps}"
        raise ServiceError("too_large", message)
    if names > most_names:
        message = f"the program has {names} inputs or outputs, and max_steps allows {most_names}"
        raise ServiceError("too_large", message)


def read_model_run(name: str, document: Any) -> ModelRun:
    try:
        fields = read_fields(document, {"inputs", "outputs", "sequence"}, "the body")
        inputs, outputs = _read_inputs(fields.get("inputs")), _read_names(fields.get("outputs"))
        sequence = fields.get("sequence")
        return ModelRun(
            name, inputs, outputs, None if sequence is None else read_sequence(sequence)
        )
    except ServiceError as error:
        raise error.within(name) from None


def read_sequence(node: Any) -> SequenceStep:
    fields = read_map(read_fields(node, SequenceStep._fields, "sequence"), "sequence")
    id = fields.get("id")
    is_text = type(id) is str and 0 < len(id) <= _LONGEST_ID
    if not is_text and not (type(id) is int and 0 <= id < 1 << 64):
        rule = f"a whole number, or text of 1 to {_LONGEST_ID} characters"
        raise invalid(f"a sequence's id must be {rule}, but is {brief(id)}")
    check_rules(fields, {"start": _FLAG, "end": _FLAG, "step": _COUNT})
    return SequenceStep(**fields)


def read_generate(name: str, document: Any) -> Generate:
    with within(name):
        fields = read_map(read_fields(document, {"inputs", *GENERATION}, "the body"), "the body")
        check_rules(fields, GENERATION)
        return Generate(name, _read_inputs(fields.pop("inputs", None)), **fields)


def check_rules(fields: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    for name, (rule, holds) in rules.items():
        if name in fields and not holds(fields[name]):
            raise invalid(f"{name} must be {rule}, but is {brief(fields[name])}")


def read_stored(document: Any) -> Tensor:
    """The tensor in the body of a PUT or POST to /v1/tensors."""
    if type(document) in (list, int, float):
        document = {"dtype": "float32", "data": document}
    return checked("the body", wire.read_tensor, document)


def read_plans(settings: Settings, document: Any) -> list[Warmup]:
    if type(document) is dict and "plans" in document:
        document = read_fields(document, {"plans"}, "a warm-up")["plans"]
    plans = []
    for index, entry in enumerate(document if type(document) is list else [document]):
        with within(f"plan {index}"):
            plans.append(_read_plan(settings, entry))
    return plans


def read_warmup_file(settings: Settings, path: Path) -> list[Warmup]:
    try:
        return read_plans(settings, wire.load_json(path.read_bytes()))
    except (OSError, wire.WireError, ServiceError, RecursionError) as error:
        raise StartupError(f"--warmup {path}: {error}".replace("the body", "the file")) from error


def read_fields(node: Any, known: Collection[str], what: str) -> dict[str, Any]:
    """A map with a fixed set of keys. A misspelt one would otherwise be ignored in silence."""
    if type(node) is not dict:
        raise invalid(f"{what} must be a map of {', '.join(sorted(known))}, but is {brief(node)}")
    for key in node:
        if key not in known and node[key] is not None:
            raise unknown_name("invalid_request", "key", str(key), sorted(known))
    return node


def checked(place: str, read: Callable[[Any], T], node: Any) -> T:
    """`read(node)`, with a WireError turned into a ServiceError that names `place`."""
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


def _read_inputs(node: Any, specs: bool = False) -> dict[str, Any]:
    inputs = read_map(node, "inputs")
    for name, value in inputs.items():
        try:
            inputs[name] = wire.read_value(value, specs=specs)
        except wire.WireError as error:
            raise _refusal(f"input {brief(name)}", error) from None
    return inputs


def _read_names(node: Any) -> list[str] | None:
    if node is not None and (type(node) is not list or any(type(n) is not str for n in node)):
        raise invalid(f"outputs must be a list of names, but is {brief(node)}")
    return node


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
