"""NumPy's indexing as a `slice` and a `gather`, for a tensor whose rank only the server knows."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

END = 1 << 62  # past the end of any axis


class Picks(NamedTuple):
    indices: Any
    axis: int  # of the slice's result


def read_subscript(key: Any) -> tuple[dict[str, list[Any]], Picks | None]:
    """The slice's attributes, which are empty if it would do nothing, and what to gather."""
    entries = [_entry(each) for each in (key if isinstance(key, tuple) else (key,))]
    _check_together(entries)
    at = next((i for i, each in enumerate(entries) if each is ...), len(entries))
    front, back = entries[:at], entries[at + 1 :]
    # What follows the ellipsis is counted from the last axis, of the source and of the result.
    axis, place = 0, 0
    window: dict[str, list[Any]] = {"starts": [], "ends": [], "axes": [], "steps": []}
    picks = None
    for entry in (*front, ..., *back):
        if entry is ...:
            axis = -sum(each is not None for each in back)
            place = -sum(type(each) is not int for each in back)
            continue
        if entry is None:
            window.setdefault("unsqueeze", []).append(place)
        else:
            for name, value in zip(("starts", "ends", "steps"), _bounds(entry), strict=True):
                window[name].append(value)
            window["axes"].append(axis)
            if type(entry) is int:
                window.setdefault("squeeze", []).append(axis)
            elif _is_array(entry):
                picks = Picks(entry, place)
            axis += 1
        place += type(entry) is not int

    # The gather's own axis then shows as well as a slice would whether x has enough of them.
    is_whole = all(each is ... or _is_array(each) or _is_colon(each) for each in entries)
    if is_whole and picks and not (front and back) and picks.indices is (front or back[::-1])[-1]:
        return {}, picks
    if set(window["steps"]) <= {1}:
        del window["steps"]
    return window, picks


def written(window: dict[str, Any]) -> str | None:
    """The subscript that gives a slice's attributes, or None if there is none."""
    axes, starts, ends = window.get("axes"), window.get("starts"), window.get("ends")
    if not (isinstance(axes, list) and isinstance(starts, list) and isinstance(ends, list)):
        return None
    try:
        steps = window.get("steps", [1] * len(axes))
        sides: tuple[list[Any], list[Any]] = [], []
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            first, last = _open_bounds(step)
            span = slice(None if start == first else start, None if end == last else end, step)
            sides[axis < 0].append(start if axis in window.get("squeeze", ()) else span)
        front, back = sides[0], sides[1][::-1]
        for place in sorted(window.get("unsqueeze", ()), key=abs):
            side, before = (front, place) if place >= 0 else (back, -1 - place)
            kept = [i + 1 for i, each in enumerate(side) if type(each) is not int]
            side.insert([0, *kept][before], None)
        key = (*front, ..., *back[::-1]) if back or not front else tuple(front)
        return ", ".join(map(_spelled, key)) if read_subscript(key) == (window, None) else None
    except (TypeError, ValueError, IndexError):
        return None


def _spelled(entry: Any) -> str:
    if not isinstance(entry, slice):
        return "..." if entry is ... else repr(entry)
    parts = (entry.start, entry.stop, *([] if entry.step == 1 else [entry.step]))
    return ":".join("" if part is None else repr(part) for part in parts)


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if _is_mask(entry):
        raise TypeError("a mask would make the shape depend on the data; use where() instead")
    if isinstance(entry, int | np.integer):
        return int(entry)
    if isinstance(entry, float | np.floating | str):
        raise TypeError(
            f"an index is an integer, a slice, None, ... or an array of integers, not {entry!r}"
        )
    return entry


def _is_mask(entry: Any) -> bool:
    if isinstance(entry, bool | list | tuple):
        entry = np.asarray(entry)
    # Asked of the type, since a symbol takes any attribute for the name of an output.
    return hasattr(type(entry), "dtype") and str(entry.dtype).endswith("bool")


def _check_together(entries: list[Any]) -> None:
    if sum(each is ... for each in entries) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    arrays = sum(map(_is_array, entries))
    if arrays > 1:
        raise IndexError("a symbolic value takes one array of indices at a time")
    places = [i for i, each in enumerate(entries) if type(each) is int or _is_array(each)]
    if arrays and places[-1] - places[0] >= len(places):
        raise IndexError(
            "NumPy moves an array of indices to the front if an integer stands apart from it. "
            "Index twice instead, as in x[0][:, ids]."
        )


def _is_array(entry: Any) -> bool:
    return not (entry is None or entry is ... or isinstance(entry, int | slice))


def _is_colon(entry: Any) -> bool:
    return isinstance(entry, slice) and _bounds(entry) == (0, END, 1)


def _bounds(entry: Any) -> tuple[int | str, int | str, int]:
    if type(entry) is int:
        return _bound(entry, 0), _bound(entry + 1 or None, END), 1
    if not isinstance(entry, slice):
        return 0, END, 1
    if not (step := 1 if entry.step is None else _clamped(entry.step)):
        raise ValueError("a slice's step cannot be zero")
    first, last = _open_bounds(step)
    return _bound(entry.start, first), _bound(entry.stop, last), step


def _open_bounds(step: int) -> tuple[int, int]:
    return (0, END) if step > 0 else (-1, -END)


def _bound(given: Any, default: int) -> int | str:
    """A slice's start or end. A string is arithmetic on the names of dimensions."""
    return default if given is None else given if isinstance(given, str) else _clamped(given)


def _clamped(number: Any) -> int:
    try:
        return max(-END, min(operator.index(number), END))
    except TypeError:
        message = f'a slice takes integers, and bounds such as "seq-1", but not {number!r}'
        raise TypeError(message) from None
