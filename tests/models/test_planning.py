"""Planning and loading hold nobody else up, stop when nobody waits, and keep to their limits."""

import asyncio
import threading
from functools import partial

import numpy as np
import pytest

from harness import PATIENCE, serve
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import read_bytes
from kernelserve.interruption import Interrupted, check_interrupted, interruptible
from kernelserve.messages import Caller, ModelRun
from kernelserve.models.compiler import Compiler
from kernelserve.runtime.engine import Engine
from kernelserve.runtime.scheduling.job import LockSet, Task
from kernelserve.runtime.scheduling.scheduler import Scheduler
from kernelserve.settings import Settings
from kernelserve.wire import from_array
from kernelserve_client import Client, InvalidRequest
from onnx_models import LIMITS, imported, parse
from runtime.support import ok
from runtime.waiting import running
from served_models import IDS, encoder, save

BRANCHING = """(float[n] x, int64 rate) => (float[n] y) {{
    is_wide = Equal(rate, wide)
    y = If(is_wide) <then_branch = a () => (float[n] p) {{ p = {}(x) }},
                     else_branch = b () => (float[n] q) {{ q = Neg(x) }}>
}}"""


def test_a_model_is_planned_while_anothers_graphs_are_being_built(tmp_path, monkeypatch):
    for seed, name in enumerate(("slow", "quick")):
        save(encoder(seed), tmp_path / f"{name}.onnx")
    released, compile = threading.Event(), Compiler.compile

    def held_up(compiler, bound, limits):
        assert bound.key.outputs == ("hidden",) or released.wait(PATIENCE)
        return compile(compiler, bound, limits)

    async def main():
        engine, ids = Engine(Settings(models=tmp_path)), {"ids": from_array(IDS)}
        monkeypatch.setattr(Compiler, "compile", held_up)
        inner = ["embedded", "length", "positions", "summed", "product"]
        slow = asyncio.gather(
            *(engine.execute(ModelRun("slow", ids, [n]), Caller()) for n in inner)
        )
        await asyncio.sleep(0)
        quick = await engine.execute(ModelRun("quick", ids), Caller())
        assert quick.kernels.cache == "miss" and not slow.done()
        released.set()
        await slow

    asyncio.run(main())


def test_a_backlog_behind_one_lock_takes_turns_with_other_jobs():
    async def main():
        pool, order, released = Scheduler("test", 10), [], threading.Event()

        def work(name):
            assert released.wait(PATIENCE)
            order.append(name)

        def job(name):
            locks = LockSet(writes={name}, takes_turns=True)
            return pool.run(Task(partial(work, name), Caller(), float("inf"), locks))

        jobs = asyncio.gather(*map(job, "aaab"))
        await asyncio.sleep(0)
        released.set()
        await jobs
        return "".join(order)

    assert asyncio.run(main()) == "abaa"


def test_a_task_stops_when_its_caller_leaves():
    started = threading.Event()

    def endless():
        started.set()
        while True:
            check_interrupted()

    async def main():
        await Scheduler("test", 1).run(Task(endless, Caller(gone=started.is_set), float("inf")))

    with pytest.raises(ServiceError, match="the work was stopped"):
        asyncio.run(main())


@pytest.mark.parametrize("stage", ["reading", "the passes"])
def test_each_stage_of_a_load_can_be_interrupted(stage):
    read = partial(read_bytes, encoder().SerializeToString(), LIMITS)
    work = read if stage == "reading" else partial(imported, read())
    with pytest.raises(Interrupted), interruptible(lambda: True):
        work()


def test_a_reload_is_warmed_while_a_long_call_runs(tmp_path):
    save(encoder(0), file := tmp_path / "encoder.onnx")
    with serve("--models", file, "--threads", 2) as server, running(server):
        save(encoder(1), file)
        assert ok(server.request("POST", "/v1/reload"))["loaded"] == ["encoder"]


def test_a_model_that_branches_on_a_value_is_warm_at_the_start_and_after_a_reload(tmp_path):
    save(parse(BRANCHING.format("Relu"), wide=16000), file := tmp_path / "vad/model.onnx")
    options = '{"format_version": 2, "warmup": [{"n": 4, "rate": 16000}]}'
    file.with_name("model.json").write_text(options)
    with serve("--models", tmp_path) as server, Client(server.url) as ks:

        def warmth(n, rate):
            return ks.run_model("vad", {"x": np.ones(n, "float32"), "rate": rate}).kernels[0].cache

        assert (warmth(4, 16000), warmth(5, 8000)) == ("hit", "miss")
        save(parse(BRANCHING.format("Tanh"), wide=16000), file)
        assert ks.reload()["loaded"] == ["vad"]
        assert (warmth(4, 16000), warmth(5, 8000), warmth(5, 16000)) == ("hit", "hit", "miss")


def test_the_cache_counts_the_weights_that_are_folded_for_one_shape():
    text = """(float[1, n, 256] x) => (float[n, 256] y) {
        row = Squeeze(x)
        length = Shape<end = 1>(row)
        placed = Slice(places, zero, length)
        y = Add(row, placed)
    }"""
    places = np.arange(1024 * 256, dtype=np.float32).reshape(1024, 256)  # 1 MiB
    with serve("--cache-bytes", "4MiB") as server, Client(server.url) as ks:
        model = ks.load(parse(text, zero=[0], places=places).SerializeToString())
        for n in range(1000, 1012):
            y = ks.run_model(model, {"x": np.zeros((1, n, 256), "float32")}).y
            np.testing.assert_array_equal(y, places[:n])
        assert ks.cache()["entries"] == 4


def test_a_shape_error_has_the_models_own_layout(ks):
    text = """(float[1, 3, h, w] x) => (float[] y) {
        fine = Conv(x, first)
        coarse = Conv<strides = [2, 2]>(fine, second)
        [join] y = Add(fine, coarse)
    }"""
    ones = partial(np.ones, dtype=np.float32)
    model = parse(text, first=ones((32, 3, 1, 1)), second=ones((32, 32, 1, 1)))
    with pytest.raises(InvalidRequest, match=r"join: x \[1, 32, 7, 7\] and y \[1, 32, 4, 4\]"):
        ks.run_model(ks.load(model.SerializeToString()), {"x": ones((1, 3, 7, 7))})


def test_a_near_miss_of_an_inner_value_is_suggested(ks):
    with pytest.raises(InvalidRequest, match=r"Did you mean 'embedded'\? Choose from: hidden, or"):
        ks.run_model(ks.load(encoder().SerializeToString()), {"ids": IDS}, ["embed"])
