"""LSTM, GRU and RNN, as one of our layers for each direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from kernelserve.ir import sizes
from kernelserve.ir.formula import apply

from ..builder import Builder
from ..errors import require
from ..terms import Term

_Activation: TypeAlias = Literal["Sigmoid", "Tanh", "Relu", "sigmoid", "tanh", "relu"]


class Options(TypedDict, total=False):
    activations: list[_Activation]
    direction: Literal["forward", "reverse", "bidirectional"]
    hidden_size: int
    layout: Literal[0, 1]


class _Layer:
    """What the three converters have in common."""

    def __init__(
        self, b: Builder, x: Term, weights: Sequence[Term | None], options: Options
    ) -> None:
        direction = options.get("direction", "forward")
        self._b, self._x, self._options = b, x, options
        self._reversed = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
        self._layout = options.get("layout", 0)
        self.directions = range(len(self._reversed))
        require(x.dtype != "float64", "there is no float64 kernel for it. Use float32.")
        require(x.rank == 3, "its input must have three dimensions, but is {}", x)
        for each in filter(None, weights):
            require(
                not sizes.differ(each.shape[0], len(self.directions)),
                "{} is not {}",
                each,
                direction,
            )

    def arguments(
        self, index: int, weight_x: Term, weight_h: Term, roles: Sequence[str]
    ) -> dict[str, Any]:
        b, names = self._b, self._options.get("activations", [])
        units = self._options.get("hidden_size", weight_h.shape[-1])
        require(
            not sizes.differ(units, weight_h.shape[-1]), "hidden_size does not fit {}", weight_h
        )
        own = names[index * len(roles) : (index + 1) * len(roles)]
        return {
            "x": self._x,
            "weight_x": b.transpose(b.pick(weight_x, 0, index), (1, 0)),
            "weight_h": b.transpose(b.pick(weight_h, 0, index), (1, 0)),
            "reverse": self._reversed[index],
            "batch_first": bool(self._layout),
            **{f"{r}_activation": name.lower() for r, name in zip(roles, own, strict=bool(names))},
        }

    def biases(self, index: int, bias: Term) -> list[Term]:
        """One direction's biases for x and for h."""
        halves = self._b.reshape(self._b.pick(bias, 0, index), (2, -1))
        return [self._b.pick(halves, 0, half) for half in (0, 1)]

    def state(self, index: int, initial: Term | None) -> Term | None:
        return initial and self._b.pick(initial, self._layout, index)

    def joined(self, results: Sequence[Sequence[Term]]) -> list[Term]:
        every_step, *finals = zip(*results, strict=True)
        axis = self._layout
        return [self._stack(every_step, axis + 1), *(self._stack(each, axis) for each in finals)]

    def _stack(self, xs: Sequence[Term], axis: int) -> Term:
        parts = [self._b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs]
        return self._b.cast(self._b.concat(parts, axis), self._x.dtype)


def LSTM(
    b: Builder,
    x: Term,
    weight_x: Term,
    weight_h: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    h0: Term | None = None,
    c0: Term | None = None,
    peepholes: Term | None = None,
    *,
    input_forget: Literal[0] = 0,
    **options: Unpack[Options],
) -> list[Term]:
    """The activations Sigmoid, Tanh and Relu. No `clip`, `input_forget` or float64."""
    layer, results = _Layer(b, x, [weight_x, weight_h, bias, peepholes], options), []
    for index in layer.directions:
        arguments = layer.arguments(index, weight_x, weight_h, ("gate", "candidate", "cell"))
        if bias:
            arguments["bias"] = b.compute(apply("add", *layer.biases(index, bias)), "float32")
        if peepholes:
            gates = b.reshape(b.pick(peepholes, 0, index), (3, -1))
            arguments["peepholes"] = b.concat([b.pick(gates, 0, "iof".index(g)) for g in "ifo"], 0)
        states = {"h0": layer.state(index, h0), "c0": layer.state(index, c0), "lengths": lengths}
        outputs = ["hidden", "h_n", "c_n"]
        results.append(b.emit_all("lstm", outputs, **arguments, **states, gate_order="iofc"))
    return layer.joined(results)


def GRU(
    b: Builder,
    x: Term,
    weight_x: Term,
    weight_h: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    h0: Term | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Unpack[Options],
) -> list[Term]:
    """The activations Sigmoid, Tanh and Relu. No `clip` or float64."""
    layer, results = _Layer(b, x, [weight_x, weight_h, bias], options), []
    for index in layer.directions:
        arguments = layer.arguments(index, weight_x, weight_h, ("gate", "candidate"))
        if bias:
            arguments["bias"], arguments["bias_h"] = layer.biases(index, bias)
        arguments |= {"gate_order": "zrn", "linear_before_reset": bool(linear_before_reset)}
        states = {"h0": layer.state(index, h0), "lengths": lengths}
        results.append(b.emit_all("gru", ["hidden", "h_n"], **arguments, **states))
    return layer.joined(results)


def RNN(
    b: Builder,
    x: Term,
    weight_x: Term,
    weight_h: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    h0: Term | None = None,
    **options: Unpack[Options],
) -> list[Term]:
    """The activations Sigmoid, Tanh and Relu. No `clip` or float64."""

    def after_gates(part: Term, update: int = 0, reset: int = 0) -> Term:
        gates = [b.broadcast(b.literal(each, part.dtype), part.shape) for each in (update, reset)]
        return b.concat([*gates, part], 1)

    # It is a GRU whose update gate is always relu(0), and whose reset gate is relu(1).
    directions, units, _ = weight_h.shape
    bias = bias or b.broadcast(b.literal(0, x.dtype), (directions, 2 * units))
    of_x, of_h = b.slice(bias, 1, 0, units), b.slice(bias, 1, units, bias.shape[1])
    bias = b.concat([after_gates(of_x, reset=1), after_gates(of_h)], 1)
    own = options.get("activations") or ["Tanh", "Tanh"]
    options["activations"] = [name for each in own for name in ("Relu", each)]
    weights = after_gates(weight_x), after_gates(weight_h)
    return GRU(b, x, *weights, bias, lengths, h0, linear_before_reset=1, **options)
