"""The command line, start-up and shutdown."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from api.support import (
    ADD,
    added,
    head,
    long_program,
    occupy,
    raw_request,
    receive,
    refusal,
    send,
    wait_for_metric,
)
from harness import PATIENCE, serve, wait_until
from kernelserve import __version__
from kernelserve.cli import main
from kernelserve.settings import Settings


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kernelserve {__version__}\n"


def test_the_port_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("KERNELSERVE_PORT", "tcp://10.0.0.1:80")
    assert Settings().port == 8000


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--threads", "0"], {}, "--threads: "),
        (["--api-key", " "], {}, "--api-key: "),
        ([], {"KERNELSERVE_MAX_BODY_BYTES": "lots"}, "KERNELSERVE_MAX_BODY_BYTES: "),
    ],
)
def test_a_bad_setting_is_named(flags, variables, cause, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host 0.0.0.0", "--allow-no-key"),
        ("--port {taken}", "cannot listen"),
        ("--uds {file}", "--uds: cannot listen"),
        ("--tls-cert {file}", "PEM certificate"),
        ("--warmup {file}", "Did you mean 'add'"),
    ],
)
def test_a_server_that_cannot_start_says_why(flags, cause, tmp_path, server):
    file = tmp_path / "plans.json"
    file.write_text('{"plans": [{"op": "addd"}]}')
    flags = flags.format(file=file, taken=server.port).split()
    command = [sys.executable, "-m", "kernelserve", "serve", "--port", "0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert cause in ended.stderr and "Traceback" not in ended.stderr
    assert file.exists()


def test_readiness_waits_for_the_warm_up_file(tmp_path):
    specs = ({"dtype": "float32", "shape": [3, size]} for size in range(1, 1501))
    plans = [{"op": "layer_norm", "inputs": {"x": spec}} for spec in specs]
    (tmp_path / "plans.json").write_text(json.dumps({"plans": plans}), encoding="utf-8-sig")
    with serve(env={"KERNELSERVE_WARMUP": str(tmp_path / "plans.json")}, wait=False) as server:
        assert server.request("GET", "/healthz").status == 200
        wait_until(lambda: server.request("GET", "/readyz").status == 200, "readiness")
        assert server.request("GET", "/v1/cache").body["entries"] == len(plans)


def test_a_starting_server_refuses_work_and_can_be_stopped(tmp_path):
    specs = ({"dtype": "float32", "shape": [size]} for size in range(1, 50_000))
    plans = tmp_path / "plans.json"
    plans.write_text(json.dumps([{"op": "relu", "inputs": {"x": spec}} for spec in specs]))
    with serve("--warmup", plans, "--access-log", "--log-format", "text", wait=False) as server:
        assert refusal(server.request("GET", "/readyz")) == (503, "starting")
        assert refusal(server.request("POST", "/v1/ops/add", ADD)) == (503, "starting")
        assert server.request("GET", "/healthz").status == 200
        server.wait_for_log(r'info request served .* path="/healthz" status=200')
    assert server.process.returncode == 0


def test_a_unix_socket_is_served_beside_tcp_and_then_removed(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path))
    variables = {"KERNELSERVE_MAX_QUEUE": "5", "KERNELSERVE_MAX_STEPS": "6"}
    with serve("--uds", path, "--max-steps", 7, env=variables) as server:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            connection.sendall(raw_request("/v1/ops/add", ADD))
            assert added(receive(connection))
        limits = server.request("GET", "/v1/info").body["limits"]
        assert (limits["max_queue"], limits["max_steps"]) == (5, 7)
    assert not path.exists()


def test_sigterm_fails_readiness_finishes_work_and_checkpoints(tmp_path):
    update = {"inputs": {"x": [1], "y": {"ref": "v"}}, "attrs": {"in_place": True}}
    request = raw_request("/v1/ops/axpy", update)
    with serve("--data-dir", tmp_path, "--threads", 1) as server:
        server.request("PUT", "/v1/tensors/v", np.float32([0]))
        idle, uploading, busy = send(server, b""), send(server, request[:-1]), occupy(server)
        queued = send(server, raw_request("/v1/run", long_program(40)))
        wait_for_metric(server, "requests_in_flight", 4)

        server.process.terminate()
        server.wait_for_log("draining")
        assert refusal(server.request("GET", "/readyz")) == (503, "draining")
        assert refusal(server.request("POST", "/v1/ops/axpy", update)) == (503, "draining")
        assert server.request("GET", "/healthz").status == 200

        uploading.sendall(request[-1:])
        for connection in (busy, queued, uploading):
            with connection:
                assert receive(connection).status == 200
        with idle:
            assert server.process.wait(PATIENCE) == 0
    with serve("--data-dir", tmp_path, port=server.port) as server:
        assert server.request("GET", "/v1/tensors/v").body.tolist() == [1]


def test_work_is_taken_during_the_drain_delay_and_a_stalled_caller_is_not_awaited():
    with serve("--drain-delay", 600, "--io-timeout", 600) as server, send(server, head(length=9)):
        server.process.terminate()
        server.wait_for_log("draining")
        assert server.request("GET", "/readyz").status == 503
        reply = server.request("POST", "/v1/ops/add", ADD)
        assert added(reply) and reply.headers["Connection"] == "close"

        os.kill(server.process.pid, signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert "dropping unfinished requests" in server.log()


def test_sighup_ends_nothing():
    script = """
import os, signal, sys

def hang_up(event, arguments):
    if event == "import" and arguments[0] in ("pydantic", "kernelserve._native"):
        os.kill(os.getpid(), signal.SIGHUP)

sys.addaudithook(hang_up)
from kernelserve.cli import main
main()
"""
    with serve(program=[sys.executable, "-c", script]) as server:
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log("SIGHUP")
        assert added(server.request("POST", "/v1/ops/add", ADD))
    assert server.process.returncode == 0


def test_a_server_stops_while_connections_keep_arriving():
    def knock(most=20_000):
        with contextlib.suppress(OSError):  # until nobody listens
            for _ in range(most):
                socket.create_connection(("127.0.0.1", server.port), PATIENCE).close()
                knocks.append(1)

    knocks = []
    with serve() as server, ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(knock)
        wait_until(lambda: len(knocks) > 300, "connections")
        server.process.terminate()
        assert server.process.wait(30) == 0
