"""The numbers that a conversion needs from tensors that only a run can compute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from kernelserve.ir import sizes
from kernelserve.ir.graph import Value
from kernelserve.ir.sizes import NeedsSizes, Size

# A count is never negative. A size may be, as a slice's end is. A number decides the very graph.
Kind: TypeAlias = Literal["count", "size", "number"]
# What the next part's graph takes from a reading: the sign of a size, or else its value.
Finding: TypeAlias = Literal["+", "-"] | float

_PREFIX = "computed#"
_LARGEST = 1 << 31  # beyond this, a size stands for "to the end"


class Unmeasured(NeedsSizes):
    """A step has to wait until the part of the model before it has run."""


class Element(NamedTuple):
    value: Value
    place: int


class Reading(NamedTuple):
    """One number to read from a part's results."""

    found_in: Element
    stands_for: Element  # where it first came from, so that its copies are read only once
    kind: Kind
    dimension: str  # its name from then on, if the next graph serves any value

    def finding(self, number: Any) -> tuple[Finding, int]:
        """What the next graph depends on, and the size of the dimension."""
        if self.kind == "count":
            return "+", number
        if self.kind == "number" or number == -1 or abs(number) >= _LARGEST:
            return number, 0
        return ("+", number) if number >= 0 else ("-", -2 - number)


class Measures:
    """What earlier parts have shown, and the readings that the part in hand is to give.

    While a model loads there is no run, so it `guesses` that sizes are not negative, and goes on.
    """

    def __init__(self, *, guesses: bool) -> None:
        self.readings: dict[tuple[Element, Kind], Reading] = {}
        self.dims: Mapping[str, int] | None = None  # if the conversion is for these sizes alone
        self.has_counted = False  # whether the last step's results have a size that is yet unread
        self._guesses = guesses
        self._known: dict[tuple[Element, Kind], Any] = {}

    def after(self, findings: Sequence[Finding], dims: Mapping[str, int] | None) -> Measures:
        """For the next part, given a finding for each of the readings."""
        later = copy(self)
        later.readings, later.dims, later._known = {}, dims, dict(self._known)
        for (key, reading), finding in zip(self.readings.items(), findings, strict=True):
            size = sizes.named(reading.dimension)
            later._known[key] = size if finding == "+" else -2 - size if finding == "-" else finding
        return later

    def count(self, count: Value, of: Value) -> Size:
        """A new dimension, which the step may use at once. Each tensor is counted only once."""
        key: tuple[Element, Kind] = Element(of, 0), "count"
        if (known := self._known.get(key)) is not None:
            return cast("Size", self.fixed(known))
        self.has_counted = True
        return sizes.named(self._ask(Element(count, 0), *key).dimension)

    def read(self, value: Value, elements: Sequence[Any], kind: Kind) -> list[Any]:
        """`elements` are the value's: a number, a size, or the Element that each copies."""
        if self._guesses and kind == "number":
            raise NeedsSizes
        results, is_complete = [], True
        for place, each in enumerate(elements):
            if isinstance(each, sizes.Symbolic) and kind == "number" and self.dims is None:
                raise NeedsSizes
            if isinstance(each, Element) and (each, kind) in self._known:
                each = self._known[each, kind]
            elif isinstance(each, Element):
                results.append(sizes.named(self._ask(Element(value, place), each, kind).dimension))
                is_complete = False
                continue
            results.append(self.fixed(each))
        if not is_complete and not self._guesses:
            raise Unmeasured
        return results

    def fixed(self, size: Any) -> Any:
        """The size's value, if the conversion is for one set of sizes."""
        if self.dims is not None and isinstance(size, sizes.Symbolic) and sizes.can_evaluate(size):
            return sizes.evaluate(size, self.dims)
        return size

    def is_read(self, size: Size) -> bool:
        """Whether the size is just a number that was read from a tensor, and no count."""
        return any(kind == "size" and size == each for (_, kind), each in self._known.items())

    def _ask(self, found_in: Element, stands_for: Element, kind: Kind) -> Reading:
        name = f"{_PREFIX}{len(self._known) + len(self.readings)}"
        reading = Reading(found_in, stands_for, kind, name)
        return self.readings.setdefault((stands_for, kind), reading)


def is_computed(size: Size) -> bool:
    return any(name.startswith(_PREFIX) for name in sizes.names_in(size))
