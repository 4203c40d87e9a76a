"""The right answers, in float64, and the check that every contender has to pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Arrays

# Relative and absolute. One rounding to bfloat16 can be out by 2**-8.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-7, "int8": 0.0, "int64": 0.0}
MODEL_TOLERANCE = 2e-4  # of the largest value

# Raises WrongAnswerError, given a contender's name, its answer and the right one.
Check = Callable[[str, Any, np.ndarray], None]


class WrongAnswerError(Exception):
    """A contender's numbers differ from the reference."""


def layer_norm(x: np.ndarray, scale: Any = 1, bias: Any = 0) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def lstm(
    x: np.ndarray,
    weight_x: np.ndarray,
    weight_h: np.ndarray,
    bias: np.ndarray,
    peepholes: np.ndarray | None = None,
) -> np.ndarray:
    """The hidden states for x of [T, N, M], or of [T, M] for one sequence."""
    peep_i, peep_f, peep_o = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
    h = c = np.zeros((*x.shape[1:-1], len(weight_h)))
    hidden = []
    for projected in x @ weight_x + bias:
        i, f, candidate, o = np.split(projected + h @ weight_h, 4, axis=-1)
        c = sigmoid(f + peep_f * c) * c + sigmoid(i + peep_i * c) * np.tanh(candidate)
        h = sigmoid(o + peep_o * c) * np.tanh(c)
        hidden.append(h)
    return np.stack(hidden)


OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "axpy": lambda x, y, alpha: alpha * x + y,
    "matmul": lambda x, y: x @ y,
    "layer_norm": layer_norm,
    "softmax": softmax,
    "lstm": lstm,
}


def expected(op: str, arrays: Arrays, **attrs: Any) -> np.ndarray:
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    return OPERATORS[op](**wide, **attrs)


def check(who: str, actual: Any, wanted: np.ndarray, dtype: str = "float32") -> None:
    check_within(TOLERANCES[dtype] * (1 + np.abs(wanted)), who, actual, wanted)


def check_model(who: str, actual: Any, wanted: np.ndarray) -> None:
    check_within(MODEL_TOLERANCE * np.abs(wanted).max(), who, actual, wanted)


def check_within(allowed: float | np.ndarray, who: str, actual: Any, wanted: np.ndarray) -> None:
    actual = np.asarray(actual).astype(np.float64)
    if actual.shape != wanted.shape:
        raise WrongAnswerError(f"{who}: the shape is {actual.shape}, not {wanted.shape}")
    if not np.all(np.abs(actual - wanted) <= allowed):
        raise WrongAnswerError(f"{who}: out by up to {np.abs(actual - wanted).max():.3g}")
