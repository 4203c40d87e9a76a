"""Calls an operator on running servers and holds the results to the reference."""

import re
import zlib

import ml_dtypes
import numpy as np

from ops.graphs import Graphs, is_public
from ops.reference import REFERENCES
from ops.values import BINARY, BYTES, FLOATS, constant, sample

REFERENCE_KERNEL = re.compile(r"(^|[:_+])ref($|[:_+])")

# A result may be off by one rounding to its dtype (half a unit in the last place), and by the noise
# of float32 arithmetic: about 80 of its units, relative to the result's own size.
FLOAT32_NOISE = 1e-5

# Nothing cancels in these, so even their smallest elements must be right to the last digits.
NEVER_CANCEL = {"exp", "sqrt", "sigmoid", "tanh", "softmax", "exp_grad", "log_grad", "sqrt_grad"}
# So few sums may all have come out small by chance, and say nothing of their terms.
FEW = 16

SMALLEST_NORMAL = 2.0**-126  # anything smaller may become zero

NEVER_DECIDE_DTYPE = {"bias", "scale", "labels", "ids"}
MOVE_DATA = {"embedding", "reshape", "transpose", "slice", "concat"}
EXACT_BY_DEFAULT = {
    *("add", "subtract", "multiply", "maximum", "minimum", "relu", "abs", "clip", "axpy", "sgd"),
    *("sum", "reduce_sum", "reduce_max", "reduce_min", "mul", "matmul", "conv", "conv_transpose"),
    *("max_pool", "concat"),
}
ONLY_ON_REQUEST = {"mean", "variance", "cell"}


def typical_size(want):
    """The root mean square, in which no element counts for more than 1."""
    sizes = np.minimum(abs(want[np.isfinite(want)]), 1)
    return np.sqrt(np.mean(sizes**2)) if sizes.size else 0


def assert_close(got, want, noise=FLOAT32_NOISE, where="result", term_size=None):
    """An element below `term_size` is taken for a sum that cancelled, with its terms' noise.

    By default, the terms are as large as the result's elements typically are.
    """
    want = np.asarray(want, "float64")
    term_size = typical_size(want) if term_size is None else term_size
    assert got.shape == want.shape, f"{where}: shape {got.shape}, expected {want.shape}"
    if got.dtype.name in FLOATS:
        limits = ml_dtypes.finfo(got.dtype)
        rounding = float(limits.eps) / 2 * np.maximum(abs(want), float(limits.tiny))
        rounding = np.where(abs(want) < SMALLEST_NORMAL, SMALLEST_NORMAL, rounding)
        with np.errstate(over="ignore"):
            want = np.where(np.isinf(want.astype(got.dtype)), np.copysign(np.inf, want), want)
    else:
        rounding = 0.5
        want = np.clip(want, np.iinfo(got.dtype).min, np.iinfo(got.dtype).max)
    got = got.astype("float64")
    with np.errstate(invalid="ignore"):
        near = abs(got - want) <= rounding + noise * np.maximum(term_size, abs(want))
    right = np.where(np.isfinite(want), near, (got == want) | (np.isnan(got) & np.isnan(want)))
    report_first_wrong(right, got, want, where)


def assert_identical(got, want, where="result"):
    found, expected = f"{got.dtype}{got.shape}", f"{want.dtype}{want.shape}"
    assert found == expected, f"{where}: {found}, expected {expected}"
    with np.errstate(invalid="ignore"):
        report_first_wrong((got == want) | ((got != got) & (want != want)), got, want, where)


def report_first_wrong(right, got, want, where):
    if not right.all():
        at = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
        wrong = f"{right.size - right.sum()} of {right.size} wrong"
        raise AssertionError(f"{where}: {wrong}; at {at} is {got[at]}, expected {want[at]}")


def tensors_in(value):
    """The arrays that hold an input's data, as the server reads them. A bare number has none."""
    if isinstance(value, dict):
        return [value["values"]]
    if isinstance(value, list):
        if value and isinstance(value[0], dict | np.ndarray):
            return [array for each in value for array in tensors_in(each)]
        return [np.array(value, "float32")]
    return [value] if isinstance(value, np.ndarray) else []


def data_dtypes(op, inputs):
    names = ["x"] if op == "lstm" else [name for name in inputs if name not in NEVER_DECIDE_DTYPE]
    return [array.dtype.name for name in names for array in tensors_in(inputs[name])]


def is_integral(inputs, attrs):
    numbers = [v for v in inputs.values() if isinstance(v, int | float)]
    numbers += [attrs[name] for name in ("alpha", "learning_rate") if name in attrs]
    dtypes = {array.dtype.name for value in inputs.values() for array in tensors_in(value)}
    is_plain = not any(name.endswith(("_scale", "_zero_point")) for name in attrs)
    is_plain &= attrs.get("activation") in (None, "relu")
    return is_plain and dtypes.isdisjoint(FLOATS) and all(n == int(n) for n in numbers)


