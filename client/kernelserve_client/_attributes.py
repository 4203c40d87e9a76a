"""The keywords that the operator methods take. `GET /v1/ops` has their defaults and meanings."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict

from numpy.typing import NDArray

from ._symbols import Symbol

Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"]
LstmActivation: TypeAlias = Literal["sigmoid", "tanh", "relu", "identity"]
DType: TypeAlias = Any  # a name, or NumPy's or PyTorch's dtype
Number: TypeAlias = float | Symbol  # in a program, a value may stand for the number
Scales: TypeAlias = Number | Sequence[float] | NDArray[Any]
Dims: TypeAlias = Sequence[int | str]  # a string names one of a program's dimensions


class Common(TypedDict, total=False):
    outputs: Sequence[str]
    out_dtype: DType


class Dequantize(Common, total=False):
    x_scale: Scales
    x_zero_point: Number


class Quantize(Common, total=False):
    out_scale: Scales
    out_zero_point: Number


class Int8(Dequantize, Quantize, total=False):
    y_scale: Scales
    y_zero_point: Number


class Lstm(Dequantize, total=False):
    gate_order: str
    reverse: bool
    batch_first: bool
    gate_activation: LstmActivation
    candidate_activation: LstmActivation
    cell_activation: LstmActivation
    weight_scale: Scales


class MulGrad(Common, total=False):
    x_num_col_dims: int
    y_num_col_dims: int


class Mul(MulGrad, Int8):
    pass


class MatmulGrad(Common, total=False):
    transpose_x: bool
    transpose_y: bool
    activation: Activation | None


class Matmul(MatmulGrad, Int8):
    pass


class Axis(Common, total=False):
    axis: int


class Elementwise(Axis, Int8, total=False):
    activation: Activation | None


class ElementwiseGrad(Axis, total=False):
    activation: Activation | None
    out_scale: Number


class LayerNorm(Axis, total=False):
    epsilon: Number


class Axpy(Common, total=False):
    alpha: Number
    in_place: bool


class Sgd(Common, total=False):
    learning_rate: Required[Number]
    in_place: bool


class Reduce(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class Reshape(Common):
    shape: Dims


class Transpose(Common, total=False):
    axes: Sequence[int]


class Slice(Common, total=False):
    starts: Required[Dims]
    ends: Required[Dims]
    axes: Sequence[int]
    steps: Sequence[int]


class Cast(Common, total=False):
    dtype: DType
