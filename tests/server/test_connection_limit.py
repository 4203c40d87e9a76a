"""More connections than the server has file descriptors for."""

import contextlib
import resource
import socket
import ssl
import subprocess

import numpy as np
import pytest

from api.support import head, occupy, receive, send
from harness import PATIENCE, serve
from kernelserve_client import Client

FILES = 100
PATIENT = ("--io-timeout", 1000, "--keep-alive-timeout", 1000)  # so that no timer makes room


def limit_files(server):
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (FILES, FILES))


def tls_flags(folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return "--tls-key", key, "--tls-cert", certificate


@pytest.mark.parametrize("kind", ["silent", "headers", "upload", "unix", "handshake", "tls"])
def test_idle_connections_starve_neither_probes_nor_checkpoints(tmp_path, kind):
    tls = tls_flags(tmp_path) if kind in ("handshake", "tls") else ()
    ca_file = tls[-1] if tls else None
    flags = ("--data-dir", tmp_path, "--uds", tmp_path / "socket", "--drain-timeout", 0)
    with contextlib.ExitStack() as stack, serve(*flags, *PATIENT, *tls) as server:
        limit_files(server)
        context = ssl.create_default_context(cafile=ca_file) if tls else None
        for _ in range(FILES + 20):
            if kind == "unix":
                stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(tmp_path / "socket"))
                continue
            sent = {"headers": b"GET / HTTP/1.1\r\n", "upload": head(length=100)}.get(kind, b"")
            idle = stack.enter_context(send(server, sent))
            if kind == "tls":
                stack.enter_context(context.wrap_socket(idle, server_hostname="127.0.0.1"))

        with Client(server.url, retry_for=0, ca_file=ca_file, timeout=PATIENCE) as ks:
            assert ks.info()["threads"]
            total = ks.variable("total", np.zeros(1, np.float32))
            assert list(ks.checkpoint()["variables"]) == ["total"]
            total.assign([1])  # for the last checkpoint
        server.wait_for_log("ulimit -n")
    assert server.process.returncode == 0


def test_a_connection_at_work_is_not_cut():
    with contextlib.ExitStack() as stack, serve("--threads", 1, *PATIENT) as server:
        limit_files(server)
        working = stack.enter_context(occupy(server))
        for _ in range(2 * FILES):
            stack.enter_context(send(server, b""))
        assert server.request("GET", "/healthz").status == 200
        assert receive(working).status == 200
