"""ONNX's own cases for each operator. What is not supported is refused, and never wrong."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

import onnx
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx.converters import CONVERTERS
from kernelserve.wire import ITEM_SIZES
from onnx_models import load, run

# ONNX Runtime's own operators are tested against it, in test_microsoft_*.py.
SUPPORTED = sorted(["If", *(name for name in CONVERTERS if "." not in name)])
# Cases with these in their names use a mode that the table rules out, or cast to uint32 inside.
RULED_OUT = (
    "test_pack_",
    "training",
    "antialias",
    "tf_crop_and_resize",
    "include_pad_is_1_ceil_mode_is_True",
)
# ONNX has no case for these, or expects one particular draw of random numbers.
TESTED_ELSEWHERE = ("Random", "Bernoulli", "Multinomial", "GlobalLpPool", "Simplified")
# The expected halves were rounded after each step, and ours once.
ROUNDING = {"float16": 2**-9, "bfloat16": 2**-6}


def arrays(declared, values):
    """By name; None if one of them is no tensor, or has a dtype that cannot be sent."""
    named = {}
    for port, value in zip(declared, values, strict=True):
        array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        if not port.type.HasField("tensor_type") or np.asarray(array).dtype.name not in ITEM_SIZES:
            return None
        named[port.name] = np.asarray(array)
    return named


def operators_in(graph):
    for node in graph.node:
        yield node.op_type if node.domain in ("", "ai.onnx") else node.domain
        for branch in node.attribute:
            yield from operators_in(branch.g)


@pytest.fixture(scope="module")
def cases():
    """Under the operator that they end with, or under None if they need what we lack."""
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    grouped = defaultdict(list)
    for case in everything:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        inputs, outputs = arrays(graph.input, inputs), arrays(graph.output, outputs)
        used = list(operators_in(graph))
        if inputs is None or outputs is None or any(n.startswith(TESTED_ELSEWHERE) for n in used):
            continue
        is_supported = set(used) <= set(SUPPORTED) and not any(w in case.name for w in RULED_OUT)
        grouped[graph.node[-1].op_type if is_supported else None].append((case, inputs, outputs))
    return grouped


def check(case, got, expected):
    for name, want in expected.items():
        where = f"{case.name}: {name}"
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), where
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got[name], want, where)
            continue
        rounding = ROUNDING.get(want.dtype.name, 1e-6)
        tolerance = {"rtol": max(case.rtol, rounding), "atol": max(case.atol, rounding)}
        np.testing.assert_allclose(
            got[name].astype("f8"), want.astype("f8"), **tolerance, err_msg=where
        )


@pytest.mark.parametrize("operator", SUPPORTED)
def test_a_supported_operator_passes_all_its_cases(cases, operator):
    assert cases[operator] or operator.startswith(TESTED_ELSEWHERE)
    for case, inputs, outputs in cases[operator]:
        check(case, run(load(case.model), inputs), outputs)


def test_the_cases_pass_with_every_size_left_open(cases):
    for operator in SUPPORTED:
        for case, inputs, outputs in cases[operator]:
            if "expanded" in case.name:
                continue
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for port in model.graph.input:
                is_list = inputs[port.name].ndim == 1  # which may be a shape, or its scales
                for dimension in () if is_list else port.type.tensor_type.shape.dim:
                    dimension.Clear()
            check(case, run(load(model), inputs), outputs)


def test_any_other_case_is_refused_or_right(cases):
    passed = set()
    for case, inputs, outputs in cases[None]:
        try:
            got = run(load(case.model), inputs)
        except ServiceError as error:
            assert error.code in ("invalid_model", "invalid_value"), case.name
        else:
            check(case, got, outputs)
            passed.add(case.model.graph.node[0].op_type)
    defined_by_functions = {"Shrink", "MeanVarianceNormalization", "SoftmaxCrossEntropyLoss"}
    assert defined_by_functions <= passed
