from pathlib import Path

import pytest

from deploy.tools import KEY, ROOT, compose, compose_services, run
from kernelserve.settings import Settings

pytestmark = pytest.mark.deploy


def test_hadolint_accepts_the_dockerfile():
    assert run("hadolint", "--failure-threshold=style", ROOT / "docker/Dockerfile") == ""


@pytest.mark.parametrize(
    ("profile", "added"),
    [("none", set()), ("job", {"job"}), ("monitoring", {"prometheus", "grafana"})],
)
def test_a_profile_adds_its_services(profile, added):
    assert set(compose_services(profile)) == {"proxy", "stateless", "variables"} | added


def test_compose_asks_for_a_missing_key():
    assert "KERNELSERVE_API_KEY" in compose("config", status=1, KERNELSERVE_API_KEY="")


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
