# Written by `make generate` from the operators' declarations. Do not edit.
"""A typed method for each operator, shared by both clients and by programs.

Inputs are parameters. Attributes are keywords, typed in `_attributes`; only those that the caller
gives are sent, so the defaults live in one place, the server.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from . import _attributes as attributes
from ._operands import Operand

R = TypeVar("R")


class Operators(Generic[R]):
    def call(
        self,
        op: str,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> R:
        """Any operator by name. `outputs` lists exactly what to compute and return."""
        raise NotImplementedError

    def _apply(self, op: str, options: Any, /, **inputs: Operand | None) -> R:
        return self.call(op, inputs, options, options.pop("outputs", None))

    def add(self, x: Operand, y: Operand, **attrs: Unpack[attributes.AddAttrs]) -> R:
        """`activation(x + y)`, where either side may broadcast."""
        return self._apply("add", attrs, x=x, y=y)

    def subtract(self, x: Operand, y: Operand, **attrs: Unpack[attributes.SubtractAttrs]) -> R:
        """`activation(x - y)`, where either side may broadcast."""
        return self._apply("subtract", attrs, x=x, y=y)

    def multiply(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MultiplyAttrs]) -> R:
        """`activation(x * y)`, where either side may broadcast."""
        return self._apply("multiply", attrs, x=x, y=y)

    def divide(self, x: Operand, y: Operand, **attrs: Unpack[attributes.DivideAttrs]) -> R:
        """`activation(x / y)`, where either side may broadcast."""
        return self._apply("divide", attrs, x=x, y=y)

    def maximum(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MaximumAttrs]) -> R:
        """`activation(max(x, y))`, where either side may broadcast."""
        return self._apply("maximum", attrs, x=x, y=y)

    def minimum(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MinimumAttrs]) -> R:
        """`activation(min(x, y))`, where either side may broadcast."""
        return self._apply("minimum", attrs, x=x, y=y)

    def embedding(self, table: Operand, ids: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`table[ids]`. Its gradient is sparse rows, one for each id."""
        return self._apply("embedding", attrs, table=table, ids=ids)

    def layer_norm(
        self,
        x: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.LayerNormAttrs],
    ) -> R:
        """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over `axis` and all later
        ones. Gives out, mean on request, variance on request.
        """
        return self._apply("layer_norm", attrs, x=x, scale=scale, bias=bias)

    def lstm(
        self,
        x: Operand,
        weight_x: Operand,
        weight_h: Operand,
        bias: Operand | None = None,
        peepholes: Operand | None = None,
        h0: Operand | None = None,
        c0: Operand | None = None,
        lengths: Operand | None = None,
        **attrs: Unpack[attributes.LstmAttrs],
    ) -> R:
        """One LSTM layer, with optional peepholes, over a packed or padded ragged batch. Gives
        hidden, h_n, c_n, cell on request.
        """
        return self._apply(
            "lstm",
            attrs,
            x=x,
            weight_x=weight_x,
            weight_h=weight_h,
            bias=bias,
            peepholes=peepholes,
            h0=h0,
            c0=c0,
            lengths=lengths,
        )

    def reshape(self, x: Operand, **attrs: Unpack[attributes.ReshapeAttrs]) -> R:
        """The same elements in another shape. In a program it costs nothing."""
        return self._apply("reshape", attrs, x=x)

    def transpose(self, x: Operand, **attrs: Unpack[attributes.TransposeAttrs]) -> R:
        """Reorders the axes, as `numpy.transpose`."""
        return self._apply("transpose", attrs, x=x)

    def slice(self, x: Operand, **attrs: Unpack[attributes.SliceAttrs]) -> R:
        """`x[start:end:step]` along some axes, by Python's rules."""
        return self._apply("slice", attrs, x=x)

    def concat(self, xs: Sequence[Operand], **attrs: Unpack[attributes.ConcatAttrs]) -> R:
        """Joins tensors along an axis, as `numpy.concatenate`."""
        return self._apply("concat", attrs, xs=xs)

    def cast(self, x: Operand, **attrs: Unpack[attributes.CastAttrs]) -> R:
        """As `ndarray.astype`. To an integer, a float truncates and saturates, and NaN gives 0."""
        return self._apply("cast", attrs, x=x)

    def mul(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MulAttrs]) -> R:
        """PaddlePaddle's product, which first flattens each factor to a matrix."""
        return self._apply("mul", attrs, x=x, y=y)

    def matmul(
        self,
        x: Operand,
        y: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.MatmulAttrs],
    ) -> R:
        """`activation(x @ y + bias) + residual`, with the shapes of `numpy.matmul`."""
        return self._apply("matmul", attrs, x=x, y=y, bias=bias, residual=residual)

    def quantize(self, x: Operand, **attrs: Unpack[attributes.QuantizeAttrs]) -> R:
        """`round(x / out_scale) + out_zero_point`, to nearest even and saturating."""
        return self._apply("quantize", attrs, x=x)

    def dequantize(self, x: Operand, **attrs: Unpack[attributes.DequantizeAttrs]) -> R:
        """`(x - x_zero_point) * x_scale`."""
        return self._apply("dequantize", attrs, x=x)

    def reduce_sum(self, x: Operand, **attrs: Unpack[attributes.ReduceSumAttrs]) -> R:
        """The sum over some axes, as `numpy.sum`."""
        return self._apply("reduce_sum", attrs, x=x)

    def reduce_mean(self, x: Operand, **attrs: Unpack[attributes.ReduceMeanAttrs]) -> R:
        """The mean over some axes, as `numpy.mean`."""
        return self._apply("reduce_mean", attrs, x=x)

    def softmax(self, x: Operand, **attrs: Unpack[attributes.SoftmaxAttrs]) -> R:
        """`exp(x) / sum(exp(x))` along an axis."""
        return self._apply("softmax", attrs, x=x)

    def softmax_cross_entropy(
        self, logits: Operand, labels: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """The cross-entropy of `softmax(logits)` against labels, for each example."""
        return self._apply("softmax_cross_entropy", attrs, logits=logits, labels=labels)

    def sigmoid_cross_entropy(
        self, logits: Operand, labels: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """The binary cross-entropy of `sigmoid(logits)` against labels, for each element."""
        return self._apply("sigmoid_cross_entropy", attrs, logits=logits, labels=labels)

    def relu(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`max(x, 0)`."""
        return self._apply("relu", attrs, x=x)

    def gelu(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x * (1 + erf(x / sqrt(2))) / 2`."""
        return self._apply("gelu", attrs, x=x)

    def gelu_tanh(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """GELU's approximation by `tanh`."""
        return self._apply("gelu_tanh", attrs, x=x)

    def tanh(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The hyperbolic tangent."""
        return self._apply("tanh", attrs, x=x)

    def sigmoid(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`1 / (1 + exp(-x))`."""
        return self._apply("sigmoid", attrs, x=x)

    def swish(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x * sigmoid(x)`, also called SiLU."""
        return self._apply("swish", attrs, x=x)

    def exp(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The exponential."""
        return self._apply("exp", attrs, x=x)

    def log(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The natural logarithm."""
        return self._apply("log", attrs, x=x)

    def sqrt(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The square root."""
        return self._apply("sqrt", attrs, x=x)

    def axpy(self, x: Operand, y: Operand, **attrs: Unpack[attributes.AxpyAttrs]) -> R:
        """`alpha * x + y`."""
        return self._apply("axpy", attrs, x=x, y=y)

    def sgd(self, param: Operand, grad: Operand, **attrs: Unpack[attributes.SgdAttrs]) -> R:
        """`param - learning_rate * grad`."""
        return self._apply("sgd", attrs, param=param, grad=grad)

    def sum(self, xs: Sequence[Operand], **attrs: Unpack[attributes.Common]) -> R:
        """The sum of tensors of one shape."""
        return self._apply("sum", attrs, xs=xs)
