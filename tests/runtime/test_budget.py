"""The limits that follow --max-memory."""

import numpy as np
import pytest

from harness import serve
from kernelserve.runtime.budget import Budget
from kernelserve.settings import DERIVED, GIB, MIB, Settings
from kernelserve_client import Program
from runtime.support import constant, integers, ok, post, read, refused, variable


def settled(weights=0, restored=0, **given):
    return Budget(Settings(**given)).settle(weights, restored)


def most_at_once(settings, weights=0):
    store = settings.max_store_bytes * (2 if settings.data_dir else 1)
    requests = 2 * settings.max_request_bytes + settings.max_in_flight_bytes
    caches = settings.pack_bytes + settings.cache_bytes
    return weights + store + requests + caches + settings.max_state_bytes


@pytest.mark.parametrize("data_dir", [None, "data"])
@pytest.mark.parametrize("total", [GIB, 12 * GIB, 19 * GIB, 500 * GIB])
def test_the_limits_fill_the_budget_and_no_more(total, data_dir, caplog):
    settings = settled(total // 4, max_memory=total, data_dir=data_dir)
    assert total - 700 * MIB < most_at_once(settings, total // 4) < total - 192 * MIB
    assert settings.max_body_bytes <= settings.max_in_flight_bytes
    assert not caplog.records


def test_a_large_budget_lowers_no_limit_and_raises_only_the_store_and_the_packs():
    settings, usual = settled(max_memory="24GiB", data_dir="data"), Settings()
    raised = {name for name in DERIVED if getattr(settings, name) > getattr(usual, name)}
    assert raised == {"max_store_bytes", "pack_bytes"}
    assert all(getattr(settings, name) == getattr(usual, name) for name in DERIVED - raised)


def test_a_limit_that_is_set_stands_and_the_others_make_way(caplog):
    settings = settled(max_memory="8GiB", max_store_bytes="5GiB")
    assert settings.max_store_bytes == 5 * GIB
    assert most_at_once(settings) < 8 * GIB
    assert not caplog.records

    assert settled(max_memory="8GiB", max_store_bytes="50GiB").max_request_bytes > 256 * MIB
    assert "more than max_memory" in caplog.text


def limits(server):
    return ok(server.request("GET", "/v1/info"))["limits"]


def test_a_small_budget_is_enforced_and_still_opens_a_larger_checkpoint_and_model(tmp_path):
    table = np.ones((4096, 4096), np.float32)
    with serve("--data-dir", tmp_path / "data") as server:
        variable(server, "table", table)
    p = Program()
    p.output(y=p.add(p.input("x", "float32", ["n", 1]), table[0]))
    p.save(tmp_path / "model", warmup=[{"n": 8192}])

    folders = "--data-dir", tmp_path / "data", "--models", tmp_path / "model"
    with serve("--max-memory", "400MiB", *folders) as server:
        shown = limits(server)
        assert shown["max_memory"] == 400 * MIB
        assert shown["max_request_bytes"] < 8192 * 4096 * 4
        assert table.nbytes < shown["max_store_bytes"] < 2 * table.nbytes
        assert (read(server, {"ref": "table"}) == 1).all()
        constant(server, integers(64, 64))
        ok(server.request("POST", "/v1/models/model", {"inputs": {"x": [[1]]}}))
        outer = post(server, "add", {"x": integers(8192, 1), "y": table[0]})
        assert "max_request_bytes" in refused(outer, 413)["message"]


def test_models_weights_come_out_of_the_budget(tmp_path):
    p = Program()
    p.output(y=p.embedding(np.zeros((8192, 2048), np.float32), p.input("ids", "int64", ["n"])))
    p.save(tmp_path / "model")
    with serve("--max-memory", "1GiB", "--models", tmp_path) as server:
        assert limits(server)["pack_bytes"] == settled(64 * MIB, max_memory=GIB).pack_bytes
    assert settled(64 * MIB, max_memory=GIB).pack_bytes < settled(max_memory=GIB).pack_bytes
