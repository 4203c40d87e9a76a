"""A graph is lowered once for many sizes, and each plan is the one that its own lowering gives."""

import itertools
import os
from functools import partial

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.lowering import planner
from kernelserve.lowering.lowering import lower
from kernelserve.lowering.tracing import Trace
from kernelserve.models.binder import bind
from kernelserve.models.compiler import Compiler, graph_for_any_size
from kernelserve.passes import planner_of
from kernelserve.wire import TensorSpec
from onnx_models import LIMITS, imported, load, parse
from random_onnx import RandomGraph
from runtime.support import ok, spec, step
from served_models import encoder

SIZES = [2, 5, 1, 3, 0, 8, 33]


def outcome(lowering):
    """All of a lowering but its dataflow, which has no sizes, in a form that compares."""
    try:
        sizing, outputs, *_ = lowering()
    except ServiceError:
        return None
    hint = {"size_varies": None}  # which tells a convolution that its lowering was traced
    kernels = {(each.func, each.args, *(each.keywords | hint).items()) for each in sizing.kernels}
    return kernels, sizing.slot_bytes, sizing.work, sizing.scratch_bytes, outputs


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 300)) // 5))
def test_a_template_gives_what_lowering_does_wherever_its_guards_hold(seed):
    random = RandomGraph(seed, "float32")
    if not (graph := graph_for_any_size(imported(load(random.model(random.outputs))))):
        pytest.skip("the graph needs real sizes")
    compiled = planner_of(graph).compiled
    names = sorted({sizes.name_of(size) for x in graph.inputs for size in x.shape} - {None})
    templates = []
    for values in itertools.product(SIZES, repeat=len(names)):
        dims = dict(zip(names, values, strict=True))
        wanted = outcome(partial(lower, compiled, dims, {}, LIMITS))
        if sized := next(filter(None, (each(*values) for each in templates)), None):
            assert outcome(lambda: sized) == wanted, f"{dims}\n{graph}"
        elif wanted:
            trace = Trace(values)
            traced = dict(zip(names, trace.dimensions, strict=True))
            templates.append(trace.function(lower(compiled, traced, {}, LIMITS, trace)[:2]))
            assert outcome(partial(templates[-1], *values)) == wanted


@pytest.fixture
def lowerings(monkeypatch):
    """The graphs' sizes at each lowering so far. Folding a constant has none, and is left out."""
    seen = []

    def watched(compiled, dims, *others):
        seen.extend([dims] if dims else [])
        return lower(compiled, dims, *others)

    monkeypatch.setattr(planner, "lower", watched)
    return seen


def plans(model, calls, limits=LIMITS):
    compiler, model = Compiler(), imported(load(model))
    return [compiler.compile(bind(model, inputs, None), limits) for inputs in calls]


def test_new_lengths_are_not_lowered_again(lowerings):
    made = plans(encoder(), [{"ids": TensorSpec("int64", (1, n))} for n in range(5, 16)])
    assert [plan.outputs["hidden"].shape for plan in made] == [(1, n, 8) for n in range(5, 16)]
    assert len(lowerings) == 1


def test_a_size_that_is_used_as_data_is_worked_out_for_each_plan(ks):
    text = """(float[n] x) => (float mean, int64[1] count) {
        mean = ReduceMean<keepdims = 0>(x)
        count = Shape(x)
    }"""
    model = ks.load(parse(text).SerializeToString())
    for n in (4, 9, 6):
        result = ks.run_model(model, {"x": np.arange(n, dtype=np.float32)})
        assert (result["mean"], result["count"].tolist()) == ((n - 1) / 2, [n])


def test_a_template_holds_each_call_to_the_limits():
    calls = [{"ids": TensorSpec("int64", (batch, 4))} for batch in (2, 1 << 20)]
    with pytest.raises(ServiceError, match=r"lookup: .*max_request_bytes"):
        plans(encoder(), calls, LIMITS._replace(memory=1 << 24))


def test_the_order_of_a_signature_does_not_swap_dimensions(server):
    steps = [step("concat", "y", xs=["a", "a", "b"])]
    for names, a, b in ("ab", 2, 3), ("ba", 4, 7):
        signature = {name: spec(f"{name}_size") for name in names}
        body = {"signature": signature, "inputs": {"a": [1] * a, "b": [2] * b}}
        reply = ok(server.request("POST", "/v1/run", {**body, "steps": steps, "outputs": ["y"]}))
        assert reply["outputs"]["y"].tolist() == [1] * 2 * a + [2] * b
