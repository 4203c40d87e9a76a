"""The values that a program is written with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, repr=False)
class Symbol:
    """An input of a program, or a result of one of its steps.

    An operator method's symbol stands for the step's `out`. Its attributes are the step's outputs
    by name, like those of a `Result`.
    """

    _program: object
    _source: str | int  # an input's name, or a step's index
    _output: str | None = None

    def __getattr__(self, output: str) -> Symbol:
        if output.startswith("_") or isinstance(self._source, str) or self._output:
            raise AttributeError(f"a symbolic value has no attribute {output!r}")
        return Symbol(self._program, self._source, output)

    def __getitem__(self, output: str) -> Symbol:
        if not isinstance(output, str):
            raise TypeError("a symbolic value cannot be indexed; use the slice operator")
        if isinstance(self._source, str) or self._output:
            return self.__getattr__(output)
        return Symbol(self._program, self._source, output)

    def __repr__(self) -> str:
        if isinstance(self._source, str):
            return f"<Symbol input {self._source!r}>"
        return f"<Symbol {self._output or 'out'!r} of step {self._source}>"