def result_dtype(op, inputs, attrs, output):
    if output in ("mean", "variance"):
        return "float32"
    if "out_dtype" in attrs:
        return attrs["out_dtype"]
    if op.endswith("_grad"):
        name = output.removeprefix("grad_")
        value = inputs["xs"][int(name[3:])] if name.startswith("xs_") else inputs[name]
        return value.dtype.name
    if op == "quantize":
        return "uint8"
    dtypes = data_dtypes(op, inputs)
    if op in EXACT_BY_DEFAULT and {"int32", "int64"} & {*dtypes} and is_integral(inputs, attrs):
        given = {array.dtype.name for value in inputs.values() for array in tensors_in(value)}
        return "int64" if "int64" in given else "int32"
    if op in BINARY and len(dtypes) == 2 and set(dtypes) <= set(BYTES):
        return dtypes[0]
    if op == "max_pool" and dtypes[0] in BYTES:
        return dtypes[0]
    kept = len(set(dtypes)) == 1 and dtypes[0] != "float64"
    return dtypes[0] if kept and (dtypes[0] in FLOATS or op in MOVE_DATA) else "float32"


def widen(value):
    if isinstance(value, dict):
        rows = np.asarray(value["rows"], "int64")
        return {**value, "rows": rows, "values": value["values"].astype("float64")}
    if isinstance(value, list) and value and isinstance(value[0], dict | np.ndarray):
        return [widen(each) for each in value]
    if not isinstance(value, np.ndarray):
        value = np.array(value, "float32")
    return value.astype("float64")


def expected_outputs(reference, inputs, attrs):
    arguments = {name: widen(value) for name, value in inputs.items()}
    with np.errstate(all="ignore"):
        result = reference(**arguments, **{k: v for k, v in attrs.items() if k != "out_dtype"})
    return result if isinstance(result, dict) else {"out": result}


def assert_output(op, got, want, dtype, noise, where):
    assert isinstance(got, dict) == isinstance(want, dict), (
        f"{where}: sparse and dense are mixed up"
    )
    if isinstance(want, dict):
        assert got["height"] == want["height"], f"{where}: height {got['height']}"
        assert got["rows"].tolist() == want["rows"].tolist(), f"{where}: rows {got['rows']}"
        got, want = got["values"], want["values"]
    assert got.dtype.name == dtype, f"{where}: {got.dtype}, expected {dtype}"
    if dtype == "bool":
        assert_identical(got, np.asarray(want != 0), where)
    else:
        term_size = 0 if op in NEVER_CANCEL else 1 if got.size < FEW else None
        assert_close(got, want, noise, where, term_size)


def given(mapping):
    return {name: value for name, value in (mapping or {}).items() if value is not None}


class Operators:
    """The operators of one or more servers, each named for the code path that it takes.

    What a server would refuse as private goes to `graphs`.
    """

    def __init__(self, servers, graphs=None):
        self.servers = servers
        self.graphs = graphs or {"default": Graphs()}

    def call(self, op, inputs, attrs=None, outputs=None, warm=False):
        """The outputs from each server, by a label for messages. None may run a slow kernel."""
        results, public = {}, is_public(op, attrs)
        for path, server in (self.servers if public else self.graphs).items():
            reply = server.call(op, inputs, attrs, outputs)
            kernels = reply["kernels"]
            where = f"{op} {attrs or {}!s:.300} on {path} ({', '.join(k['impl'] for k in kernels)})"
            assert kernels, f"{where}: no kernel is reported"
            assert not any(REFERENCE_KERNEL.search(k["impl"]) for k in kernels), f"{where}: slow"
            if warm and public:
                assert all(k["cache"] == "hit" for k in kernels), f"{where}: a new plan"
            results[where] = reply["outputs"]
        return results

    def check(
        self,
        op,
        inputs,
        attrs=None,
        outputs=None,
        *,
        resident=(),
        terms=1,
        noise=FLOAT32_NOISE,
        reference=None,
        calls=2,
    ):
        """Compares with the reference; then again with other numbers, which must reuse the plan.

        Rounding errors add up like a random walk, so a sum of `terms` may have √terms more noise.
        """
        inputs, attrs = given(inputs), given(attrs)
        rng = np.random.default_rng(zlib.crc32(repr((op, inputs, attrs)).encode()))
        noise *= max(terms, 1) ** 0.5
        for call in range(calls):
            arrays = sample(inputs, rng)
            wanted = expected_outputs(reference or REFERENCES[op], arrays, attrs)
            names = outputs or wanted.keys() - ONLY_ON_REQUEST
            sent = {k: constant(v) if k in resident else v for k, v in arrays.items()}
            for where, got in self.call(op, sent, attrs, outputs, warm=call > 0).items():
                assert got.keys() == set(names), f"{where}: returned {list(got)}, not {names}"
                for name in names:
                    dtype = result_dtype(op, arrays, attrs, name)
                    assert_output(op, got[name], wanted[name], dtype, noise, f"{name} of {where}")

    def gives(self, op, inputs, attrs=None, **wanted):
        """Asserts that each named output is exactly the given array."""
        for where, got in self.call(op, inputs, given(attrs), list(wanted)).items():
            for name, want in wanted.items():
                assert_identical(got[name], np.asarray(want), f"{name} of {where}")
