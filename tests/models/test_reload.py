"""Replacing models under a running server."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve, wait_until
from kernelserve_client import Program
from runtime.support import cache, infer, integers, memory, ok, refused, run, step, warmth
from served_models import IDS, encoded, encoder, save, unsupported

MIB = 1 << 20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with serve("--models", root) as server:
        server.root = root
        yield server


@pytest.fixture
def served(shared):
    """A server whose only model is `a`, with the weights of seed 0."""
    for entry in shared.root.iterdir():
        entry.unlink() if entry.is_symlink() else shutil.rmtree(entry)
    save(encoder(0), shared.root / "a/model.onnx")
    ok(reload(shared))
    return shared


def reload(server):
    return server.request("POST", "/v1/reload")


def names(server):
    return [each["name"] for each in ok(server.request("GET", "/v1/models"))["models"]]


def serves(server, name, seed):
    reply = infer(server, name, ids=IDS)
    return reply.status == 200 and np.array_equal(
        reply.body["outputs"]["hidden"], encoded(IDS, seed)
    )


def bytes_read(server):
    with open(f"/proc/{server.process.pid}/io") as counters:
        return int(counters.readline().split()[1])


def test_models_appear_change_and_go(served):
    first = ok(infer(served, "a", ids=IDS))["revision"]
    save(encoder(1), served.root / "a/model.onnx")
    save(encoder(2), served.root / "b/1/model.onnx")
    assert ok(reload(served)) == {"loaded": ["a", "b"], "removed": []}
    reply = ok(infer(served, "a", ids=IDS))
    assert reply["revision"] != first and serves(served, "a", 1)
    assert warmth(reply) == "hit"  # since the last revision was serving this shape

    shutil.rmtree(served.root / "a")
    save(encoder(3), served.root / "b/2/model.onnx")
    assert ok(reload(served)) == {"loaded": ["b"], "removed": ["a"]}
    assert names(served) == ["b"] and serves(served, "b", 3)
    refused(infer(served, "a", ids=IDS), 404, "model_not_found")


def test_unchanged_files_are_not_read_and_equal_ones_keep_their_plans(served):
    path = save(encoder(0, 512), served.root / "a/model.onnx")
    ok(reload(served))
    ok(infer(served, "a", ids=IDS))
    before, misses = bytes_read(served), cache(served)["misses"]
    (path.parent / "README.md").touch()
    assert ok(reload(served)) == {"loaded": [], "removed": []}
    assert bytes_read(served) - before < path.stat().st_size // 10

    path.touch()
    assert ok(reload(served)) == {"loaded": [], "removed": []}
    ok(infer(served, "a", ids=IDS))
    assert cache(served)["misses"] == misses


def test_external_data_that_changes_alone_is_noticed_whatever_its_time(served, tmp_path):
    data = save(encoder(1), served.root / "a/model.onnx", external="data").with_name("data")
    ok(reload(served))
    times = data.stat()
    data.write_bytes(save(encoder(2), tmp_path / "m.onnx", "data").with_name("data").read_bytes())
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert serves(served, "a", 1)
    ok(reload(served))
    assert serves(served, "a", 2)


def test_a_link_may_be_switched(served):
    for seed in (1, 2):
        (served.root / ".new").symlink_to(
            save(encoder(seed), served.root / f".{seed}/model.onnx").parent
        )
        (served.root / ".new").rename(served.root / "b")
        ok(reload(served))
        assert serves(served, "b", seed)
    shutil.rmtree(served.root / ".2")
    assert "is a link to" in refused(reload(served), 422)["message"]
    assert serves(served, "b", 2)


def options(**fields):
    return json.dumps({"format_version": 2, **fields}).encode()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.onnx", encoder(1).SerializeToString()[:700], "truncated"),
        ("model.onnx", b"", "empty"),
        ("model.onnx", None, "has no model.json, model.onnx"),
        ("model.onnx", unsupported().SerializeToString(), "Unique"),
        ("model.json", b"{", "not valid JSON"),
        ("model.json", options(warmup=[{"batch": 1}]), "lacks a size for seq"),
        ("model.json", options(warmup=[{"batch": 1, "seq": 99}]), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_leaves_the_old_revision_and_stops_no_other(served, file, content, cause):
    path = served.root / "a" / file
    path.unlink() if content is None else path.write_bytes(content)
    (served.root / "b").mkdir()
    save(encoder(2), served.root / "c/model.onnx")
    for _ in range(2):
        error = refused(reload(served), 422, "invalid_model")
        assert list(error["models"]) == ["a", "b"]
        assert all(word in error["message"] for word in ("'a'", cause, "'b'")), error
        assert serves(served, "a", 0) and serves(served, "c", 2)
    assert b"kernelserve_models_failing 2.0" in served.request("GET", "/metrics").body

    path.unlink(missing_ok=True)
    save(encoder(1), served.root / "a/model.onnx")
    (served.root / "b").rmdir()
    ok(reload(served))
    assert serves(served, "a", 1)


def test_a_folder_that_has_gone_drops_nothing(served):
    aside = served.root.rename(served.root.with_suffix(".aside"))
    error = refused(reload(served), 422, "invalid_model")
    aside.rename(served.root)
    assert "No such file" in error["message"] and serves(served, "a", 0)


def test_no_call_fails_and_each_says_which_revision_answered(served):
    seeds, done = {ok(infer(served, "a", ids=IDS))["revision"]: 0}, threading.Event()
    composed = [step("run_model", {"hidden": "hidden"}, {"model": "a"}, ids="ids")]

    def call(caller):
        replies, random = [], np.random.default_rng(caller)
        while not done.is_set():
            ids = random.integers(10, size=(1, random.integers(1, 17)))
            replies.append((ids, ok(infer(served, "a", ids=ids))))
            hidden = ok(run(served, {"ids": ids}, composed, ["hidden"]))["outputs"]["hidden"]
            assert any(np.array_equal(hidden, encoded(ids, seed)) for seed in range(6))
        return replies

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(call, caller) for caller in range(3)]
        try:
            for seed in range(1, 6):
                save(encoder(seed), served.root / "a/model.onnx")
                ok(reload(served))
                seeds[ok(infer(served, "a", ids=IDS))["revision"]] = seed
        finally:
            done.set()
    replies = [reply for future in futures for reply in future.result()]
    assert len({reply["revision"] for _, reply in replies}) > 1
    for ids, reply in replies:
        assert_array_equal(reply["outputs"]["hidden"], encoded(ids, seeds[reply["revision"]]))


def test_a_saved_program_is_replaced_too(served):
    x = integers(3, 4)
    for seed in (1, 2):
        p = Program()
        p.output(y=p.matmul(p.input("x", "float32", ["n", 4]), integers(4, 2, seed=seed)))
        p.save(served.root / "p")
        assert ok(reload(served))["loaded"] == ["p"]
        reply = ok(infer(served, "p", x=x))
        assert_array_equal(reply["outputs"]["y"], x @ integers(4, 2, seed=seed))
    assert warmth(reply) == "hit"


def test_sighup_reloads(served):
    save(encoder(1), served.root / "a/model.onnx")
    served.process.send_signal(signal.SIGHUP)
    served.wait_for_log("reloaded on SIGHUP")
    assert serves(served, "a", 1)


def test_the_timer_waits_for_what_a_copy_has_yet_to_bring(tmp_path):
    path = save(encoder(0), tmp_path / "a/model.onnx")
    new = save(encoder(1), tmp_path / "new/model.onnx", external="data")
    with serve("--models", path.parent, "--reload-interval", 0.02) as server:
        path.unlink()
        server.wait_for_log("has no model.json")
        shutil.copy(new, path)
        server.wait_for_log("external data")
        assert serves(server, "a", 0)
        shutil.copy(new.with_name("data"), path.parent)
        wait_until(lambda: serves(server, "a", 1), "the new revision")
        assert server.log().count("has no model.json") == 1


def test_old_revisions_give_their_memory_back_and_the_budget_follows(tmp_path):
    path = save(encoder(0, 5792), tmp_path / "a/model.onnx")  # 64 MiB, once packed in 16 bits
    composed = [step("run_model", {"hidden": "h"}, {"model": "a"}, ids="ids")]

    def room(server):
        limits = ok(server.request("GET", "/v1/info"))["limits"]
        return limits["max_store_bytes"] + limits["pack_bytes"]

    def use(server):
        ok(run(server, {"ids": IDS}, composed, ["h"]))
        ok(infer(server, "a", ids=IDS))
        refused(infer(server, "a", ids=IDS + 10), 422)

    with serve("--models", tmp_path, "--max-memory", "2GiB") as server:
        use(server)
        loaded, first_room = memory(server), room(server)
        for seed in (1, 2):
            save(encoder(seed, 5792), path)
            ok(reload(server))
            use(server)
        assert cache(server)["entries"] == 3  # with that of its smallest shapes
        assert memory(server) < loaded + 32 * MIB
        assert room(server) == pytest.approx(first_room, abs=MIB)

        shutil.rmtree(path.parent)
        ok(reload(server))
        assert cache(server)["entries"] == 0
        assert memory(server) < loaded - 48 * MIB
        assert room(server) == pytest.approx(first_room + 64 * MIB, abs=2 * MIB)
