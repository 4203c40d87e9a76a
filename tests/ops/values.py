"""Inputs for the operator tests, given by shape and dtype and filled with seeded numbers."""

import hashlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = ["float32", np.dtype(ml_dtypes.bfloat16).name, "float16", "float64"]
BYTES = ["uint8", "int8"]
WIDE_INTEGERS = ["int32", "int64"]
DTYPES = [*FLOATS, *BYTES, *WIDE_INTEGERS, "bool"]
ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"]
UNARY = [*ACTIVATIONS, "exp", "log", "sqrt"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]


@dataclass(frozen=True)
class Normal:
    """Normally distributed numbers, other ones in each call. Integers stay small."""

    shape: tuple
    dtype: str = "float32"
    spread: float = 1
    mean: float = 0

    def sample(self, rng):
        numbers = np.asarray(rng.standard_normal(self.shape))
        if self.dtype == "bool":
            return np.asarray(numbers > 0)
        if self.dtype in FLOATS:
            return np.asarray(numbers * self.spread + self.mean).astype(self.dtype)
        return np.asarray(np.rint(numbers * 2)).astype(self.dtype)


@dataclass(frozen=True)
class Uniform:
    """Numbers from `low` up to, but without, `high`."""

    shape: tuple
    dtype: str
    low: float
    high: float

    def sample(self, rng):
        draw = rng.uniform if self.dtype in FLOATS else rng.integers
        return np.asarray(draw(self.low, self.high, self.shape)).astype(self.dtype)


@dataclass(frozen=True)
class Shuffled:
    """The same integers in another order for each call."""

    items: tuple
    dtype: str = "int64"

    def sample(self, rng):
        return rng.permutation(np.array(self.items, self.dtype))


def positive(shape, dtype="float32"):
    return Uniform(shape, dtype, 1, 2 if dtype == "bool" else 4)


def full_range(shape, dtype):
    return Uniform(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def tensor(shape, dtype="float32", seed=0):
    """Integers use all their bits, so that a trip through a float would show."""
    values = full_range(shape, dtype) if "int" in dtype else Normal(shape, dtype)
    return values.sample(np.random.default_rng(seed))


def sparse_rows(count, dense_shape, dtype="float32", index_dtype="int64"):
    """`count` rows in any order, with duplicates."""
    height, *row_shape = dense_shape
    rows = Uniform((count,), index_dtype, 0, height)
    return {"rows": rows, "values": Normal((count, *row_shape), dtype), "height": height}


def sample(value, rng):
    if isinstance(value, dict):
        return {key: sample(each, rng) for key, each in value.items()}
    if isinstance(value, list):
        return [sample(each, rng) for each in value]
    return value.sample(rng) if hasattr(value, "sample") else value


def constant(array):
    """The wire form that makes an array resident and uses it in the same call."""
    prefix = f"{array.dtype.name}:{','.join(map(str, array.shape))}:"
    digest = hashlib.sha256(prefix.encode() + array.tobytes()).hexdigest()
    return {"ref": f"sha256:{digest}", "tensor": array}


def edge_values(dtype="float32"):
    return np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, -3], dtype)


# Every kind of broadcast, with more elements than one block and, for most, than one thread takes.
BROADCASTS = [
    ((257, 263), (257, 263)),
    ((257, 263), ()),
    ((257, 263), (263,)),
    ((257, 263), (257, 1)),
    ((257, 1), (1, 263)),
    ((17, 4099), (4099,)),
    ((17, 4099), (17, 1)),
    ((33, 2048), (2048,)),
    ((4100, 16), (16,)),
    ((4100, 17), (4100, 1)),
    ((3, 12, 43, 47), (1, 12, 1, 47)),
    ((3, 12, 43, 47), (3, 12, 1, 47)),
    ((3, 12, 43, 47), (12, 1, 1)),
    ((3, 12, 43, 47), (3, 1, 43, 1)),
    ((3, 1, 43, 1), (1, 12, 1, 47)),
    ((5, 1, 2500), (5, 7, 1)),
    ((2100, 3, 1, 2), (2100, 1, 5, 1)),
    ((2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 1), (3, 1, 3, 1, 3, 1, 3, 1, 3, 1, 3)),
]

LSTM_OUTPUTS = ["hidden", "h_n", "c_n", "cell"]


def lstm_inputs(x_shape, batch, width, dtype="float32", weight_dtype="float32"):
    """All but lengths. Weights are scaled so that the gates neither saturate nor amplify noise."""
    features = x_shape[-1]
    return {
        "x": Normal(x_shape, dtype),
        "weight_x": Normal((features, 4 * width), weight_dtype, max(features, 1) ** -0.5),
        "weight_h": Normal((width, 4 * width), weight_dtype, max(width, 1) ** -0.5),
        "bias": Normal((4 * width,), weight_dtype, 0.5),
        "peepholes": Normal((3 * width,), weight_dtype, 0.3),
        "h0": Normal((batch, width), weight_dtype, 0.5),
        "c0": Normal((batch, width), weight_dtype),
    }


# Rows shorter than a vector, about a block long, and much longer.
ROWS = [(9001, 1), (5003, 7), (131, 769), (9, 2049), (2, 50021)]

# Shapes, and the axes to reduce.
REDUCTIONS = [
    ((200_003,), [0]),
    ((257, 515), [0]),
    ((257, 515), [1]),
    ((40_001, 3), [0]),
    ((40_001, 3), [1]),
    ((3, 40_001), [0]),
    ((3, 40_001), [1]),
    ((37, 41, 67), [1]),
    ((37, 41, 67), [0, 2]),
    ((3001, 5, 7), [1]),
    ((3001, 5, 7), [0, 2]),
    ((5, 7, 9, 11, 13), [1, 3]),
    ((5, 7, 9, 11, 13), [0, 2, 4]),
]
