"""Stock exports of real models, served from their folders, against ONNX Runtime."""

import functools
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from benchmarks.models import MODELS

from harness import serve

pytestmark = pytest.mark.timeout(900)  # a first run exports the models

TOLERANCE = 2e-4  # of the largest value
# Roundings fall either way. ONNX Runtime's own error moves by 8% when its optimiser is turned off.
LUCK = 1.1

# What is left of each model after fusion, at its first shape.
OPERATORS = {}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def run(model):
    with serve("--models", model.file().parent) as server:

        def run(inputs):
            body = {"inputs": inputs, "profile": True}
            reply = server.request("POST", f"/v1/models/{model.name}", body)
            assert reply.status == 200, reply.body
            return reply.body

        yield run


@functools.lru_cache(2)
def session(name):
    return onnxruntime.InferenceSession(MODELS[name].file())


def onnx_runtime(name, inputs):
    names = [output.name for output in session(name).get_outputs()]
    return dict(zip(names, session(name).run(names, inputs), strict=True))


@pytest.mark.parametrize("sample", [0, 1])
def test_the_result_is_that_of_onnx_runtime(model, run, sample):
    inputs = model.samples()[sample]
    found, wanted = run(inputs)["outputs"], onnx_runtime(model.name, inputs)
    assert found.keys() == wanted.keys()
    for name, theirs in wanted.items():
        ours = found[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if model.quantised_from:
            exact = onnx_runtime(model.quantised_from, inputs)[name]
            assert np.linalg.norm(ours - exact) <= LUCK * np.linalg.norm(theirs - exact)
        else:
            assert np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max()


def test_fusion_leaves_these_operators(model, run):
    kernels = run(model.samples()[0])["kernels"]
    assert Counter(kernel["op"] for kernel in kernels) == OPERATORS[model.name]


def test_no_step_runs_on_a_reference_kernel(model, run):
    for inputs in model.samples():
        implementations = {kernel["impl"] for kernel in run(inputs)["kernels"]}
        assert implementations
        assert not [name for name in implementations if "ref" in name]
