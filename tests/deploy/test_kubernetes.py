import math
import re
import shutil

import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

from deploy.cluster import Cluster
from deploy.tools import DEPLOY, KEY, ROOT, compose_services, documented, run
from harness import serve
from kernelserve_client import Client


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


def test_the_documented_commands_push_the_image_that_the_pods_pull(tmp_path):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    recorders = """
        docker() { echo "$@" >>docker.log; }
        kubectl() { if [ "$1 $2" = "apply -k" ]; then kustomize build "$3" >applied.yaml; fi; }
    """
    script = f"cd {tmp_path}; {recorders} {documented('Kubernetes')}"
    run("bash", "-euc", script, env={"KERNELSERVE_API_KEY": KEY})

    build, push = (line.split() for line in (tmp_path / "docker.log").read_text().splitlines())
    pulled = re.findall(r"image: (.*kernelserve.*)", (tmp_path / "applied.yaml").read_text())
    assert pulled == [push[-1]] * 2
    assert build[build.index("-t") + 1] == push[-1]


def test_a_rolling_update_fits_on_two_small_nodes(objects, pods):
    # What the kubelet and the cluster's own pods may leave of 2 vCPUs and 4 GiB.
    nodes = [{"cpu": 1200, "memory": 2.25 * 2**30} for _ in range(2)]
    proxies = objects["Deployment", "kernelserve-proxy"]["spec"]["replicas"]
    stateless = objects["HorizontalPodAutoscaler", "kernelserve-stateless"]["spec"]["minReplicas"]
    counts = {"variables": 1, "stateless": math.ceil(stateless * 1.25), "proxy": proxies + 1}
    for role, count in counts.items():
        requests = pods[role]["spec"]["containers"][0]["resources"]["requests"]
        cpu = requests["cpu"]
        needs = {
            "cpu": int(cpu[:-1]) if cpu.endswith("m") else 1000 * float(cpu),
            "memory": TypeAdapter(ByteSize).validate_python(requests["memory"] + "B"),
        }
        for _ in range(count):
            node = max(nodes, key=lambda each: each["cpu"])
            node |= {name: node[name] - needs[name] for name in needs}
            assert min(node.values()) >= 0, f"no room for a {role} pod"


def test_an_ipv6_only_pod_passes_its_probes_and_serves(pods, tmp_path):
    def curl(port, path):
        run("curl", "-fsS", "--noproxy", "*", f"http://[::1]:{port}{path}")

    listen = {
        name: re.sub(r":\d+(?=,|$)", f":{{{at}}}", environment(pods["proxy"])[name])
        for at, name in enumerate(["LISTEN", "ADMIN_LISTEN"])
    }
    with Cluster(tmp_path) as cluster:
        cluster.start(**{name: each.replace("$(POD_IP)", "::1") for name, each in listen.items()})
        cluster.add("stateless", address="::1")  # DNS has only an AAAA record for it
        curl(cluster.admin.port, "/readyz")
        with Client(f"http://[::1]:{cluster.proxy.port}", api_key=KEY) as ks:
            assert ks.add([1.0], [2.0]).out.tolist() == [3]

    host = re.search(r"KERNELSERVE_HOST=(\S+)", (ROOT / "docker/Dockerfile").read_text())[1]
    with serve(env={"KERNELSERVE_HOST": host, "KERNELSERVE_API_KEY": KEY}) as replica:
        curl(replica.port, "/readyz")
        assert replica.request("GET", "/readyz").status == 200  # the image's own check is IPv4
