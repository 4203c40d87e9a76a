"""LSTM weights from other frameworks. A wrong gate order gives no error, only wrong numbers.

Each function returns keywords for `lstm`, as in `ks.lstm(x, **weights)`. The tensors among them
are constants, so they are sent once.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_array
from ._residents import Constant


def lstm_from_paddle(
    weight_x: Any, weight_h: Any, bias: Any = None, *, reverse: bool = False
) -> dict[str, Any]:
    """From fusion_lstm's WeightX, WeightH and Bias, which is [1, 7D] if it holds peepholes."""
    weight_x, weight_h = as_array(weight_x), as_array(weight_h)
    width = _width("weight_x and weight_h", "[M, 4D] and [D, 4D]", weight_x, weight_h, 1)
    peepholes = None
    if bias is not None:
        bias = as_array(bias)
        _expect("bias", bias, (1, 4 * width), (1, 7 * width), (4 * width,), (7 * width,))
        bias, rest = np.split(bias.reshape(-1), [4 * width])
        peepholes = rest if rest.size else None
    return _keywords("cifo", reverse, weight_x, weight_h, bias, peepholes)


def lengths_from_lod(lod: Any) -> NDArray[np.int64]:
    """`lengths` from PaddlePaddle's offsets, such as [0, 3, 5] or [[0, 3, 5]]."""
    offsets = as_array(lod, indices=True)
    if offsets.ndim == 2 and len(offsets) == 1:
        offsets = offsets[0]
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not offsets.size:
        raise ValueError(f"a LoD must be one level of whole offsets, but is {offsets}")
    lengths: NDArray[Any] = np.diff(offsets.astype(np.int64))
    if offsets[0] != 0 or (lengths < 0).any():
        raise ValueError(f"a LoD's offsets must start at 0 and never fall, but are {offsets}")
    return lengths


def lstm_from_torch(
    module: Any, layer: int = 0, *, reverse: bool = False, prefix: str = ""
) -> dict[str, Any]:
    """One layer and direction of a `torch.nn.LSTM`, or of a state dict whose keys have `prefix`.

    A module's `batch_first` is carried over. Pruning is applied, and so are a module's
    parametrizations; a state dict does not say what those compute, and is refused.
    """
    state = module if isinstance(module, Mapping) else module.state_dict()
    suffix = f"_l{layer}{'_reverse' if reverse else ''}"

    def parameter(name: str) -> NDArray[Any] | None:
        return _torch_parameter(module, state, f"{prefix}{name}{suffix}")

    weight_x, weight_h = parameter("weight_ih"), parameter("weight_hh")
    if weight_x is None or weight_h is None:
        present = [key for key in state if "weight_ih" in key]
        raise ValueError(f"there is no {prefix}weight_ih{suffix} and weight_hh, only {present}")
    if parameter("weight_hr") is not None:
        raise ValueError("lstm has no projection, so it cannot run a module with proj_size")
    _width("weight_ih and weight_hh", "[4D, M] and [4D, D]", weight_x, weight_h, 0)
    bias_x, bias_h = parameter("bias_ih"), parameter("bias_hh")
    if (bias_x is None) != (bias_h is None):
        found, missing = ("bias_hh", "bias_ih") if bias_x is None else ("bias_ih", "bias_hh")
        raise ValueError(f"there is a {prefix}{found}{suffix}, but no {prefix}{missing}{suffix}")
    keywords = _keywords("ifco", reverse, weight_x.T, weight_h.T, _added(bias_x, bias_h), None)
    return keywords | {"batch_first": True} if getattr(module, "batch_first", False) else keywords


def lstm_from_onnx(
    W: Any, R: Any, B: Any = None, P: Any = None, *, reverse: bool = False
) -> dict[str, Any]:
    """One direction of an ONNX LSTM node. Of two directions, `reverse` picks the second."""
    W, R = as_array(W), as_array(R)
    if W.ndim != 3 or R.ndim != 3 or len(W) != len(R) or len(W) not in (1, 2):
        raise ValueError(
            "W and R must be [directions, 4D, M] and [directions, 4D, D], "
            f"but are {list(W.shape)} and {list(R.shape)}"
        )
    side = -1 if reverse else 0
    width = _width("each direction of W and R", "[4D, M] and [4D, D]", W[side], R[side], 0)
    bias = peepholes = None
    if B is not None:
        B = as_array(B)
        _expect("B", B, (len(W), 8 * width))
        bias = _added(*np.split(B[side], 2))
    if P is not None:
        P = as_array(P)
        _expect("P", P, (len(W), 3 * width))
        input_gate, output_gate, forget_gate = np.split(P[side], 3)
        peepholes = np.concatenate([input_gate, forget_gate, output_gate])
    return _keywords("iofc", reverse, W[side].T, R[side].T, bias, peepholes)


def _torch_parameter(module: Any, state: Mapping[str, Any], key: str) -> NDArray[Any] | None:
    """The value that the module computes with. None if there is no trace of it."""
    if state.get(key) is not None:
        return as_array(state[key])
    if f"{key}_orig" in state and f"{key}_mask" in state:
        return as_array(as_array(state[f"{key}_orig"]) * as_array(state[f"{key}_mask"]))
    owner, dot, name = key.rpartition(".")
    parametrized = f"{owner}{dot}parametrizations.{name}."
    if module is not state and any(each.startswith(parametrized) for each in state):
        return as_array(attrgetter(key)(module))
    derived = re.compile(rf"{re.escape(key)}(?!_reverse)[_.]|{re.escape(parametrized)}")
    if parts := [each for each in state if derived.match(each)]:
        raise ValueError(
            f"{key} is stored as {parts}, which do not say how to compute it. Make it a plain "
            "parameter first, as torch.nn.utils.parametrize.remove_parametrizations does."
        )
    return None


def _width(names: str, rule: str, first: NDArray[Any], second: NDArray[Any], gates: int) -> int:
    """D, from two weights whose axis `gates` holds the four gates."""
    if first.ndim == second.ndim == 2:
        width: int = second.shape[1 - gates]
        if first.shape[gates] == second.shape[gates] == 4 * width:
            return width
    raise ValueError(f"{names} must be {rule}, not {list(first.shape)} and {list(second.shape)}")


def _expect(name: str, array: NDArray[Any], *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must be {allowed} to match the weights, not {list(array.shape)}")


def _added(*biases: NDArray[Any] | None) -> Any:
    # In float32, so that the sum of two bfloat16 biases is not rounded again.
    given = [bias.astype(np.float32) for bias in biases if bias is not None]
    return sum(given) if given else None


def _keywords(gate_order: str, reverse: bool, *tensors: Any) -> dict[str, Any]:
    named = zip(("weight_x", "weight_h", "bias", "peepholes"), tensors, strict=True)
    constants = {name: Constant(tensor) for name, tensor in named if tensor is not None}
    return {**constants, "gate_order": gate_order, **({"reverse": True} if reverse else {})}
