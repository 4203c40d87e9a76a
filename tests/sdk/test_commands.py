"""`kernelserve demo` and `kernelserve bench`."""

import argparse
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import served_models
from harness import serve
from kernelserve.commands import bench
from kernelserve_client import Program

FAMILIES = ["lstm", "mul", "mul_grad", "matmul", "add", "layer_norm", "axpy", "sum", "sgd"]


def test_the_demo_shows_each_family_cold_then_warm_and_ignores_real_settings(tmp_path):
    settings = {"KERNELSERVE_DATA_DIR": str(tmp_path), "KERNELSERVE_API_KEY": "secret"}
    command = [sys.executable, "-m", "kernelserve", "demo"]
    printed = subprocess.check_output(command, text=True, env=os.environ | settings)
    rows = re.findall(r"^(\w+) .*(cold miss|warm hit)(?: +\d+){4}  \S+$", printed, re.MULTILINE)
    assert rows == [(op, turn) for op in FAMILIES for turn in ("cold miss", "warm hit")]
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run_bench(capsys):
    def run(url, flags):
        parser = argparse.ArgumentParser()
        bench.add_arguments(parser)
        status = bench.run(parser.parse_args([url, *flags.split()]))
        return status, "".join(capsys.readouterr())

    return run


def test_bench_needs_only_a_url_and_stops_by_itself(server):
    command = [sys.executable, "-m", "kernelserve", "bench", server.url, "--seconds", "0.1"]
    printed = subprocess.check_output(command, text=True)
    assert "matmul: x float32[8, 768], y float32[768, 3072] resident" in printed
    assert all(heading in printed for heading in ("p99", "requests/s", "queue", "compute"))


def test_bench_sends_the_number_of_requests_asked_for(spy, run_bench):
    flags = "--op add --input x=4x8:bf16 --input y=8 --resident y --attr activation=relu"
    status, printed = run_bench(spy.url, f"{flags} --concurrency 1,3 --requests 10 --json")
    runs = json.loads(printed)["runs"]
    assert (status, [(run["callers"], run["requests"]) for run in runs]) == (0, [(1, 10), (3, 10)])
    assert [path for _, path, _ in spy.seen].count("/v1/ops/add") == 1 + 10 + 10
    assert runs[0]["latency_us"]["p50"] > runs[0]["server_us"]["total"] > 0


def test_bench_takes_lists_files_and_json(server, run_bench, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2, np.float16))
    flags = f"--op sum --input xs=2 --input xs={tmp_path}/x.npy --input xs=[1,2] --requests 1"
    status, printed = run_bench(server.url, flags)
    assert (status, printed.splitlines()[0]) == (0, "sum: xs float32[2], xs float16[2], xs [1, 2]")


def test_bench_makes_a_models_inputs_from_its_signature(run_bench, tmp_path, random):
    program = Program()
    program.output(y=program.embedding(random(9, 4), program.input("ids", "int64", ["n", "seq"])))
    program.save(tmp_path / "lookup")
    with serve("--models", tmp_path) as server:
        status, printed = run_bench(server.url, "--model lookup --dim seq=7 --requests 2")
        assert (status, printed.splitlines()[0]) == (0, "model lookup: ids int64[1, 7]")
        assert "['n', 'seq']" in run_bench(server.url, "--model lookup --dim batch=2")[1]


def test_bench_profiles_by_layer_and_by_operator(run_bench, tmp_path):
    served_models.save(served_models.encoder(), tmp_path / "encoder.onnx")
    flags = "--model encoder --dim seq=7 --requests 3 --profile"
    with serve("--models", tmp_path) as server:
        _, printed = run_bench(server.url, flags)
        profile = json.loads(run_bench(server.url, f"{flags} --json")[1])["profile"]
        _, lone = run_bench(server.url, "--op relu --input x=2x3 --requests 1 --profile")
    assert re.search(r"% +gather +1x7x8 +lookup\n.*By operator.*% +matmul +1\b", printed, re.DOTALL)
    assert re.search(r"100.0% +relu +2x3 +relu", lone)
    assert profile["calls"] == 3
    by_layer, by_operator = ([e["compute_us"] for e in profile[k]] for k in ("layers", "operators"))
    assert sum(by_operator) == pytest.approx(sum(by_layer))
    assert by_operator == sorted(by_operator, reverse=True)


def test_bench_counts_refusals(relay, server, run_bench):
    def refuse_two(exchange, n):
        status, body = exchange.ask(server)
        return exchange.reply(429 if n in (2, 3) else status, body)

    _, printed = run_bench(relay(refuse_two).url, "--op relu --input x=4 --requests 6 --json")
    (run,) = json.loads(printed)["runs"]
    assert (run["requests"], run["refused"]) == (4, 2)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--op add --input x=3 --input y=4", "add"),
        ("--op relu --input x=three", "such as 8x768"),
        ("--op relu --input x=3 --resident y", "no --input gives"),
        ("--model absent", "no model 'absent'"),
    ],
)
def test_bench_explains_a_mistake(server, run_bench, flags, reason):
    status, printed = run_bench(server.url, flags)
    assert status == 1
    assert reason in printed
