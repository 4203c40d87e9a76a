"""Handles on tensors that stay on the server."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_tensor
from ._results import Stamp
from ._values import Tensor
from ._wire import constant_name, to_array

MISSES_COUNT_FOR = 60.0  # seconds
MOST_SENT_UNASKED = 16


@dataclass(slots=True)
class Misses:
    """How many coming calls should attach a constant unasked, because it keeps going missing.

    Under strict round robin, a replica can get a lone caller's first tries but never its retries,
    and so never receive the constant. Attaching it to several calls in a row reaches that replica.
    """

    owed: int = 0
    run: int = 0
    healed_at: float = 0.0

    def note(self, call_started: float) -> None:
        # Callers that miss together, as after a restart, count once.
        if call_started > self.healed_at:
            again = self.healed_at > 0 and call_started - self.healed_at < MISSES_COUNT_FOR
            self.owed = self.run = min(self.run + 1, MOST_SENT_UNASKED) if again else 0
            self.healed_at = time.monotonic()


class Constant:
    """An immutable tensor, which a server keeps under the hash of its content.

    It holds its own copy, so it works with any client, in any process, and is sent to a server
    only when that server lacks it.
    """

    __slots__ = ("_misses", "_ref", "_tensor", "name")

    def __init__(self, value: Any) -> None:
        given = as_tensor(value)
        self._tensor = Tensor(given.dtype, given.shape, memoryview(given.data.tobytes()))
        self.name = constant_name(self._tensor)
        self._ref = {"ref": self.name}
        self._misses = Misses()

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = np.asarray(to_array(self._tensor), dtype)
        return array.copy() if copy else array

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor
        return _unpickle_constant, (tensor.dtype, tensor.shape, tensor.data.obj)

    def __repr__(self) -> str:
        return f"<Constant {self.dtype}{list(self.shape)} {self.name[:19]}>"


def _unpickle_constant(dtype: str, shape: tuple[int, ...], data: bytes) -> Constant:
    return Constant(to_array(Tensor(dtype, shape, memoryview(data))))


class _Client(Protocol):
    """What a variable needs of the client that it came from."""

    def _read(self, variable: Variable) -> Any: ...
    def _read_together(self, variables: Sequence[Variable]) -> list[NDArray[Any]]: ...
    def _assign(self, variable: Variable, value: Any) -> Any: ...
    def _reattach(self, variable: Variable) -> Any: ...
    def delete(self, tensor: Variable) -> Any: ...


class Variable:
    """A named, mutable tensor on the server, from `Client.variable`.

    The handle is tied to one `epoch`, and `version` is the latest that it has seen. If it came
    from an `AsyncClient`, its methods are awaited.
    """

    __slots__ = ("_client", "dtype", "epoch", "name", "shape", "version")

    def __init__(self, client: _Client, description: dict[str, Any]) -> None:
        self._client = client
        self._attach(description)

    def read(self) -> Any:
        """A copy of the current value."""
        return self._client._read(self)

    def assign(self, value: Any) -> Any:
        """Overwrites the value. Lost writes then do not matter, so it also accepts a rollback."""
        return self._client._assign(self, value)

    def reattach(self) -> Any:
        """Accepts the variable as it now is, after `VariableRolledBack`."""
        return self._client._reattach(self)

    def delete(self) -> Any:
        return self._client.delete(self)

    def _attach(self, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self.dtype: str = description["dtype"]
        self.shape: tuple[int, ...] = tuple(description["shape"])
        self.epoch: int = description["epoch"]
        self.version: int = description["version"]

    def _note(self, stamps: dict[str, Stamp]) -> None:
        stamp = stamps.get(self.name)
        if stamp is not None and stamp.epoch == self.epoch:
            self.version = max(self.version, stamp.version)

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} {self.dtype}{list(self.shape)} version {self.version}>"
