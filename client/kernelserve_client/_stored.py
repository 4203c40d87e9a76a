"""Runs a program. A long one travels once, and by its hash after that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ._calls import STATE, Call, call_headers, joined, path_of, read
from ._errors import InvalidRequest, NotFound, StoreFull, TooLarge
from ._program import Program
from ._residents import Constant
from ._results import Result
from ._transport import Request, Transport
from ._waits import Waiting
from ._wire import pack, unpack

# A server reads this many steps in less time than a second round trip takes.
FEW_STEPS = 16
# Behind a proxy an upload and the call after it may reach different replicas. Two uploads in a row
# reach both of two, and after that the program goes with the call.
UPLOADS_AFTER_EACH_MISS = (1, 2, 0)


def run_program(
    transport: Transport, program: Program, inputs: Mapping[str, Any], profile: bool | None
) -> Waiting[Result]:
    whole = Call.of_program(program, inputs).profiled(profile)
    if len(program._steps) <= FEW_STEPS:
        return (yield from whole.run(transport))

    # Variables stay out of what is stored, so that each call gives their epochs.
    held = {name: each for name, each in program._captured.items() if type(each) is Constant}
    operands = {name: each for name, each in whole.operands.items() if name not in held}
    call = replace(whole, operands=operands, packed_fields=b"")
    has_variables = bool(call._inputs(()).variables)
    # One idempotency key, whichever way the call goes in the end.
    call.headers = whole.headers = call_headers(has_variables, whole.writes)
    call.deadline = whole.deadline = deadline = transport.deadline()
    call.held = held

    def upload() -> Waiting[str | None]:
        """Stores the program, and gives its name. If that is refused, it gives None, and the
        program is sent with the call, whose error has the call's own sizes."""
        refs = pack({"inputs": {name: each._ref for name, each in held.items()}})
        body = joined(refs, whole.packed_fields)
        request = Request("POST", "/v1/models", body, STATE if has_variables else "")
        try:
            reply = yield from transport.send(request, deadline)
        except (InvalidRequest, NotFound, StoreFull, TooLarge):
            return None
        stored: str = read(lambda data: unpack(data)["name"], reply)
        program._stored = whole.packed_fields, stored
        return stored

    described, name = program._stored or (None, None)
    if described is not whole.packed_fields:
        name = yield from upload()
    for uploads in UPLOADS_AFTER_EACH_MISS:
        if name is None:
            break
        try:
            call.path = path_of("models", name)
            return (yield from call.run(transport))
        except NotFound as error:
            if error.code != "model_not_found":
                raise
        for _ in range(uploads):
            name = yield from upload()
    return (yield from whole.run(transport))
