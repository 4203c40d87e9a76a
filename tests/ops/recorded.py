"""Outputs recorded from PaddlePaddle, PyTorch and NumPy: see data/conformance/README.md."""

from pathlib import Path

import msgpack
import numpy as np

from ops.values import FLOATS

FOLDER = Path(__file__).parents[1] / "data" / "conformance"
CASES = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.msgpack"))


def as_array(fields):
    if "data" not in fields:
        return fields
    return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])


def assert_as_recorded(got, want, tolerance, where):
    if isinstance(want, dict):
        assert got["height"] == want["height"], where
        assert got["rows"].tolist() == want["rows"].tolist(), where
        got, want = got["values"], want["values"]
    assert (got.dtype, got.shape) == (want.dtype, want.shape), where
    scale = 1
    if want.dtype.name in FLOATS:
        scale = np.maximum(1, abs(np.nan_to_num(want.astype("float64"), posinf=1, neginf=1)))
    got, want = got.astype("float64") / scale, want.astype("float64") / scale
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=where)


def assert_matches_cold_and_warm(operators, name):
    case = msgpack.unpackb((FOLDER / name).read_bytes(), object_hook=as_array)
    for warm in False, True:
        for where, got in operators.call(case["op"], **case["request"], warm=warm).items():
            for output, want in case["expected"].items():
                assert_as_recorded(got[output], want, case["tolerance"], f"{output} of {where}")
