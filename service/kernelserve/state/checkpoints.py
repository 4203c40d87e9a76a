"""The data folder: one checkpoint of all variables, which is only ever replaced by a whole one.

docs/architecture.md describes the format.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats.tensor_files import TensorFileError, read_tensors, write_tensors
from kernelserve.wire import Tensor

_LATEST_VERSION = 3

# safetensors keeps one key for itself. No variable's name has a slash.
_ESCAPED_NAMES = {"__metadata__": "/__metadata__"}
_OVERFLOW = "/overflow"
_MOMENTS = ("{}/first_moment", "{}/second_moment")
# safetensors refuses a header of 100 MB. Idempotency records take under half of that.
_HEADER_BYTES_FOR_VARIABLES = 50_000_000


class SavedAdam(NamedTuple):
    """The moments are float32, and shaped like their variable."""

    steps: int
    first: memoryview
    second: memoryview


@dataclass(slots=True)
class SavedVariable:
    tensor: Tensor
    epoch: int
    version: int
    adam: SavedAdam | None = None


@dataclass(slots=True)
class Snapshot:
    """All variables at one moment, and the idempotency records of the writes that they hold."""

    variables: dict[str, SavedVariable] = field(default_factory=dict)
    applied: dict[str, Any] | list[Any] = field(default_factory=list)  # a list in format 1


class CheckpointFolder:
    """A data folder, held by this process until `close`. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._checkpoint = path / "variables.safetensors"
        self._clean_mark = path / "clean-shutdown"
        # A folder, since safetensors makes temporary files of its own next to its target.
        self._unfinished = path / ".unfinished"
        # The checksum of the file on disk, or None if that file may lack some writes.
        self._current: str | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            self._lock = (path / ".lock").open("ab")
        except OSError as error:
            raise StartupError(
                f"{path} must be a folder that this user can write to: {_cause(error)}"
            ) from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            held = isinstance(error, BlockingIOError)
            cause = "is in use by another server" if held else f"cannot be locked: {_cause(error)}"
            raise StartupError(f"{path} {cause}") from error

    def restore(self) -> tuple[Snapshot, bool]:
        """The last checkpoint, and whether it holds every write of the process that made it."""
        try:
            snapshot, checksum = self._read()
            clean = self._take_clean_mark() == checksum.encode()
        except OSError as error:
            place = error.filename or self._checkpoint
            raise StartupError(f"cannot restore from {place}: {_cause(error)}") from error
        shutil.rmtree(self._unfinished, ignore_errors=True)
        self._current = checksum if clean else None
        return snapshot, clean

    def written_at(self) -> float | None:
        """When the checkpoint was written, if there is one."""
        return self._checkpoint.stat().st_mtime if self._checkpoint.exists() else None

    def write(self, snapshot: Snapshot) -> int:
        """Replaces the checkpoint durably, and returns its size. Blocks."""
        self._current = None
        tensors, metadata = _encode(snapshot)
        draft = self._unfinished / "checkpoint.tmp"
        try:
            self._unfinished.mkdir(exist_ok=True)
            write_tensors(draft, tensors, metadata)
            _sync(draft)
            size = draft.stat().st_size
            draft.replace(self._checkpoint)
            _sync(self._path)
        except OSError as error:
            raise ServiceError(
                "checkpoint_failed",
                f"cannot write a checkpoint to {self._path}: {_cause(error)}. The last good "
                "checkpoint is kept, and so are the variables in memory.",
            ) from error
        finally:
            shutil.rmtree(self._unfinished, ignore_errors=True)
        self._current = metadata["checksum"]
        return size

    def mark_clean(self) -> None:
        """Records that no variable has changed since the checkpoint, and that none will."""
        if self._current is None:
            return
        # Without a whole mark the next start begins new epochs, which is always safe.
        with contextlib.suppress(OSError):
            self._clean_mark.write_text(self._current)
            _sync(self._clean_mark)
            _sync(self._path)

    def close(self) -> None:
        self._lock.close()

    def _read(self) -> tuple[Snapshot, str]:
        # A link to a volume that is not mounted is not an empty folder.
        if not os.path.lexists(self._checkpoint):
            return Snapshot(), ""
        try:
            tensors, metadata = read_tensors(self._checkpoint)
            return _decode(tensors, metadata), metadata["checksum"]
        except TensorFileError as error:
            raise StartupError(
                f"cannot restore the checkpoint {self._checkpoint}: {error}. The file is untouched."
                " Replace it with a backup, or move it away to start with no variables."
            ) from error

    def _take_clean_mark(self) -> bytes | None:
        """Removes the mark before any write is accepted, so that a crash cannot pass for clean."""
        try:
            mark = self._clean_mark.read_bytes()
        except FileNotFoundError:
            return None
        self._clean_mark.unlink()
        _sync(self._path)
        return mark or None


