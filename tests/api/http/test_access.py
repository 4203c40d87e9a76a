"""The API key, TLS, and the defences against web pages."""

import base64
import contextlib
import http.client
import json
import ssl
import subprocess

import numpy as np
import pytest

from api.support import ADD, added, refusal
from harness import PATIENCE, serve
from kernelserve.api.http.access import Access
from kernelserve.errors import ServiceError
from kernelserve.settings import Settings

KEY = "correct-horse"
BEARER = {"Authorization": f"Bearer {KEY}"}
HEALTH = ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A server with a key and TLS, whose `request` speaks TLS."""
    certificate = tmp_path_factory.mktemp("tls") / "certificate.pem"
    key = certificate.with_name("key.pem")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--max-body-bytes", "16MiB")
    with serve(*flags, env={"KERNELSERVE_API_KEY": f"{KEY}\n"}) as server:
        context = ssl.create_default_context(cafile=certificate)
        server.connect = lambda: http.client.HTTPSConnection(
            "127.0.0.1", server.port, context=context, timeout=PATIENCE
        )
        yield server
        assert KEY not in server.log()
    assert server.process.returncode == 0


def test_everything_but_health_checks_needs_the_key(locked):
    paths = locked.request("GET", "/openapi.json", headers=BEARER).body["paths"]
    others = {"/docs": ["get"], "/docs/assets/swagger-ui.css": ["get"], "/openapi.json": ["get"]}
    with contextlib.closing(locked.connect()) as connection:
        for path, methods in (paths | others | {"/none": ["get"]}).items():
            for method in methods:
                connection.request(method.upper(), path)
                response = connection.getresponse()
                assert response.status == (200 if path in HEALTH else 401), path
                assert KEY.encode() not in response.read()


@pytest.mark.parametrize("offered", [KEY, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}é"])
def test_a_wrong_key_is_refused(locked, offered):
    reply = locked.request("POST", "/v1/ops/add", ADD, {"Authorization": offered})
    assert refusal(reply) == (401, "unauthorized")
    assert reply.headers["WWW-Authenticate"].startswith("Bearer")


def test_large_tensors_cross_tls_and_refusals_do_too(locked):
    body = {"inputs": {"x": (x := np.arange(3 << 20, dtype=np.float32)), "y": 1}}
    reply = locked.request("POST", "/v1/ops/add", body, BEARER)
    np.testing.assert_array_equal(reply.body["outputs"]["out"], x + 1)
    assert refusal(locked.request("POST", "/v1/ops/add", body)) == (401, "unauthorized")
    assert locked.request("POST", "/v1/ops/add", bytes(32 << 20), BEARER).status == 413


def test_the_key_is_a_password_for_the_docs_and_nothing_else(locked):
    basic = {"Authorization": b"Basic " + base64.b64encode(f"anyone:{KEY}".encode())}
    assert locked.request("GET", "/docs").headers["WWW-Authenticate"].startswith("Basic")
    assert locked.request("GET", "/docs", headers=basic).status == 200
    assert locked.request("GET", "/v1/info", headers=basic).status == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"},
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
    ids=str,
)
def test_a_web_page_cannot_drive_or_read_a_server(small, headers):
    assert refusal(small.request("POST", "/v1/ops/add", ADD, headers)) == (403, "forbidden")
    assert refusal(small.request("GET", "/v1/tensors", None, headers)) == (403, "forbidden")


@pytest.mark.parametrize("host", ["localhost:80", "[::1]:80", "127.0.0.1", "replica", "KS.example"])
def test_the_servers_own_page_may_call_it(small, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert added(small.request("POST", "/v1/ops/add", ADD, headers))


@pytest.mark.parametrize(
    "name",
    ["..", "..%2Fout", "a/b", "a%2F", "a%0A", "a%0D%0AX-Forged:%201", "a%00", "%FF", "a" * 200],
)
def test_a_name_cannot_leave_its_folder_or_alter_a_header_or_log_line(small, name):
    stored = small.request("PUT", f"/v1/tensors/{name}", np.float32([1]))
    assert refusal(stored) == (422, "invalid_name") and "X-Forged" not in stored.headers
    ran = small.request("POST", f"/v1/models/{name}", ADD)
    assert ran.status in (404, 422)
    small.wait_for_log(ran.headers["X-Request-Id"] + ".*\n")
    assert all(json.loads(line)["message"] for line in small.log().splitlines())


def test_beyond_loopback_only_browsers_are_held_to_known_hosts():
    access = Access(Settings(allow_no_key=True), loopback=False)
    headers = {b"host": b"kernelserve.jobs.svc"}
    access.check("/v1/tensors", headers)
    with pytest.raises(ServiceError, match="--allowed-hosts"):
        access.check("/v1/tensors", headers | {b"user-agent": b"Mozilla/5.0"})
