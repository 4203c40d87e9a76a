"""The values that a program is written with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ._subscripts import read_subscript

_Arithmetic = Callable[["Symbol", Any], "Symbol"]


class _Recorder(Protocol):
    """What a symbol needs of its program."""

    def call(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None
    ) -> Symbol: ...


def _both_ways(op: str) -> tuple[_Arithmetic, _Arithmetic]:
    def forward(self: Symbol, other: Any) -> Symbol:
        return self._program.call(op, {"x": self, "y": other})

    def reflected(self: Symbol, other: Any) -> Symbol:
        return self._program.call(op, {"x": other, "y": self})

    return forward, reflected


@dataclass(frozen=True, slots=True, repr=False)
class Symbol:
    """An input of a program, or a result of one of its steps.

    `+ - * / @ **`, negation and indexing add steps, with NumPy's meaning. An operator method's
    symbol stands for the step's `out`. Its attributes are the step's outputs by name, like those
    of a `Result`.
    """

    _program: _Recorder
    _source: str | int  # an input's name, or a step's index
    _output: str | None = None

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __pow__, __rpow__ = _both_ways("pow")

    # An array on the left then leaves the work to us, instead of adding a step for each element.
    __array_ufunc__ = None
    __iter__ = None  # or Python would try symbol[0], symbol[1], ... for ever

    def __neg__(self) -> Symbol:
        return self * -1

    def __getattr__(self, output: str) -> Symbol:
        if output.startswith("_") or isinstance(self._source, str) or self._output:
            raise AttributeError(f"a symbolic value has no attribute {output!r}")
        return Symbol(self._program, self._source, output)

    def __getitem__(self, key: Any) -> Symbol:
        if not isinstance(key, str):
            return self._indexed(key)
        if isinstance(self._source, str) or self._output:
            return self.__getattr__(key)
        return Symbol(self._program, self._source, key)

    def _indexed(self, key: Any) -> Symbol:
        window, picks = read_subscript(key)
        result = self._program.call("slice", {"x": self}, window) if window else self
        if picks:
            return self._program.call(
                "gather", {"x": result, "indices": picks.indices}, {"axis": picks.axis}
            )
        return result

    def __repr__(self) -> str:
        if isinstance(self._source, str):
            return f"<Symbol input {self._source!r}>"
        return f"<Symbol {self._output or 'out'!r} of step {self._source}>"
