"""The checkpoint's format, tried without a server so that every byte can be."""

import contextlib
import math
import os
import stat
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelserve.errors import StartupError
from kernelserve.state import checkpoints
from kernelserve.state.checkpoints import CheckpointFolder, SavedAdam, SavedVariable, Snapshot
from kernelserve_client._values import ITEM_SIZES, Tensor

FILE = "variables.safetensors"


def saved(dtype, *shape):
    data = np.random.default_rng(0).bytes(math.prod(shape) * ITEM_SIZES[dtype])
    return SavedVariable(Tensor(dtype, shape, memoryview(data)), epoch=2**53 - 1, version=7)


def trained(dtype, *shape):
    moments = (np.random.default_rng(seed).bytes(4 * math.prod(shape)) for seed in (1, 2))
    return replace(saved(dtype, *shape), adam=SavedAdam(5, *map(memoryview, moments)))


SMALL = Snapshot({"a": trained("float32", 2, 3), "b": saved("int32", 1)}, [["key", 1]])


@pytest.fixture
def folder(tmp_path):
    with contextlib.closing(CheckpointFolder(tmp_path)) as opened:
        yield opened


@pytest.mark.parametrize("shape", [(), (3, 5), (0,), (0, 2**61), (1,) * 32])
def test_every_dtype_and_name_survives(folder, shape):
    variables = {dtype: saved(dtype, *shape) for dtype in ITEM_SIZES}
    snapshot = Snapshot(variables | {"__metadata__": trained("bfloat16", 3)}, [{"key": "clé"}])
    folder.write(snapshot)
    assert folder.restore() == (snapshot, False)


@pytest.mark.parametrize("name_length", [4, 128])
def test_variables_that_do_not_fit_the_header_survive(folder, tmp_path, monkeypatch, name_length):
    monkeypatch.setattr(checkpoints, "_HEADER_BYTES_FOR_VARIABLES", 20_000)
    forms = [("float32", 2), ("bfloat16",), ("int8", 0, *[2**61] * 31)]
    variables = {f"{n:0{name_length}}": saved(*forms[n % 3]) for n in range(1000)}
    variables |= {f"{n:0{name_length}}": trained("float16", n % 4) for n in range(0, 1000, 7)}
    snapshot = Snapshot(variables | {"large": trained("float32", 100)})
    folder.write(snapshot)
    assert folder.restore() == (snapshot, False)
    content = (tmp_path / FILE).read_bytes()
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    assert len(header) < 20_000 and b'"large":{"dtype"' in header


def test_a_new_folder_has_no_variables(folder):
    assert folder.restore() == (Snapshot({}, []), False)


def test_no_flipped_bit_or_lost_tail_is_restored_as_something_else(folder, tmp_path):
    folder.write(SMALL)
    good = (tmp_path / FILE).read_bytes()
    for index, byte in enumerate(good):
        flipped = good[:index] + bytes([byte ^ (1 << index % 8)]) + good[index + 1 :]
        for damaged in (flipped, good[:index]):
            (tmp_path / FILE).write_bytes(damaged)
            with pytest.raises(StartupError, match=FILE):
                folder.restore()
            assert (tmp_path / FILE).read_bytes() == damaged


@pytest.mark.parametrize(
    ("metadata", "advice"), [({"format_version": "4"}, "upgrade"), (None, "not written by")]
)
def test_another_format_is_refused(folder, tmp_path, metadata, advice):
    save_file({"a": np.ones(2)}, tmp_path / FILE, metadata)
    with pytest.raises(StartupError, match=advice):
        folder.restore()


def test_a_link_to_nowhere_is_not_taken_for_an_empty_folder(folder, tmp_path):
    (tmp_path / FILE).symlink_to(tmp_path / "unmounted")
    with pytest.raises(StartupError, match=FILE):
        folder.restore()


def test_a_file_is_not_a_data_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="must be a folder"):
        CheckpointFolder(tmp_path / "file")


def test_a_clean_mark_counts_once(folder):
    folder.write(SMALL)
    folder.mark_clean()
    assert [folder.restore()[1] for _ in range(2)] == [True, False]


def test_a_checkpoint_that_lost_writes_cannot_be_marked_clean(folder):
    folder.write(SMALL)
    folder.restore()
    folder.mark_clean()
    assert folder.restore() == (SMALL, False)


def test_a_backup_put_in_place_is_not_clean(folder, tmp_path):
    folder.write(SMALL)
    backup = (tmp_path / FILE).read_bytes()
    folder.write(Snapshot({"a": saved("int8", 1)}, []))
    folder.mark_clean()
    (tmp_path / FILE).write_bytes(backup)
    assert folder.restore() == (SMALL, False)


def test_the_file_is_synced_before_the_rename_and_the_folder_after(folder, tmp_path, monkeypatch):
    syncs = []

    def record(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        syncs.append(("folder" if is_folder else "file", (tmp_path / FILE).exists()))

    monkeypatch.setattr(os, "fsync", record)
    folder.write(SMALL)
    assert syncs == [("file", False), ("folder", True)]
