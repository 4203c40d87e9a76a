"""Stock exports of real models, served from their folders, against ONNX Runtime."""

import functools
import json
import re
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from benchmarks.models import MODELS

from harness import serve
from kernelserve_client import Client

pytestmark = pytest.mark.timeout(900)  # a first run exports the models

TOLERANCE = 2e-4  # of the largest value
# Roundings fall either way. ONNX Runtime's own error moves by 8% when its optimiser is turned off.
LUCK = 1.1

# What is left of each model after fusion, at its first shape.
OPERATORS = {
    "minilm": "36 matmul, 13 layer_norm, 6 attention, 3 gather, 2 formula, 1 reshape, 1 slice",
    "minilm-int8": "36 matmul, 24 dynamic_quantize, 13 layer_norm, 6 attention, 3 gather, "
    "2 formula, 1 reshape, 1 slice, 1 dequantize",
    "minilm-optimised": "36 matmul, 13 layer_norm, 6 attention, 3 gather, 3 formula, 3 cast, "
    "1 range, 1 reduce_sum, 1 reshape, 1 where",
    "minilm-int4": "36 block_matmul, 13 layer_norm, 6 attention, 3 gather, 2 formula, 1 reshape, "
    "1 slice",
    "distilbert": "38 matmul, 13 layer_norm, 6 attention, 4 gather, 6 reshape, 2 range, "
    "2 formula, 2 broadcast_to, 1 slice, 1 add, 1 cast, 1 greater_equal, 1 concat, "
    "1 gather_nd, 1 where",
    "distilgpt2": "37 matmul, 13 layer_norm, 6 attention, 5 reshape, 1 gather, 2 range, "
    "2 formula, 2 broadcast_to, 1 add, 1 cast, 1 concat, 1 gather_nd, 1 where, 1 weight_columns",
    "resnet18": "20 conv, 1 transpose, 1 max_pool, 1 reduce_mean, 1 reshape, 1 matmul",
    "resnet50": "53 conv, 1 transpose, 1 max_pool, 1 reduce_mean, 1 reshape, 1 matmul",
    "ocr-recogniser": "34 conv, 4 squeeze_excite_conv, 11 reshape, 9 matmul, 6 slice, "
    "5 layer_norm, 3 transpose, 2 attention, 1 avg_pool, 1 concat, 1 softmax",
    "ocr-classifier": "36 conv, 17 squeeze_excite_conv, 2 avg_pool, 1 transpose, 1 max_pool, "
    "1 reshape, 1 matmul, 1 softmax",
    "whisper": "24 matmul, 9 layer_norm, 4 attention, 2 conv, 1 transpose, 1 add",
    "conformer": "42 matmul, 25 reshape, 22 layer_norm, 19 conv, 17 slice, 8 transpose, 8 add, "
    "7 formula, 4 pad, 4 multiply, 4 attention, 2 reduce_mean",
    "conformer-qdq": "53 formula, 43 byte_lookup, 50 matmul, 34 reshape, 32 quantize, "
    "32 dequantize, 24 transpose, 22 layer_norm, 19 conv, 17 slice, 4 pad, 4 softmax, "
    "2 reduce_mean",
    "tagger": "10 reshape, 6 slice, 4 transpose, 4 lstm, 2 concat, 1 gather, 1 broadcast_to, "
    "1 matmul",
}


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
    wanted = {op: int(count) for count, op in re.findall(r"(\d+) (\w+)", OPERATORS[model.name])}
    assert dict(Counter(kernel["op"] for kernel in kernels)) == wanted


def test_no_step_runs_on_a_reference_kernel(model, run):
    for inputs in model.samples():
        implementations = {kernel["impl"] for kernel in run(inputs)["kernels"]}
        assert implementations
        assert not [name for name in implementations if "ref" in name]


@pytest.mark.parametrize("name", ["minilm", "minilm-optimised", "distilbert", "distilgpt2"])
def test_skipping_padding_keeps_the_real_positions(name, tmp_path):
    for file in MODELS[name].file().parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    options = {"format_version": 2, "skip_padding": "attention_mask"}
    (tmp_path / "model.json").write_text(json.dumps(options))
    inputs = MODELS[name].samples()[1]
    with serve("--models", tmp_path) as server, Client(server.url) as ks:
        (ours,) = ks.run_model(tmp_path.name, inputs).outputs.values()
    (theirs,) = onnx_runtime(name, inputs).values()
    assert ours.shape == theirs.shape
    if ours.ndim == 3:
        theirs[inputs["attention_mask"] == 0] = 0
    assert np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max()
