import json
import shutil
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml

import decoders
from deploy.tools import DEPLOY, KEY, background, free_port, get, run
from harness import wait_until
from kernelserve_client import Client, KernelserveError

MONITORING = DEPLOY / "monitoring"


@pytest.fixture
def config_file(tmp_path):
    """The shipped configuration, with the key where this machine can read it."""
    (tmp_path / "api_key").write_text(KEY)
    file = tmp_path / "prometheus.yml"
    file.write_text((MONITORING / file.name).read_text().replace("/run/secrets", str(tmp_path)))
    return file


@pytest.fixture
def prometheus(cluster, config_file, tmp_path):
    """Scrapes the cluster. Its targets are listed, since it could ask only the system's DNS."""
    config = yaml.safe_load(config_file.read_text())
    config["global"]["scrape_interval"] = "1s"
    replicas, proxy = config["scrape_configs"]
    replicas["static_configs"] = [
        {"targets": [f"{address}:{cluster.port}"], "labels": {"__meta_dns_name": role}}
        for role in replicas.pop("dns_sd_configs")[0]["names"]
        for address in cluster.addresses(role)
    ]
    proxy["static_configs"] = [{"targets": [f"127.0.0.1:{cluster.admin.port}"]}]
    config_file.write_text(yaml.safe_dump(config))

    port = free_port()
    flags = [f"--config.file={config_file}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    with background("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}", port=port) as p:
        wait_until(lambda: get(p, "/-/ready"), "Prometheus")
        yield p


def query(prometheus, expression):
    expression = expression.replace("$__rate_interval", "1m")
    reply = prometheus.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
    assert reply.status == 200, reply.body
    return reply.body["data"]["result"]


def test_promtool_accepts_the_configuration(config_file):
    assert "SUCCESS" in run("promtool", "check", "config", config_file)


@pytest.fixture
def generated(cluster):
    """One replica has generated, and has refused a call of that model."""
    decoders.llama(folder := cluster.volume("/models") / "monitored")
    url = f"http://{cluster.addresses('stateless')[0]}:{cluster.port}"
    with Client(url, api_key=KEY) as replica:
        replica.reload()
        replica.generate("monitored", {"input_ids": [1]})
        with pytest.raises(KernelserveError):
            replica.generate("monitored", {})
        yield
        shutil.rmtree(folder)
        replica.reload()


def test_every_query_of_the_dashboard_finds_data(cluster, ks, generated, prometheus):
    ks.relu(np.ones(4, np.float32))
    assert cluster.proxy.request("GET", "/v1/info").status == 401
    scraped_twice = "sum_over_time(up[1m]) >= 2"
    wait_until(lambda: len(query(prometheus, scraped_twice)) == 4, "three replicas and the proxy")
    assert len(query(prometheus, 'up{role="stateless"}')) == 2

    dashboard = json.loads((MONITORING / "grafana/dashboards/kernelserve.json").read_text())
    provisioned = yaml.safe_load((MONITORING / "grafana/datasources/prometheus.yaml").read_text())
    assert dashboard["panels"]
    for panel in dashboard["panels"]:
        assert panel["datasource"]["uid"] == provisioned["datasources"][0]["uid"]
        for target in panel["targets"]:
            assert query(prometheus, target["expr"]), f"{panel['title']}: {target['expr']}"