def _encode(snapshot: Snapshot) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors, stamps, overflow = {}, {}, []
    listed = _that_fit_the_header(snapshot.variables)
    for name, saved in snapshot.variables.items():
        tensor = saved.tensor
        if name in listed:
            tensors[_ESCAPED_NAMES.get(name, name)] = tensor
            stamps[name] = {"epoch": saved.epoch, "version": saved.version}
            if saved.adam:
                stamps[name]["adam_steps"], *moments = saved.adam
                for key, data in zip(_MOMENTS, moments, strict=True):
                    tensors[key.format(name)] = Tensor("float32", tensor.shape, data)
        else:
            form = (tensor.dtype, tensor.shape, tensor.data)
            overflow.append((name, *form, saved.epoch, saved.version, *(saved.adam or ())))
    if overflow:
        packed = msgspec.msgpack.encode(overflow)
        tensors[_OVERFLOW] = Tensor("uint8", (len(packed),), memoryview(packed))
    state = json.dumps({"variables": stamps, "applied": snapshot.applied}, separators=(",", ":"))
    return tensors, {
        "format_version": str(_LATEST_VERSION),
        "state": state,
        "checksum": _checksum(f"{_LATEST_VERSION}:{state}", tensors),
    }


def _that_fit_the_header(variables: dict[str, SavedVariable]) -> set[str]:
    """The variables that get tensors of their own: the largest, since the overflow is copied."""
    names, room = set(), _HEADER_BYTES_FOR_VARIABLES
    for name in sorted(variables, key=lambda name: -len(variables[name].tensor.data)):
        entry = 2 * len(name) + len(str(variables[name].tensor.shape)) + 160  # with its stamp
        room -= 3 * entry if variables[name].adam else entry
        if room < 0:
            break
        names.add(name)
    return names


def _decode(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Snapshot:
    version = metadata.get("format_version")
    if version not in (None, *map(str, range(1, _LATEST_VERSION + 1))):
        raise TensorFileError(
            f"its format_version is {version!r:.20} and this release reads up to "
            f"{_LATEST_VERSION}; if a newer release wrote it, upgrade kernelserve"
        )
    if not {"format_version", "state", "checksum"} <= metadata.keys():
        raise TensorFileError("it is damaged, or was not written by kernelserve")
    prefix = "" if version == "1" else f"{version}:"
    if metadata["checksum"] != _checksum(prefix + metadata["state"], tensors):
        raise TensorFileError("it is damaged: its content does not match its checksum")
    state = json.loads(metadata["state"])
    variables = {}
    for name, stamp in state["variables"].items():
        tensor, adam = tensors[_ESCAPED_NAMES.get(name, name)], None
        if steps := stamp.get("adam_steps"):
            adam = SavedAdam(steps, *(tensors[key.format(name)].data for key in _MOMENTS))
        variables[name] = SavedVariable(tensor, stamp["epoch"], stamp["version"], adam)
    overflow = msgspec.msgpack.decode(tensors[_OVERFLOW].data) if _OVERFLOW in tensors else ()
    for name, dtype, shape, data, epoch, written, *rest in overflow:
        adam = SavedAdam(rest[0], memoryview(rest[1]), memoryview(rest[2])) if rest else None
        tensor = Tensor(dtype, tuple(shape), memoryview(data))
        variables[name] = SavedVariable(tensor, epoch, written, adam)
    return Snapshot(variables, state["applied"])


def _checksum(state: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(state.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{tensor.dtype}:{','.join(map(str, tensor.shape))}:".encode())
        digest.update(tensor.data)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
