"""Finds the known name that a caller meant by an unknown one. A wrong guess is worse than none."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rapidfuzz.distance import OSA

# What NumPy, PyTorch, ONNX and PaddlePaddle call our operators, attributes, tensors and dtypes.
_SYNONYMS = {
    "adam": "adamw",
    "add": "elementwise_add",
    "attention": "scaled_dot_product_attention sdpa",
    "avg_pool": "average_pool avg_pool1d avg_pool2d avg_pool3d",
    "cast": "astype",
    "clip": "clamp",
    "concat": "cat concatenate",
    "conv": "convolution conv1d conv2d conv3d",
    "conv_transpose": "deconv conv_transpose1d conv_transpose2d conv_transpose3d",
    "dequantize": "dequantize_linear",
    "divide": "true_divide elementwise_div",
    "embedding": "lookup_table lookup_table_v2",
    "gather": "index_select take",
    "group_norm": "group_normalization",
    "layer_norm": "layer_normalization",
    "lstm": "fusion_lstm",
    "matmul": "linear dense fc gemm dot mm bmm matmul_v2",
    "max_pool": "max_pool1d max_pool2d max_pool3d",
    "multiply": "elementwise_mul",
    "pow": "power",
    "quantize": "quantize_linear",
    "reduce_max": "max amax",
    "reduce_mean": "mean",
    "reduce_min": "min amin",
    "reshape": "view flatten squeeze unsqueeze",
    "rms_norm": "rms_normalization",
    "sigmoid_cross_entropy": "binary_cross_entropy_with_logits",
    "softmax_cross_entropy": "cross_entropy softmax_with_cross_entropy",
    "subtract": "elementwise_sub",
    "swish": "silu",
    "transpose": "permute",
    "axis": "dim dims",
    "learning_rate": "lr",
    "scale": "weight gamma",
    "bias": "beta",
    "x": "input",
    "y": "other",
    "out": "output",
    "float32": "float",
    "int64": "int",
}
_SHORTEST = 3  # Shorter names are all within one typo of each other.
_LETTERS_PER_TYPO = 4


def closest_name(name: str, known: Iterable[str]) -> str | None:
    """The known name of which `name` is another style, a synonym, a prefix or a typo."""
    typed, names = _plain(name), {_plain(each): each for each in known}
    for candidate in (typed, _OURS.get(typed)):
        if candidate in names:
            return names[candidate]
    if len(typed) >= _SHORTEST and (whole := [each for each in names if each.startswith(typed)]):
        return names[min(whole, key=len)]
    typos = {
        each: distance
        for each in names
        if (longer := max(len(typed), len(each))) >= _SHORTEST
        and (distance := OSA.distance(typed, each)) <= max(1, longer // _LETTERS_PER_TYPO)
    }
    return names[min(typos, key=typos.__getitem__)] if typos else None


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name[:200].lower())


_OURS = {
    _plain(other): _plain(ours) for ours, others in _SYNONYMS.items() for other in others.split()
}
