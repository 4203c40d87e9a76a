"""Large tensors are read apart from the protobuf, however they are written in it."""

import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import onnx
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import read_bytes, read_file
from kernelserve.formats.onnx.skeleton import InMemory, Skeleton
from onnx_models import LIMITS, parse, run

COUNT = 5000


def tensor(dtype, raw):
    numbers = (np.arange(COUNT) % 100).astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(numbers.dtype)
    return numbers, onnx.helper.make_tensor(
        "w", code, [COUNT], numbers.tobytes() if raw else numbers, raw
    )


def holding(weight, place="initializer"):
    branch = "() => (float[] b) { b = Identity(w) }"
    choice = (
        f"If(on) <then_branch = p {branch}, else_branch = q () => (float[] c) {{ c = Neg(x) }}>"
    )
    model = parse(f"(float x) => (float[] y) {{ y = {choice} }}", on=True)
    graph = model.graph.node[0].attribute[0].g
    for each in model.graph.output[0], graph.output[0]:
        each.ClearField("type")
    if place == "constant":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        (graph if place == "branch" else model.graph).initializer.append(weight)
    return model.SerializeToString()


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64", "bool"])
def test_a_large_tensor_is_left_out_and_read_whole(tmp_path, dtype, raw, place):
    numbers, weight = tensor(dtype, raw)
    (path := tmp_path / "model.onnx").write_bytes(data := holding(weight, place))
    assert len(Skeleton(InMemory(data)).read()) < 1000
    for model in read_file(path, LIMITS), read_bytes(data, LIMITS):
        assert_array_equal(run(model, {"x": np.float32(0)})["y"], numbers, strict=True)
        assert model.revision == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("raw", [True, False])
def test_a_large_tensor_of_the_wrong_length_is_refused(raw):
    _, weight = tensor("float32", raw)
    weight.dims[0] += 1
    with pytest.raises(ServiceError, match="not that of a tensor"):
        read_bytes(holding(weight), LIMITS)


def test_a_file_that_is_cut_in_or_around_a_large_tensor_is_unreadable():
    data = holding(tensor("float32", True)[1])
    for length in *range(0, 400, 7), len(data) // 2, *range(len(data) - 100, len(data) - 20, 3):
        with pytest.raises(ServiceError, match="cannot be read"):
            read_bytes(data[:length], LIMITS)
