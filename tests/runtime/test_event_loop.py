"""What takes long is kept off the event loop. The engine runs in this process, to be watched."""

import asyncio
import threading

import numpy as np
import pytest

from kernelserve.messages import Call, Caller
from kernelserve.runtime.engine import Engine
from kernelserve.settings import Settings
from kernelserve.state import store
from kernelserve_client._values import Ref, Sparse
from kernelserve_client._wire import constant_name, from_array

ROWS = 400_000
COLUMN = from_array(np.ones((ROWS, 1), np.float32))
IDS = from_array(np.arange(ROWS))
ONE = from_array(np.ones((1, 1), np.float32))


def execute(call, **caller):
    async def main():
        await Engine(Settings()).execute(call, Caller(**caller))

    asyncio.run(main())


def thread_that_runs(call):
    threads = []
    execute(call, admit_reply=lambda _: threads.append(threading.current_thread()))
    return threads.pop()


def test_a_small_call_stays_on_the_loop():
    assert thread_that_runs(Call("relu", {"x": COLUMN})) is threading.current_thread()


@pytest.mark.parametrize(
    "call",
    [
        Call("sum", {"xs": [Sparse(IDS, COLUMN, 10**9)]}),
        Call("axpy", {"x": Sparse(IDS, COLUMN, ROWS), "y": COLUMN}),
        Call("embedding", {"table": COLUMN, "ids": IDS}),
        Call("softmax", {"x": COLUMN}),
        Call("layer_norm", {"x": COLUMN}),
        Call("matmul", {"x": COLUMN, "y": ONE}),
    ],
    ids=lambda call: call.op,
)
def test_as_many_elements_in_narrow_or_scattered_rows_do_not(call):
    assert thread_that_runs(call).name.startswith("lane")


def test_an_attached_constant_is_hashed_elsewhere(monkeypatch):
    threads = []

    def watched(tensor):
        threads.append(threading.current_thread())
        return constant_name(tensor)

    monkeypatch.setattr(store, "constant_name", watched)
    attached = Ref(constant_name(COLUMN), COLUMN)
    execute(Call("sum", {"xs": [COLUMN, attached]}), body_bytes=2 * len(COLUMN.data))
    assert threads and threading.current_thread() not in threads
