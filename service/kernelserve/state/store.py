"""Resident tensors: constants, named by content and evictable, and variables, named and mutable."""

from __future__ import annotations

import math
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.messages import Stamp
from kernelserve.wire import CONSTANT_PREFIX, ITEM_SIZES, Tensor, brief, constant_name

_VARIABLE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_CONSTANT_NAME = re.compile(CONSTANT_PREFIX + "[0-9a-f]{64}")
# What an entry costs beyond its data, so that a flood of tiny tensors is bounded too.
_ENTRY_BYTES = 512


@dataclass(slots=True, eq=False)
class Stored:
    name: str
    dtype: str
    shape: tuple[int, ...]
    resident: _native.Resident

    @property
    def data(self) -> memoryview:
        return memoryview(self.resident)

    def describe(self) -> dict[str, Any]:
        form = {"dtype": self.dtype, "shape": list(self.shape), "bytes": len(self.data)}
        return {"name": self.name, "kind": "constant", **form}


@dataclass(slots=True, eq=False)
class Variable(Stored):
    """A mutable tensor. Its data, moments and version change only under its write lock."""

    epoch: int
    version: int
    deleted: bool = False
    adam: _native.AdamState | None = None

    def stamp(self) -> Stamp:
        return {"epoch": self.epoch, "version": self.version}

    def describe(self) -> dict[str, Any]:
        described = Stored.describe(self) | {"kind": "variable", **self.stamp()}
        if (adam := self.adam) and adam.steps:
            described["adam"] = {"steps": adam.steps, "bytes": _moment_bytes(self)}
        return described


@dataclass(slots=True, eq=False)
class _Upload:
    """An uploaded model, which shares the constants' LRU order."""

    model: Any
    nbytes: int


def is_constant(name: str) -> bool:
    return name.startswith(CONSTANT_PREFIX)


def not_found(*names: str) -> ServiceError:
    how = "Send it again." if is_constant(names[0]) else "Create it with PUT /v1/tensors/{name}."
    more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
    message = f"no tensor is named {names[0]!r}{more}. {how}"
    return ServiceError("tensor_not_found", message, names=list(names))


