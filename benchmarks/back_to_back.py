"""An operator run many times in one request, which is how a peer in process is called."""

import http.client
from contextlib import closing
from typing import Any

import msgpack
import numpy as np

from benchmarks import LOOPBACK, reference
from benchmarks.bench import Contender
from benchmarks.cases import Case
from benchmarks.server import Server
from benchmarks.timing import WARM_UP_SHARE

FEWEST_STEPS, MOST_STEPS = 4, 1000


def back_to_back(
    server: Server, case: Case, residents: dict[str, Any], wanted: np.ndarray
) -> Contender:
    """Each sample is one step's `compute_us`. It speaks HTTP, as the SDK skips unused results."""
    inputs = {name: {"ref": each.name} for name, each in residents.items()}

    def run(count: int) -> list[float]:
        last = f"r{count - 1}"
        program = {
            "steps": [step for n in range(count) for step in _steps(case, inputs, n)],
            "outputs": [last, *(f"e{n}" for n in range(count))],
        }
        reply = _post(server, program)
        found = np.frombuffer(reply["outputs"][last]["data"], np.float32).reshape(wanted.shape)
        reference.check(case.name, found, wanted, "float32")
        return [kernel["compute_us"] for kernel in reply["kernels"][::3]]

    fastest = min(run(2 * FEWEST_STEPS))

    def turn(seconds: float) -> list[float]:
        count = int(np.clip(seconds * 1e6 / fastest, FEWEST_STEPS, MOST_STEPS))
        untimed = round(count * WARM_UP_SHARE)
        return run(untimed + count)[untimed:]

    return Contender(turn, (server,))


def _steps(case: Case, inputs: dict[str, Any], n: int) -> list[dict[str, Any]]:
    """The operator, and then one element of its result, or the server would drop it as dead. The
    result is flattened first, or the server would compute only that element's row."""
    first = {"starts": [0], "ends": [1]}
    return [
        {"op": case.op, "inputs": inputs, "attrs": case.attrs, "outputs": {case.output: f"r{n}"}},
        {
            "op": "reshape",
            "inputs": {"x": f"r{n}"},
            "attrs": {"shape": [-1]},
            "outputs": {"out": f"f{n}"},
        },
        {"op": "slice", "inputs": {"x": f"f{n}"}, "attrs": first, "outputs": {"out": f"e{n}"}},
    ]


def _post(server: Server, program: dict[str, Any]) -> Any:
    with closing(http.client.HTTPConnection(LOOPBACK, server.port, timeout=60)) as connection:
        headers = {"Content-Type": "application/msgpack"}
        connection.request("POST", "/v1/run", msgpack.packb(program), headers)
        return msgpack.unpackb(connection.getresponse().read())
