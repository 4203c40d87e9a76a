"""A typed method for each operator, shared by both clients and by programs.

Inputs are parameters. Attributes are keywords, typed in `_attributes`; only those that the caller
gives are sent, so the defaults live in one place, the server.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from . import _attributes as attributes
from ._attributes import Common, Elementwise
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

    def _apply(self, op: str, options: Any, **inputs: Operand | None) -> R:
        return self.call(op, inputs, options, options.pop("outputs", None))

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
        **attrs: Unpack[attributes.Lstm],
    ) -> R:
        """One layer in one direction. Gives hidden, h_n, c_n and, on request, cell."""
        weights = {"weight_x": weight_x, "weight_h": weight_h, "bias": bias, "peepholes": peepholes}
        return self._apply("lstm", attrs, x=x, **weights, h0=h0, c0=c0, lengths=lengths)

    def mul(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Mul]) -> R:
        """PaddlePaddle's matrix product, which first flattens x and y to two dimensions."""
        return self._apply("mul", attrs, x=x, y=y)

    def matmul(
        self,
        x: Operand,
        y: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.Matmul],
    ) -> R:
        """activation(x @ y + bias) + residual, by the rules of `numpy.matmul`."""
        return self._apply("matmul", attrs, x=x, y=y, bias=bias, residual=residual)

    def add(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(x + y), broadcast."""
        return self._apply("add", attrs, x=x, y=y)

    def subtract(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(x - y), broadcast."""
        return self._apply("subtract", attrs, x=x, y=y)

    def multiply(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(x * y), broadcast."""
        return self._apply("multiply", attrs, x=x, y=y)

    def divide(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(x / y), broadcast."""
        return self._apply("divide", attrs, x=x, y=y)

    def maximum(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(the greater of x and y), broadcast."""
        return self._apply("maximum", attrs, x=x, y=y)

    def minimum(self, x: Operand, y: Operand, **attrs: Unpack[Elementwise]) -> R:
        """activation(the lesser of x and y), broadcast."""
        return self._apply("minimum", attrs, x=x, y=y)

    def layer_norm(
        self,
        x: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.LayerNorm],
    ) -> R:
        """Normalises `axis` and all later ones. Gives out and, on request, mean and variance."""
        return self._apply("layer_norm", attrs, x=x, scale=scale, bias=bias)

    def axpy(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Axpy]) -> R:
        """alpha * x + y. x may be sparse rows; `in_place` updates the variable y."""
        return self._apply("axpy", attrs, x=x, y=y)

    def sum(self, xs: Sequence[Operand], **attrs: Unpack[Common]) -> R:
        """The sum of a list. It is sparse rows if every entry is."""
        return self._apply("sum", attrs, xs=xs)

    def sgd(self, param: Operand, grad: Operand, **attrs: Unpack[attributes.Sgd]) -> R:
        """param - learning_rate * grad. `in_place` updates the variable param."""
        return self._apply("sgd", attrs, param=param, grad=grad)

    def embedding(self, table: Operand, ids: Operand, **attrs: Unpack[Common]) -> R:
        """The rows of table that ids name."""
        return self._apply("embedding", attrs, table=table, ids=ids)

    def relu(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """max(x, 0)."""
        return self._apply("relu", attrs, x=x)

    def gelu(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """GELU, exactly, through erf."""
        return self._apply("gelu", attrs, x=x)

    def gelu_tanh(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """GELU, by its tanh approximation."""
        return self._apply("gelu_tanh", attrs, x=x)

    def tanh(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """The hyperbolic tangent."""
        return self._apply("tanh", attrs, x=x)

    def sigmoid(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """1 / (1 + exp(-x))."""
        return self._apply("sigmoid", attrs, x=x)

    def swish(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """x * sigmoid(x)."""
        return self._apply("swish", attrs, x=x)

    def exp(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """e to the power x."""
        return self._apply("exp", attrs, x=x)

    def log(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """The natural logarithm."""
        return self._apply("log", attrs, x=x)

    def sqrt(self, x: Operand, **attrs: Unpack[Common]) -> R:
        """The square root."""
        return self._apply("sqrt", attrs, x=x)

    def softmax(self, x: Operand, **attrs: Unpack[attributes.Axis]) -> R:
        """exp(x), scaled to add up to 1 along `axis`, by default the last."""
        return self._apply("softmax", attrs, x=x)

    def softmax_cross_entropy(self, logits: Operand, labels: Operand, **attrs: Unpack[Common]) -> R:
        """A loss for each example. labels are class ids, or probabilities shaped like logits."""
        return self._apply("softmax_cross_entropy", attrs, logits=logits, labels=labels)

    def sigmoid_cross_entropy(self, logits: Operand, labels: Operand, **attrs: Unpack[Common]) -> R:
        """A loss for each element."""
        return self._apply("sigmoid_cross_entropy", attrs, logits=logits, labels=labels)

    def reduce_sum(self, x: Operand, **attrs: Unpack[attributes.Reduce]) -> R:
        """The sum over `axis`, by default over all."""
        return self._apply("reduce_sum", attrs, x=x)

    def reduce_mean(self, x: Operand, **attrs: Unpack[attributes.Reduce]) -> R:
        """The mean over `axis`, by default over all."""
        return self._apply("reduce_mean", attrs, x=x)

    def reshape(self, x: Operand, **attrs: Unpack[attributes.Reshape]) -> R:
        """The same elements in `shape`, which may hold dimension names and one -1."""
        return self._apply("reshape", attrs, x=x)

    def transpose(self, x: Operand, **attrs: Unpack[attributes.Transpose]) -> R:
        """The dimensions in the order `axes`, by default reversed."""
        return self._apply("transpose", attrs, x=x)

    def slice(self, x: Operand, **attrs: Unpack[attributes.Slice]) -> R:
        """x[start:end:step] along each of `axes`."""
        return self._apply("slice", attrs, x=x)

    def concat(self, xs: Sequence[Operand], **attrs: Unpack[attributes.Axis]) -> R:
        """The entries joined along `axis`, by default the first."""
        return self._apply("concat", attrs, xs=xs)

    def cast(self, x: Operand, **attrs: Unpack[attributes.Cast]) -> R:
        """x as `dtype`."""
        return self._apply("cast", attrs, x=x)

    def quantize(self, x: Operand, **attrs: Unpack[attributes.Quantize]) -> R:
        """x / out_scale + out_zero_point, rounded and saturated to 8 bits."""
        return self._apply("quantize", attrs, x=x)

    def dequantize(self, x: Operand, **attrs: Unpack[attributes.Dequantize]) -> R:
        """(x - x_zero_point) * x_scale, as float32."""
        return self._apply("dequantize", attrs, x=x)
