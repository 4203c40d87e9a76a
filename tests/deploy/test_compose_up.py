"""Runs compose.yaml on Docker, in an emulated machine.

The tests share one deployment, and run in order. It comes from a clone made under umask 077, on a
host that gives every container an http_proxy.
"""

import json
import re
import tarfile
import time

import pytest

from deploy.container import buildah
from deploy.guest import boot
from deploy.tools import ROOT, documented, locate, run
from onnx_models import parse

pytestmark = pytest.mark.timeout(3600)

COMPOSE = "docker compose -f deploy/compose.yaml"
WITH_KEY = "export KERNELSERVE_API_KEY=$(cat /root/key);"
CURL = 'curl -fsS -H "Authorization: Bearer $(cat /root/key)"'


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("guest")
    with tarfile.open(scratch / "clone", "w", dereference=True) as clone:
        for name in run("git", "-C", ROOT, "ls-files", "deploy", "docker", "tests/deploy").split():
            clone.add(ROOT / name, name)
        clone.add(locate("prometheus"), "prometheus")
    images = ["kernelserve", "kernelserve-sdk"]
    for name in images:
        buildah("push", f"localhost/{name}", f"docker-archive:{scratch / name}:{name}")

    with boot(ROOT / "build/guest", scratch, *(scratch / n for n in ["clone", *images])) as guest:
        guest.run(SET_UP)
        yield guest


# Compose builds only an image that is not there, and the guest has no network to build with.
SET_UP = """
    umask 077
    tar -xf /dev/vdb --no-same-permissions --no-same-owner
    tests/deploy/stand-ins.sh
    docker load </dev/vdc
    docker tag kernelserve kernelserve-stateless
    docker tag kernelserve kernelserve-variables
    mkdir -p .docker
    echo '{"proxies": {"default": {"httpProxy": "http://127.0.0.1:9"}}}' >.docker/config.json
"""


def eventually(condition):
    while not condition():
        time.sleep(2)


def replicas(guest):
    """The address of each running replica, by its container's ID."""
    form = "{{.Id}} {{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
    found = guest.run(f"docker inspect -f '{form}' $({COMPOSE} ps -q stateless variables)")
    return dict(line.split() for line in found.splitlines())


def test_the_documented_commands_start_it_and_add(guest):
    keep_key = "trap 'echo $KERNELSERVE_API_KEY >/root/key' EXIT\n"
    assert re.search(
        r'"data": ?\[11(\.0)?, ?12', guest.run(keep_key + documented("Docker Compose"))
    )
    assert len(replicas(guest)) == 3


def test_a_model_dropped_into_the_folder_reaches_every_replica(guest):
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    guest.write("deploy/models/dropped.onnx", model.SerializeToString())
    guest.run("chmod a+r deploy/models/dropped.onnx")
    for address in replicas(guest).values():
        eventually(lambda at=address: "dropped" in guest.run(f"{CURL} http://{at}:8000/v1/models"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("", "set KERNELSERVE_API_KEY to a secret"),
        (f"{WITH_KEY} KERNELSERVE_MODELS=build/models", "/root/deploy/build/models"),
    ],
)
def test_a_wrong_setting_is_named_and_leaves_the_replicas_running(guest, settings, complaint):
    before = replicas(guest)
    assert complaint in guest.run(f"{settings} {COMPOSE} up --wait", fails=True)
    assert replicas(guest) == before


def test_the_job_runs(guest):
    guest.run("docker load </dev/vdd; docker tag kernelserve-sdk kernelserve-job")
    assert "matches NumPy" in guest.run(f"{WITH_KEY} {COMPOSE} run --rm job")


def test_prometheus_finds_every_replica_and_the_proxy(guest):
    guest.run(f"{WITH_KEY} {COMPOSE} --profile monitoring up --wait prometheus")
    query = "curl -s http://127.0.0.1:9090/api/v1/targets || true"
    eventually(lambda: guest.run(query).count('"health":"up"') == 4)


def test_logs_and_down_need_no_key_and_variables_outlive_them(guest):
    variable = f"{CURL} -H 'Kernelserve-State: 1' http://127.0.0.1:8000/v1/tensors/kept"
    guest.run(f"""{variable} -X PUT -d '[4, 5]'""")
    before = json.loads(guest.run(variable))
    assert "ready to serve" in guest.run(f"{COMPOSE} logs")
    guest.run(f"{COMPOSE} --profile monitoring down")
    assert guest.run("docker ps -aq") == ""

    guest.run(f"{WITH_KEY} KERNELSERVE_REPLICAS=1 {COMPOSE} up --wait")
    assert len(replicas(guest)) == 2
    eventually(lambda: "kept" in guest.run(f"{variable} || true"))
    assert json.loads(guest.run(variable)) == before
    guest.run(f"{COMPOSE} down --volumes")
    assert "kernelserve_variables" not in guest.run("docker volume ls")


def test_a_relative_folder_that_is_empty_is_refused(guest):
    guest.run(f"mkdir deploy/empty; {WITH_KEY} KERNELSERVE_MODELS=empty {COMPOSE} up --wait", True)
    assert "deploy/empty, which is empty" in guest.run(f"{COMPOSE} logs prepare")
    guest.run(f"{COMPOSE} down")


def test_the_build_sees_certificates_only_if_they_are_given(guest):
    # The real Dockerfile needs a network, so this one has only its way of mounting them.
    mount = re.search(r"--mount=\S+,target=(\S+)", (ROOT / "docker/Dockerfile").read_text())
    base = re.search(r"haproxy:\d\S*", (ROOT / "deploy/compose.yaml").read_text())[0]
    steps = f"FROM {base}\nUSER 0:0\nRUN {mount[0]} cat {mount[1]} || echo found $((1 - 1))\n"
    guest.write("docker/Dockerfile", steps.encode())
    guest.write("company.pem", b"the company's certificate\n")
    build = f"{COMPOSE} --progress plain build --no-cache variables"
    assert "found 0" in guest.run(build)
    assert "the company's" in guest.run(f"KERNELSERVE_CA_BUNDLE=/root/company.pem {build}")
