"""Variables across restarts, crashes and full disks."""

import contextlib
import http.client
import os
import random
import resource
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from api.support import metric
from harness import serve, wait_until
from runtime.support import (
    DATA,
    add_in_place,
    constant,
    failed_start,
    ok,
    read,
    refused,
    residents,
    run,
    stamp,
    step,
    variable,
)

FILE = "variables.safetensors"
ONES = np.ones((4, 4), np.float32)
TABLE = {"ref": "table"}


def checkpoint(server):
    return server.request("POST", "/v1/checkpoint")


def crash(server):
    server.process.kill()
    server.process.wait()


def test_a_checkpoint_needs_a_data_folder(server):
    assert "--no-data-dir" in refused(checkpoint(server), 409, "no_data_dir")["message"]


def test_a_clean_restart_loses_nothing(tmp_path):
    key = {"Idempotency-Key": "sent-before-the-restart"}
    with serve("--data-dir", tmp_path / "new" / "folder") as server:
        for name in ("table", "deleted"):
            variable(server, name, ONES)
        constant(server, ONES)
        ok(checkpoint(server))
        server.request("DELETE", "/v1/tensors/deleted")
        ok(add_in_place(server, TABLE, ONES, key))
        before = stamp(server, TABLE)
    with serve("--data-dir", tmp_path / "new" / "folder") as server:
        assert list(residents(server)) == ["table"]
        assert ok(add_in_place(server, TABLE, ONES, key))["variables"] == {"table": before}
        assert stamp(server, TABLE) == before
        assert_array_equal(read(server, TABLE), 2 * ONES)


def test_after_a_crash_a_caller_can_tell_that_the_variable_went_back(tmp_path):
    saved_key, lost_key = {"Idempotency-Key": "saved"}, {"Idempotency-Key": "lost"}
    with serve("--data-dir", tmp_path) as server:
        variable(server, "table", ONES)
        ok(add_in_place(server, TABLE, ONES, saved_key))
        saved = ok(checkpoint(server))
        assert saved == {
            "variables": {"table": stamp(server, TABLE)},
            "bytes": (tmp_path / FILE).stat().st_size,
        }
        ok(add_in_place(server, TABLE, ONES, lost_key))
        crash(server)
    old = saved["variables"]["table"]

    with serve("--data-dir", tmp_path) as server:
        new = stamp(server, TABLE)
        assert new["version"] == old["version"]
        assert new["epoch"] != old["epoch"]
        refused(add_in_place(server, TABLE | {"epoch": old["epoch"]}, ONES), 409, "epoch_mismatch")
        ok(add_in_place(server, TABLE, ONES, saved_key))
        assert_array_equal(read(server, TABLE), 2 * ONES)

    # Stopping cleanly, with no write, must not bring back the epoch that lost one.
    with serve("--data-dir", tmp_path) as server:
        assert stamp(server, TABLE) == new
        ok(add_in_place(server, TABLE, ONES, lost_key))
        assert_array_equal(read(server, TABLE), 3 * ONES)
        crash(server)
    with serve("--data-dir", tmp_path) as server:
        assert stamp(server, TABLE)["epoch"] not in (old["epoch"], new["epoch"])


# A server that says when each round of a timer of 0.05 seconds has ended.
TICKING = """
import asyncio
from kernelserve import cli

def sleep(seconds, sleep=asyncio.sleep):
    if seconds == 0.05:
        print("tick", flush=True)
    return sleep(seconds)

asyncio.sleep = sleep
cli.main()
"""


def test_the_timer_saves_changes_and_only_changes(tmp_path):
    path, program = tmp_path / FILE, [sys.executable, "-c", TICKING]
    with serve("--data-dir", tmp_path, "--checkpoint-interval", 0.05, program=program) as server:
        variable(server, "table", ONES)
        wait_until(lambda: path.exists() and "table" in load_file(path), "a checkpoint")
        ok(add_in_place(server, TABLE, ONES))
        wait_until(lambda: load_file(path)["table"][0, 0] == 2, "the next checkpoint")
        written, ticks = path.stat().st_mtime_ns, server.log().count("tick\n")
        wait_until(lambda: server.log().count("tick\n") >= ticks + 3, "two whole rounds")
        assert path.stat().st_mtime_ns == written


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    """A program raises two variables together, so any mix of moments shows as a difference."""
    inputs = {"a": {"ref": "a"}, "b": {"ref": "b"}}
    rows = {"rows": [0, 1023], "values": np.ones((2, 1024), np.float32), "height": 1024}
    steps = [step("axpy", None, {"in_place": True}, x=rows, y=name) for name in "ab"]
    delays = random.Random(0)

    def until_killed(request):
        last = None
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                last = ok(request())["variables"]["a"]["version"]
        return last

    def saves_past(server, version):
        return ok(checkpoint(server))["variables"]["a"]["version"] > version

    for life in range(5):
        with serve("--data-dir", tmp_path, "--checkpoint-interval", 0.01) as server:
            if life == 0:
                for name in "ab":
                    variable(server, name, np.zeros((1024, 1024), np.float32))
                first = promised = ok(checkpoint(server))["variables"]["a"]["version"]
            version = stamp(server, inputs["a"])["version"]
            assert version >= promised
            for ref in inputs.values():
                assert (read(server, ref)[[0, 1023]] == version - first).all()
            if life == 4:
                break
            with ThreadPoolExecutor() as pool:
                writes = pool.submit(until_killed, partial(run, server, inputs, steps))
                saves = pool.submit(until_killed, partial(checkpoint, server))
                wait_until(partial(saves_past, server, version), "a write to be saved")
                time.sleep(delays.uniform(0, 0.2))  # only to vary the moment
                crash(server)
            writes.result()
            promised = saves.result() or promised
    assert version > first
    assert {path.name for path in tmp_path.rglob("*")} == {FILE, "clean-shutdown", ".lock"}


