"""Reads variables: one, or several as they are at one moment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ._calls import STATE, Call, path_of, read
from ._errors import TooLarge, refusal
from ._program import Program
from ._residents import Variable
from ._results import Stamp, read_resident
from ._transport import Request, Transport
from ._waits import Waiting
from ._wire import unpack


def read_one(transport: Transport, variable: Variable) -> Waiting[tuple[NDArray[Any], Stamp]]:
    name = variable.name
    request = Request("GET", path_of("tensors", name), None, STATE)
    array, stamps = read(read_resident, (yield from transport.send(request, transport.deadline())))
    epoch, version = stamps[name].epoch, stamps[name].version
    if epoch != variable.epoch:
        message = f"variable {name!r} was restored or created anew, and is at version {version}"
        details = {"name": name, "epoch": epoch, "version": version}
        raise refusal(409, {"code": "epoch_mismatch", "message": message, **details})
    variable._note(stamps)
    return array, stamps[name]


def read_together(
    transport: Transport, variables: Sequence[Variable]
) -> Waiting[list[NDArray[Any]]]:
    """Reads them in one program, which sees no partial update, so training may go on."""
    p = Program()
    p.output(**{f"v{n}": p.cast(each, dtype=each.dtype) for n, each in enumerate(variables)})
    try:
        result = yield from Call.of_program(p, {}).run(transport)
    except TooLarge:
        return (yield from _read_in_turn(transport, variables))
    return [result[f"v{n}"] for n in range(len(variables))]


def _read_in_turn(
    transport: Transport, variables: Sequence[Variable]
) -> Waiting[list[NDArray[Any]]]:
    arrays, seen = [], {}
    for variable in variables:
        array, stamp = yield from read_one(transport, variable)
        arrays.append(array)
        seen[variable.name] = stamp.epoch, stamp.version
    body = yield from transport.send(
        Request("GET", "/v1/tensors", None, STATE), transport.deadline()
    )
    listed = read(lambda data: unpack(data)["tensors"], body)
    now = {each["name"]: (each.get("epoch"), each.get("version")) for each in listed}
    if changed := [name for name in seen if now.get(name) != seen[name]]:
        message = (
            f"{changed[0]!r} changed while the variables were being read, and they are too large "
            "for one request. Pause the training while you save."
        )
        raise refusal(409, {"code": "variable_conflict", "message": message})
    return arrays
