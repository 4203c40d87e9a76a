"""Checks the images that docker/build.sh made."""

import contextlib
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deploy.container import stop, unpacked
from deploy.tools import DEPLOY, KEY, background, free_port, get
from harness import wait_until
from kernelserve_client import Client
from onnx_models import parse
from ops import recorded
from ops.checks import Operators


@pytest.fixture(scope="module")
def image():
    with unpacked("localhost/kernelserve") as opened:
        yield opened


@contextlib.contextmanager
def container(image, mounts=None, **settings):
    """The image's own entry point, kept to loopback, and ready."""
    port = free_port()
    settings |= {"host": "127.0.0.1", "port": port}
    env = {f"KERNELSERVE_{name.upper()}": value for name, value in settings.items()}
    with background(*image.entry_point(env=env, mounts=mounts), port=port) as server:
        try:
            server.wait_for_log("ready to serve")
            yield server
        finally:
            if server.process.poll() is None:  # killing bubblewrap would leave the container
                stop(server, signal.SIGKILL)
                server.process.wait()


@pytest.fixture(scope="module")
def server(image):
    with container(image) as running:
        yield running


def check_health(image, port, status=0, **env):
    kind, *command = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    return image.run(*command, env={"KERNELSERVE_PORT": port, **env}, status=status)


@pytest.mark.parametrize("name", recorded.CASES)
def test_conformance(server, name):
    recorded.assert_matches_cold_and_warm(Operators({"the image": server}), name)


def test_it_serves_an_onnx_model(server):
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    model = parse("(float[n, 2] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=weights)
    with Client(server.url) as ks:
        result = ks.run_model(ks.load(model.SerializeToString()), {"x": np.eye(2, dtype="float32")})
    np.testing.assert_array_equal(result.y, weights)


def test_onednn_is_conda_forges(image, server):
    (package,) = (image.root / "opt/kernelserve/conda-meta").glob("onednn-*-omp*.json")
    with Client(server.url) as ks:
        assert package.name.split("-")[1] == ks.info()["onednn"]


def test_the_user_is_not_root_and_the_root_is_read_only(image):
    assert image.run("id", "-u").strip() != "0"
    assert "Read-only file system" in image.run("touch", "/tmp/file", status=1)


def test_there_is_no_compiler(image):
    builder = re.compile(r"(.*-)?(cc|cc1|cc1plus|gcc|g\+\+|c\+\+|clang|as|ld|cmake|micromamba)")
    programs = [
        path for path in image.root.rglob("*") if path.is_file() and path.stat().st_mode & 1
    ]
    assert any(path.name == "kernelserve" for path in programs)
    assert [path for path in programs if builder.fullmatch(path.name)] == []


def test_it_will_not_listen_on_every_address_without_a_key(image):
    done = subprocess.run(image.entry_point(network=False), capture_output=True, timeout=60)
    assert done.returncode != 0
    assert b"--api-key" in done.stderr


def test_the_health_check_follows_the_server(image):
    with container(image, api_key=KEY, drain_delay=60) as server:
        check_health(image, server.port)
        stop(server)
        wait_until(lambda: not get(server, "/readyz"), "readiness to fail")
        assert "503" in check_health(image, server.port, status=1)


def test_the_health_check_works_with_tls(image, tmp_path):
    tmp_path.chmod(0o777)
    mounts = {"/tls": tmp_path}
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=service"
    image.run(*request.split(), "-keyout", "/tls/key", "-out", "/tls/cert", mounts=mounts)
    with container(image, mounts, tls_cert="/tls/cert", tls_key="/tls/key") as server:
        check_health(image, server.port, KERNELSERVE_TLS_CERT="/tls/cert")


@pytest.mark.parametrize(("quota", "threads"), [("100000", 1), ("max", None)])
def test_threads_follow_the_cpu_limit(image, tmp_path, quota, threads):
    # What a cgroup v2 container sees with `--cpus 1`, and with no limit.
    tmp_path.chmod(0o755)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    with container(image, {"/sys/fs/cgroup": tmp_path}) as server, Client(server.url) as ks:
        assert ks.info()["threads"] == (threads or len(os.sched_getaffinity(0)))


def test_a_stop_finishes_accepted_work_and_keeps_the_variables(image, tmp_path):
    # A new volume takes the owner of the folder that it is mounted on.
    owner = (image.root / "data").stat()
    os.chown(tmp_path, owner.st_uid, owner.st_gid)
    options = {"mounts": {"/data": tmp_path}}
    ones = np.ones((4096, 4096), np.float32)

    with container(image, **options) as server, Client(server.url, retry_for=0) as ks:
        epoch = ks.variable("kept", [1.0, 2.0]).epoch
        square = ks.put(ones)
        with ThreadPoolExecutor(1) as pool:
            long_call = pool.submit(ks.matmul, square, square)
            wait_until(lambda: b"requests_in_flight 2" in get(server, "/metrics"), "the call")
            stop(server)
            assert not long_call.done()
            assert (long_call.result().out == len(ones)).all()
        assert server.process.wait(60) == 0

    with container(image, **options) as server, Client(server.url) as ks:
        kept = ks.variable("kept")
        assert (kept.read().tolist(), kept.epoch) == ([1, 2], epoch)


def test_the_job_runs_in_an_image_without_the_server(server):
    with unpacked("localhost/kernelserve-sdk") as sdk:
        options = {"env": {"KERNELSERVE_URL": server.url}, "mounts": {"/job": DEPLOY}}
        assert "matches" in sdk.run(*sdk.config["Entrypoint"], "/job/job.py", **options)
        assert "No module named 'fastapi'" in sdk.run("python", "-c", "import fastapi", status=1)
