"""TLS and Unix sockets, on a real server."""

import subprocess

import pytest
from numpy.testing import assert_array_equal

import kernelserve_client as sdk
from harness import serve

SELF_SIGN = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out cert.pem "
    "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    subprocess.run(SELF_SIGN.split(), cwd=folder, check=True, capture_output=True)
    tls = ("--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem")
    with serve(*tls, "--api-key", "secret") as server:
        yield server.url, folder / "cert.pem"


def test_tls_carries_small_and_large_tensors(connect, secure, random):
    url, ca_file = secure
    ks = connect(url, ca_file=ca_file, api_key="secret")
    for x in (random(3), random(2000, 1000), random(3)):
        assert_array_equal(ks.add(x, x).out, 2 * x)


def test_an_untrusted_certificate_or_a_wrong_name_is_refused(connect, secure):
    url, ca_file = secure
    with pytest.raises(sdk.Unavailable, match="ca_file"):
        connect(url, timeout=None, retry_for=1e9).info()
    with pytest.raises(sdk.Unavailable, match="mismatch"):
        connect(url.replace("127.0.0.1", "localhost"), ca_file=ca_file).info()


def test_a_wrong_key_is_reported_even_during_a_large_upload(connect, secure, random):
    url, ca_file = secure
    with pytest.raises(sdk.Unauthorized):
        connect(url, ca_file=ca_file, api_key="wrong", retry_for=0).relu(random(4000, 1000))


def test_a_unix_socket_works_like_tcp(tmp_path_factory, random):
    path, x = tmp_path_factory.mktemp("uds") / "socket", random(1000, 1000)
    with serve("--uds", path), sdk.Client(f"unix://{path}") as ks:
        assert_array_equal(ks.add(x, x).out, 2 * x)
