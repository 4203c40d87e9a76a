import json
import re
import shutil
import socket
from pathlib import Path

import pytest

from deploy.tools import DEPLOY, KEY, ROOT, compose, compose_services, run
from harness import wait_until
from kernelserve.settings import Settings
from onnx_models import parse


def test_hadolint_accepts_the_dockerfile():
    assert run("hadolint", "--failure-threshold=style", ROOT / "docker/Dockerfile") == ""


@pytest.mark.parametrize(
    ("profile", "added"),
    [("none", set()), ("job", {"job"}), ("monitoring", {"prometheus", "grafana"})],
)
def test_a_profile_adds_its_services(profile, added):
    assert set(compose_services(profile)) == {"prepare", "proxy", "stateless", "variables"} | added


def test_the_image_pins_the_major_version_of_onednn_that_the_build_accepts():
    major = re.search(r"find_package\(dnnl (\d+)", (ROOT / "native/onednn.cmake").read_text())[1]
    assert re.findall(r"onednn=([^=]*)=", (ROOT / "docker/Dockerfile").read_text()) == [
        f"{major}.*"
    ]


def test_without_a_key_the_file_loads_and_no_replica_can_be_created():
    services = compose_services(KERNELSERVE_API_KEY="")  # as `down` and `logs` load it
    assert services["prepare"]["working_dir"].startswith("set KERNELSERVE_API_KEY")
    assert compose_services()["prepare"]["working_dir"].startswith("/")
    for role in "stateless", "variables":
        waits_for = services[role]["depends_on"]["prepare"]
        assert waits_for["condition"] == "service_completed_successfully"


def test_the_builds_get_certificates_only_if_they_are_given(tmp_path):
    def bundles(**env):
        project = json.loads(compose("--profile=*", "config", "--format=json", **env))
        return {
            name: project["secrets"]["ca-bundle"]["file"]
            for name, service in project["services"].items()
            if {"source": "ca-bundle"} in service.get("build", {}).get("secrets", [])
        }

    file = str(tmp_path / "company.pem")
    builds = ["stateless", "variables", "job"]
    assert bundles(KERNELSERVE_CA_BUNDLE=file) == dict.fromkeys(builds, file)
    assert bundles() == {}


@pytest.fixture
def clone(tmp_path):
    """deploy/, as git makes it under umask 077."""
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    run("chmod", "-R", "go=", copy)
    return copy


def mounts(service, clone):
    binds = [each for each in service.get("volumes", []) if each["type"] == "bind"]
    return {each["target"]: clone / Path(each["source"]).relative_to(DEPLOY) for each in binds}


def prepare(clone, status=0, **env):
    """Run that service's script in BusyBox, with its mounts."""
    service = compose_services(**env)["prepare"]
    line = ["--ro-bind", "/usr", "/usr", "--ro-bind", "/bin", "/bin"]
    line += ["--ro-bind", "/lib", "/lib", "--ro-bind", "/lib64", "/lib64"]
    for target, source in mounts(service, clone).items():
        line += ["--bind", source, target]
    command = [word.replace("$$", "$") for word in service["entrypoint"]]
    return run("bwrap", *line, "/bin/busybox", *command, env=service["environment"], status=status)


def test_a_private_clone_is_opened_to_the_containers_but_a_users_model_is_not(clone):
    model = clone / "models/private.onnx"
    model.touch(0o600)
    prepare(clone)
    for service in compose_services().values():
        for source in mounts(service, clone).values():
            for path in [source] if source.name == "models" else [source, *source.rglob("*")]:
                needed = 0o005 if path.is_dir() else 0o004
                assert path.stat().st_mode & needed == needed, path
    assert model.stat().st_mode & 0o077 == 0


def test_a_relative_folder_of_models_must_exist_and_hold_something(clone):
    given = {"KERNELSERVE_MODELS": "./models"}
    assert "deploy/./models, which is empty" in prepare(clone, status=1, **given)
    (clone / "models/model.onnx").touch()
    prepare(clone, **given)

    for service in compose_services(**given).values():
        for each in service.get("volumes", []):
            assert each["target"] != "/models" or not each["bind"].get("create_host_path")


def test_the_proxys_health_check_ignores_http_proxy(cluster):
    _, *command = compose_services()["proxy"]["healthcheck"]["test"]
    command[-1] = command[-1].replace("8404", str(cluster.admin.port))
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        env = {"http_proxy": f"http://127.0.0.1:{refusing.getsockname()[1]}"}
        run("busybox", *command, env=env)
        assert "refused" in run("busybox", "wget", "-O-", command[-1], env=env, status=1)


def test_on_x86_no_replica_warns_of_reference_kernels(cluster):
    """test_arm.py has the other half."""
    for address, replica in cluster.replicas.items():
        assert json.loads(cluster.get(address, "/v1/info"))["reference_kernels"] is False
        assert "reference kernel" not in replica.log()


def test_a_model_dropped_into_the_folder_reaches_every_replica(cluster):
    def served():
        return {b"dropped" in cluster.get(address, "/v1/models") for address in cluster.replicas}

    file = cluster.volume("/models") / "dropped.onnx"
    file.write_bytes(parse("(float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString())
    wait_until(lambda: served() == {True}, "every replica to load it")
    file.unlink()
    wait_until(lambda: served() == {False}, "every replica to drop it")


def test_stateless_replicas_scale_and_the_one_for_variables_cannot():
    services = compose_services(KERNELSERVE_REPLICAS="7")
    assert services["stateless"]["deploy"]["replicas"] == 7
    assert "container_name" in services["variables"]


def test_replicas_get_the_key_and_only_settings_that_exist():
    known = {f"KERNELSERVE_{name.upper()}" for name in Settings.model_fields}
    services = compose_services()
    for role in "stateless", "variables":
        assert services[role]["environment"].keys() <= known
        assert services[role]["environment"]["KERNELSERVE_API_KEY"] == KEY


def test_ports_are_published_on_loopback_only():
    ports = [port for service in compose_services().values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_what_is_mounted_or_built_is_in_the_repository():
    for service in compose_services().values():
        paths = [each["source"] for each in service.get("volumes", []) if each["type"] == "bind"]
        if build := service.get("build"):
            paths.append(Path(build["context"], build["dockerfile"]))
        for path in paths:
            assert run("git", "-C", ROOT, "ls-files", path), f"{path} is not tracked"