def limit_file_size(server, size):
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_keeps_the_good_checkpoint_and_the_server(tmp_path):
    large = np.ones((512, 512), np.float32)
    with serve("--data-dir", tmp_path) as server:
        variable(server, "table", large)
        ok(checkpoint(server))
        good, files = (tmp_path / FILE).read_bytes(), set(tmp_path.rglob("*"))

        limit_file_size(server, large.nbytes // 2)
        ok(add_in_place(server, TABLE, large))
        assert str(tmp_path) in refused(checkpoint(server), 507, "checkpoint_failed")["message"]
        assert ((tmp_path / FILE).read_bytes(), set(tmp_path.rglob("*"))) == (good, files)

        limit_file_size(server, resource.RLIM_INFINITY)
        ok(checkpoint(server))
        assert_array_equal(load_file(tmp_path / FILE)["table"], 2 * large)

        limit_file_size(server, large.nbytes // 2)
        before = ok(add_in_place(server, TABLE, large))["variables"]["table"]
        server.process.terminate()
        assert server.process.wait() != 0
        assert "cannot write a checkpoint" in server.log()

    with serve("--data-dir", tmp_path) as server:
        assert stamp(server, TABLE)["epoch"] != before["epoch"]
        assert_array_equal(read(server, TABLE), 2 * large)


def test_the_timer_reports_a_full_disk_and_tries_again(tmp_path):
    with serve("--data-dir", tmp_path, "--checkpoint-interval", 0.05) as server:
        limit_file_size(server, 1 << 19)
        variable(server, "table", np.ones((512, 512), np.float32))
        server.wait_for_log("cannot write a checkpoint")
        assert metric(server, "checkpoint_failures_total") > 0
        limit_file_size(server, resource.RLIM_INFINITY)
        path = tmp_path / FILE
        wait_until(lambda: path.exists() and "table" in load_file(path), "a checkpoint")


def test_a_damaged_checkpoint_stops_the_start_and_is_left_alone(tmp_path):
    damaged = (DATA / "checkpoint_v1" / FILE).read_bytes()[:-1]
    (tmp_path / FILE).write_bytes(damaged)
    assert str(tmp_path / FILE) in failed_start("--data-dir", tmp_path)
    assert (tmp_path / FILE).read_bytes() == damaged


def test_a_version_1_checkpoint_is_served_by_one_server_at_a_time(tmp_path):
    shutil.copy(DATA / "checkpoint_v1" / FILE, tmp_path)
    with serve("--data-dir", tmp_path) as server:
        assert "another server" in failed_start("--data-dir", tmp_path)
        ok(add_in_place(server, TABLE, np.ones((2, 3), np.float32), {"Idempotency-Key": "k"}))
        assert_array_equal(read(server, TABLE), np.arange(6).reshape(2, 3) + 1)
        assert read(server, {"ref": "__metadata__"}) == 7


def test_the_timer_outlives_any_failure(tmp_path):
    script = """
from kernelserve.cli import main
from kernelserve.state.checkpoints import CheckpointFolder

write, failures = CheckpointFolder.write, [MemoryError(), RuntimeError("unforeseen")]

def fail_at_first(*arguments):
    if failures:
        raise failures.pop()
    return write(*arguments)

CheckpointFolder.write = fail_at_first
main()
"""
    flags = ("--data-dir", tmp_path, "--checkpoint-interval", 0.05)
    with serve(*flags, program=[sys.executable, "-c", script]) as server:
        variable(server, "table", ONES)
        wait_until((tmp_path / FILE).exists, "a checkpoint")
        assert metric(server, "checkpoint_failures_total") == 2
        server.wait_for_log("(?s)unforeseen.*no memory")


def test_the_age_of_a_checkpoint_counts_from_its_writing(tmp_path):
    shutil.copy(DATA / "checkpoint_v1" / FILE, tmp_path)
    os.utime(tmp_path / FILE, (0, time.time() - 86_400))
    with serve("--data-dir", tmp_path) as server:
        assert metric(server, "checkpoint_age_seconds") >= 86_400
        ok(checkpoint(server))
        assert metric(server, "checkpoint_age_seconds") < 86_400


def test_the_keys_in_a_version_1_checkpoint_are_recognised_and_saved_again(tmp_path):
    shutil.copy(DATA / "checkpoint_v1_keys" / FILE, tmp_path)
    for _ in range(2):
        with serve("--data-dir", tmp_path) as server:
            put = ok(server.request("PUT", "/v1/tensors/table", ONES, {"Idempotency-Key": "put"}))
            assert (put["version"], put["created"]) == (1, True)
            added = ok(add_in_place(server, TABLE, ONES, {"Idempotency-Key": "clé"}))
            assert added["variables"] == {"table": {"epoch": put["epoch"], "version": 2}}
            ok(server.request("DELETE", "/v1/tensors/gone", None, {"Idempotency-Key": "delete"}))
            reused = add_in_place(server, TABLE, 2 * ONES, {"Idempotency-Key": "clé"})
            refused(reused, 422, "idempotency_key_reused")
            assert_array_equal(read(server, TABLE), 2 * ONES)
            ok(checkpoint(server))
