import pytest
import yaml

from deploy.tools import DEPLOY, compose_services, run

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def built():
    return run("kustomize", "build", DEPLOY / "kubernetes")


@pytest.fixture(scope="module")
def objects(built):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


@pytest.fixture(scope="module")
def pods(objects):
    """The pod template of each component."""
    templates = [each.get("spec", {}).get("template") for each in objects.values()]
    return {t["metadata"]["labels"]["app.kubernetes.io/component"]: t for t in templates if t}


def environment(pod):
    (container,) = pod["spec"]["containers"]
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def test_every_object_matches_its_schema(built, objects, tmp_path):
    file = tmp_path / "all.yaml"
    file.write_text(built)
    assert run("kubernetes-validate", "--strict", file).count(" passed ") == len(objects)

    file.write_text(built.replace("readinessProbe", "readynessProbe"))
    run("kubernetes-validate", "--strict", file, status=1)


@pytest.mark.parametrize("role", ["stateless", "variables"])
def test_replicas_have_the_settings_of_compose_and_the_key_from_a_secret(pods, role):
    secret = {"secretKeyRef": {"name": "kernelserve", "key": "api-key"}}
    expected = compose_services()[role]["environment"] | {"KERNELSERVE_API_KEY": secret}
    assert environment(pods[role]) == expected
    assert pods[role]["spec"]["enableServiceLinks"] is False


def test_every_pod_is_probed_limited_and_confined(pods):
    assert pods.keys() == {"proxy", "stateless", "variables"}
    for pod in pods.values():
        (container,) = pod["spec"]["containers"]
        assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
        assert container["livenessProbe"]["httpGet"]["path"] == "/healthz"
        assert container["resources"].keys() == {"requests", "limits"}
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_each_service_and_budget_selects_its_own_pods(objects, pods):
    for (kind, name), each in objects.items():
        if kind in ("Service", "PodDisruptionBudget"):
            selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
            selected = [
                component
                for component, pod in pods.items()
                if selector.items() <= pod["metadata"]["labels"].items()
            ]
            assert selected == [name.partition("-")[2] or "proxy"]


def test_only_stateless_replicas_are_autoscaled(objects):
    scaler = objects["HorizontalPodAutoscaler", "kernelserve-stateless"]
    target = scaler["spec"]["scaleTargetRef"]
    assert "replicas" not in objects[target["kind"], target["name"]]["spec"]
    assert objects["StatefulSet", "kernelserve-variables"]["spec"]["replicas"] == 1


def test_the_proxy_has_the_tested_configuration_and_names_real_services(objects, pods):
    (volume,) = pods["proxy"]["spec"]["volumes"]
    config = objects["ConfigMap", volume["configMap"]["name"]]["data"]["haproxy.cfg"]
    assert config == (DEPLOY / "proxy/haproxy.cfg").read_text()

    for role in "stateless", "variables":
        (port,) = objects["Service", f"kernelserve-{role}"]["spec"]["ports"]
        address = f"kernelserve-{role}.$(NAMESPACE).svc.cluster.local:{port['port']}"
        assert environment(pods["proxy"])[role.upper()] == address