class Store:
    """Constants, variables and uploads, within one limit on their bytes.

    Any thread may call it. Whoever changes a variable must hold the write lock on its name.
    """

    def __init__(self, max_bytes: int, *, holds_variables: bool) -> None:
        self.writes = 0  # to variables, so that a checkpoint can tell whether it is needed
        self.max_bytes = max_bytes
        self._holds_variables = holds_variables
        # Least recently used first. An upload's key is its name in a tuple.
        self._constants: OrderedDict[str | tuple[str], Any] = OrderedDict()
        self._variables: dict[str, Variable] = {}
        self._constant_bytes = self._variable_bytes = self._evictions = self._last_epoch = 0
        self._lock = threading.Lock()

    def find(self, name: str) -> Stored | None:
        with self._lock:
            if constant := self._constants.get(name):
                self._constants.move_to_end(name)
                return cast(Stored, constant)
            variable = self._variables.get(name)
        if variable is None:
            self.check_name(name)
        return variable

    def get(self, name: str) -> Stored:
        if stored := self.find(name):
            return stored
        raise not_found(name)

    def check_name(self, name: str) -> None:
        if not (_CONSTANT_NAME if is_constant(name) else _VARIABLE_NAME).fullmatch(name):
            raise ServiceError(
                "invalid_name",
                f"{brief(name)} is not a tensor name. A constant's is sha256: and 64 lower-case "
                "hex digits. A variable's is up to 128 letters, digits, '_', '.' and '-', and "
                "starts with neither of the last two.",
            )
        if not is_constant(name):
            self.require_variables()

    def require_variables(self) -> None:
        if not self._holds_variables:
            raise ServiceError(
                "variables_elsewhere",
                "this replica holds no variables. Send the header Kernelserve-State: 1, so that "
                "the proxy takes the call to the one that does.",
            )

    def add_constant(self, tensor: Tensor, claimed: str | None) -> tuple[Stored, bool]:
        """Stores the tensor. Returns its constant, and whether that is new."""
        stored = self.constant_for(tensor, claimed)
        return stored, self.keep(stored)

    def constant_for(self, tensor: Tensor, claimed: str | None) -> Stored:
        """The constant with this content. A new one is not in the store until it is kept."""
        name = constant_name(tensor)
        if claimed not in (None, name):
            raise ServiceError(
                "hash_mismatch",
                f"this {tensor.dtype} {list(tensor.shape)} tensor is {name}, not {brief(claimed)}. "
                "The hash covers a prefix such as 'float32:2,3:', then the data.",
            )
        if known := self.find(name):
            return known
        return Stored(name, tensor.dtype, tensor.shape, _native.Resident(tensor.data, False))

    def keep(self, constant: Stored) -> bool:
        """Stores the constant, and says whether it is new."""
        return self._keep(constant.name, constant)

    def keep_upload(self, name: str, model: object, nbytes: int) -> None:
        self._keep((name,), _Upload(model, nbytes))

    def make_room(self, nbytes: int) -> None:
        """Evicts until this much is free, for a model that is being loaded."""
        with self._lock:
            self._make_room(nbytes, "the model")

    def resize_upload(self, name: str, nbytes: int) -> None:
        """Counts an upload at a new size. For one that is not stored yet, it only makes room."""
        with self._lock:
            upload = self._constants.get((name,))
            if upload:
                self._constants.move_to_end((name,))
            self._check_fits(nbytes + _ENTRY_BYTES, "the model")
            self._make_room(nbytes - upload.nbytes if upload else nbytes + _ENTRY_BYTES)
            if upload:
                self._constant_bytes += nbytes - upload.nbytes
                upload.nbytes = nbytes

    def find_upload(self, name: str) -> Any:
        with self._lock:
            if upload := self._constants.get((name,)):
                self._constants.move_to_end((name,))
            return upload and upload.model

    def uploads(self) -> list[Any]:
        """The most recently used first. Listing them is not a use."""
        with self._lock:
            kept = reversed(self._constants.values())
            return [each.model for each in kept if isinstance(each, _Upload)]

    def delete_upload(self, name: str) -> None:
        with self._lock:
            if upload := self._constants.pop((name,), None):
                self._constant_bytes -= _cost(upload)

    def assign(self, name: str, tensor: Tensor, *, if_absent: bool) -> tuple[Variable, bool]:
        """Creates or overwrites a variable, which keeps its moments. Says whether it is new."""
        variable = self._variables.get(name)
        if variable is None:
            return self.add_variable(name, tensor, self.new_epoch(), 1), True
        if (variable.dtype, variable.shape) != (tensor.dtype, tensor.shape):
            raise ServiceError(
                "variable_conflict",
                f"the variable {name!r} is {variable.dtype} {list(variable.shape)}, but this "
                f"tensor is {tensor.dtype} {list(tensor.shape)}. To change either, delete it.",
            )
        if not if_absent:
            variable.resident = _native.Resident(tensor.data, True)
            _native.set_adam_state(variable.resident, variable.adam)
            self.note_write(variable)
        return variable, False

    def add_variable(self, name: str, tensor: Tensor, epoch: int, version: int) -> Variable:
        resident = _native.Resident(tensor.data, True)
        variable = Variable(name, tensor.dtype, tensor.shape, resident, epoch, version)
        with self._lock:
            self._make_room(_cost(variable))
            self._variables[name] = variable
            self._variable_bytes += _cost(variable)
            self.writes += 1
        return variable

    def add_moments(self, variables: Iterable[Variable]) -> None:
        """Gives Adam's moments to all the variables, or to none."""
        try:
            states = {each: _native.AdamState(math.prod(each.shape)) for each in variables}
        except MemoryError:
            message = "the server has too little memory for Adam's moments"
            raise ServiceError("too_large", message) from None
        needed = sum(map(_moment_bytes, states))
        with self._lock:
            self._make_room(needed, "keeping Adam's moments")
            self._variable_bytes += needed
            for variable, state in states.items():
                _set_adam(variable, state)

    @contextmanager
    def training(self, variables: Iterable[Variable]) -> Iterator[None]:
        """Wraps a step of Adam. Moments that it adds are removed if the step is not applied."""
        if new := [each for each in variables if each.adam is None]:
            self.add_moments(new)
        try:
            yield
        finally:
            for variable in new:
                if variable.adam and not variable.adam.steps:
                    with self._lock:
                        _set_adam(variable, None)
                        self._variable_bytes -= _moment_bytes(variable)

    def resize(self, max_bytes: int) -> None:
        """Sets the limit and evicts down to it. Variables stay, even if they no longer fit."""
        with self._lock:
            self.max_bytes = max(max_bytes, self._variable_bytes)
            self._make_room(0)

    def note_write(self, variable: Variable) -> None:
        with self._lock:
            variable.version += 1
            self.writes += 1

    def new_epoch(self, after: int = 0) -> int:
        """An epoch from the clock, since no record of the last one may have survived."""
        with self._lock:
            self._last_epoch = max(time.time_ns() // 1000, self._last_epoch + 1, after + 1)
            return self._last_epoch

    def delete(self, name: str) -> None:
        with self._lock:
            if variable := self._variables.pop(name, None):
                variable.deleted = True
                self._variable_bytes -= _cost(variable)
                self.writes += 1
            elif constant := self._constants.pop(name, None):
                self._constant_bytes -= _cost(constant)
            else:
                raise not_found(name)

    def variables(self) -> list[Variable]:
        with self._lock:
            return list(self._variables.values())

    def listed(self, name: str | None) -> list[Stored]:
        """Every tensor, or only the one with this name. It does not count as a use."""
        with self._lock:
            if name is None:
                return [*self._variables.values(), *self._tensor_constants()]
            stored = self._variables.get(name) or self._constants.get(name)
        return [stored] if stored else []

    def stats(self) -> dict[str, int]:
        with self._lock:
            return {
                "constants": len(self._tensor_constants()),
                "variables": len(self._variables),
                "bytes": self._constant_bytes + self._variable_bytes,
                "max_bytes": self.max_bytes,
                "bytes_for_constants": self.max_bytes - self._variable_bytes,
                "evictions": self._evictions,
            }

    def _tensor_constants(self) -> list[Stored]:
        return [each for each in self._constants.values() if type(each) is Stored]

    def _keep(self, key: str | tuple[str], entry: Stored | _Upload) -> bool:
        with self._lock:
            if key in self._constants:
                return False
            self._make_room(_cost(entry))
            self._constants[key] = entry
            self._constant_bytes += _cost(entry)
            return True

    def _check_fits(self, needed: int, what: str) -> None:
        free = self.max_bytes - self._variable_bytes
        if needed > free:
            raise ServiceError(
                "store_full",
                f"{what} needs {needed:,} bytes, but variables leave {free:,} of the store's "
                f"{self.max_bytes:,} (max_store_bytes). Delete some, or raise the limit.",
            )

    def _make_room(self, needed: int, what: str = "this") -> None:
        self._check_fits(needed, what)
        while self._constant_bytes > self.max_bytes - self._variable_bytes - needed:
            self._constant_bytes -= _cost(self._constants.popitem(last=False)[1])
            self._evictions += 1


def _set_adam(variable: Variable, state: _native.AdamState | None) -> None:
    variable.adam = state
    _native.set_adam_state(variable.resident, state)


def _moment_bytes(variable: Variable) -> int:
    return 2 * ITEM_SIZES["float32"] * math.prod(variable.shape)


def _cost(entry: Stored | _Upload) -> int:
    if isinstance(entry, _Upload):
        return entry.nbytes + _ENTRY_BYTES
    moments = _moment_bytes(entry) if isinstance(entry, Variable) and entry.adam else 0
    return len(entry.data) + moments + _ENTRY_BYTES
