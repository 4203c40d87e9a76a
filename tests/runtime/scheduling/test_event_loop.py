"""What takes long is kept off the event loop. The engine runs in this process, to be watched."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from kernelserve.formats.requests import read_run
from kernelserve.messages import Call, Caller
from kernelserve.runtime.engine import Engine
from kernelserve.settings import Settings
from kernelserve.state import store
from kernelserve_client._values import Ref, Sparse
from kernelserve_client._wire import constant_name, from_array
from runtime.support import step

ROWS = 800_000
COLUMN = from_array(np.ones((ROWS, 1), np.float32))
IDS = from_array(np.arange(ROWS))
ONE = from_array(np.ones((1, 1), np.float32))


def execute(call, **caller):
    async def main():
        await Engine(Settings()).execute(call, Caller(**caller))

    asyncio.run(main())


def thread_that_runs(call):
    threads = []
    share = SimpleNamespace(reserve_reply=lambda _: threads.append(threading.current_thread()))
    execute(call, reply_bytes=lambda _: 1, share=share)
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


def test_a_program_is_short_once_its_long_steps_are_folded():
    weight = from_array(np.ones((6144, 768), np.float32))
    steps = [
        step("transpose", "turned", x="w"),
        step("multiply", "scaled", x="turned", y=0.5),
        step("matmul", "y", x="x", y="scaled"),
    ]
    threads = []
    share = SimpleNamespace(reserve_reply=lambda _: threads.append(threading.current_thread().name))

    async def main():
        engine = Engine(Settings())
        inputs = {
            "x": [[1] * 768],
            "w": {"ref": (await engine.put(None, weight, Caller()))["name"]},
        }
        program = read_run(engine.settings, {"inputs": inputs, "steps": steps, "outputs": ["y"]})
        for _ in range(2):
            await engine.execute(program, Caller(reply_bytes=lambda _: 1, share=share))

    asyncio.run(main())
    assert threads == ["lane 0", threading.current_thread().name]
