"""A typed method for each gradient.

Each takes the forward operator's inputs, its attributes but for int8's, and `grad_out`. It gives
`grad_<input>` for every float input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from . import _attributes as attributes
from ._attributes import Common, ElementwiseGrad
from ._operands import Operand
from ._operators import Operators, R


class OperatorsWithGradients(Operators[R]):
    def mul_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[attributes.MulGrad]
    ) -> R:
        return self._apply("mul_grad", attrs, x=x, y=y, grad_out=grad_out)

    def matmul_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        *,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.MatmulGrad],
    ) -> R:
        return self._apply(
            "matmul_grad", attrs, x=x, y=y, grad_out=grad_out, bias=bias, residual=residual
        )

    def add_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("add_grad", attrs, x=x, y=y, grad_out=grad_out)

    def subtract_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("subtract_grad", attrs, x=x, y=y, grad_out=grad_out)

    def multiply_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("multiply_grad", attrs, x=x, y=y, grad_out=grad_out)

    def divide_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("divide_grad", attrs, x=x, y=y, grad_out=grad_out)

    def maximum_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("maximum_grad", attrs, x=x, y=y, grad_out=grad_out)

    def minimum_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[ElementwiseGrad]
    ) -> R:
        return self._apply("minimum_grad", attrs, x=x, y=y, grad_out=grad_out)

    def layer_norm_grad(
        self,
        x: Operand,
        grad_out: Operand,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.LayerNorm],
    ) -> R:
        return self._apply("layer_norm_grad", attrs, x=x, grad_out=grad_out, scale=scale, bias=bias)

    def embedding_grad(
        self, table: Operand, ids: Operand, grad_out: Operand, **attrs: Unpack[Common]
    ) -> R:
        return self._apply("embedding_grad", attrs, table=table, ids=ids, grad_out=grad_out)

    def relu_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("relu_grad", attrs, x=x, grad_out=grad_out)

    def gelu_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("gelu_grad", attrs, x=x, grad_out=grad_out)

    def gelu_tanh_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("gelu_tanh_grad", attrs, x=x, grad_out=grad_out)

    def tanh_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("tanh_grad", attrs, x=x, grad_out=grad_out)

    def sigmoid_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("sigmoid_grad", attrs, x=x, grad_out=grad_out)

    def swish_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("swish_grad", attrs, x=x, grad_out=grad_out)

    def exp_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("exp_grad", attrs, x=x, grad_out=grad_out)

    def log_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("log_grad", attrs, x=x, grad_out=grad_out)

    def sqrt_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[Common]) -> R:
        return self._apply("sqrt_grad", attrs, x=x, grad_out=grad_out)

    def softmax_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Axis]) -> R:
        return self._apply("softmax_grad", attrs, x=x, grad_out=grad_out)

    def softmax_cross_entropy_grad(
        self, logits: Operand, labels: Operand, grad_out: Operand, **attrs: Unpack[Common]
    ) -> R:
        return self._apply(
            "softmax_cross_entropy_grad", attrs, logits=logits, labels=labels, grad_out=grad_out
        )

    def sigmoid_cross_entropy_grad(
        self, logits: Operand, labels: Operand, grad_out: Operand, **attrs: Unpack[Common]
    ) -> R:
        return self._apply(
            "sigmoid_cross_entropy_grad", attrs, logits=logits, labels=labels, grad_out=grad_out
        )

    def reduce_sum_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Reduce]
    ) -> R:
        return self._apply("reduce_sum_grad", attrs, x=x, grad_out=grad_out)

    def reduce_mean_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Reduce]
    ) -> R:
        return self._apply("reduce_mean_grad", attrs, x=x, grad_out=grad_out)

    def reshape_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Reshape]) -> R:
        return self._apply("reshape_grad", attrs, x=x, grad_out=grad_out)

    def transpose_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Transpose]
    ) -> R:
        return self._apply("transpose_grad", attrs, x=x, grad_out=grad_out)

    def slice_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Slice]) -> R:
        return self._apply("slice_grad", attrs, x=x, grad_out=grad_out)

    def concat_grad(
        self, xs: Sequence[Operand], grad_out: Operand, **attrs: Unpack[attributes.Axis]
    ) -> R:
        return self._apply("concat_grad", attrs, xs=xs, grad_out=grad_out)

    def cast_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Cast]) -> R:
        return self._apply("cast_grad", attrs, x=x, grad_out=grad_out)
