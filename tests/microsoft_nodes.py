"""Models of one of ONNX Runtime's own operators, and their comparison with it."""

import numpy as np
from numpy.testing import assert_allclose

import onnx
from onnx_models import load, parse, reference, run


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def model_of(node, inputs, **weights):
    """A model of one node. Every axis of an input has the size of the array given for it."""
    model = parse(f"() => () {{ {node} }}", 21, **weights)
    for name, x in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    for name in filter(None, model.graph.node[0].output):
        model.graph.output.add(name=name)
    return model


def check(node, inputs, tolerance=1e-5, **weights):
    """A quantised result may be one step off here and there, where a tie rounds the other way."""
    model = model_of(node, inputs, **weights)
    got = run(load(model), inputs)
    for name, want in reference(model, inputs).items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), name
        if want.dtype.itemsize == 1:
            assert len(np.unique(want)) > 3  # or else it has saturated, and shows nothing
            assert_allclose(got[name].astype(int), want, 0, 1, err_msg=name)
            assert (got[name] != want).mean() < 0.05
        else:
            assert_allclose(got[name], want, 0, tolerance, err_msg=name)
