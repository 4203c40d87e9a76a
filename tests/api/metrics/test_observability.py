"""Metrics, logs, and the page that documents them."""

import json
import re
from pathlib import Path

from api.support import ADD, added, metric, samples
from kernelserve.errors import STATUS
from kernelserve.settings import DERIVED, Settings

OPERATIONS = (Path(__file__).parents[3] / "docs" / "operations.md").read_text()


def rows(pattern):
    """The page's table rows whose first cell matches, by that cell."""
    found = re.findall(rf"^\| `({pattern})` \|(.*)\|$", OPERATIONS, re.MULTILINE)
    return {first: [cell.strip() for cell in rest.split("|")] for first, rest in found}


def log_entry(server, request_id):
    return json.loads(server.wait_for_log(rf'.*"{request_id}".*\n')[0])


def test_a_call_is_counted_and_timed(small):
    labels = {"route": "/v1/ops/{op}", "target": "add", "status": "200"}

    def counts():
        return (
            metric(small, "requests_total", **labels),
            metric(small, "batch_size_count"),
            metric(small, "phase_seconds_sum", phase="total"),
        )

    before = counts()
    total_us = small.call("add", ADD["inputs"])["timing"]["total_us"]
    requests, batches, seconds = (now - then for now, then in zip(counts(), before, strict=True))
    assert (requests, batches) == (1, 1) and abs(seconds * 1e6 - total_us) < 0.01
    assert "1e-05" in {sample.labels.get("le") for sample in samples(small)}


def test_a_call_falls_into_every_bucket_that_reaches_its_value(small):
    def buckets(name, phase=None):
        return {
            float(sample.labels["le"]): sample.value
            for sample in samples(small)
            if sample.name == f"kernelserve_{name}_bucket" and sample.labels.get("phase") == phase
        }

    times, sizes = buckets("phase_seconds", "total"), buckets("batch_size")
    seconds = small.call("add", ADD["inputs"])["timing"]["total_us"] / 1e6
    assert buckets("phase_seconds", "total") == {le: n + (seconds <= le) for le, n in times.items()}
    assert buckets("batch_size") == {le: n + 1 for le, n in sizes.items()}
    assert list(sizes) == [1, 2, 4, 8, 16, 32, 64, 128, float("inf")]


def test_callers_cannot_invent_labels(small):
    for path in ("/v1/ops/", "/v1/models/", "/v1/tensors/", "/", "/v2/models/"):
        small.request("POST", f"{path}invented", ADD)
        small.request("GET", f"{path}invented")
    assert b"invented" not in small.request("GET", "/metrics").body


def test_a_refusal_is_logged_under_the_id_in_its_reply(server):
    reply = server.request("POST", "/v1/ops/none", ADD, {"X-Request-Id": 'not "safe"'})
    entry = log_entry(server, reply.headers["X-Request-Id"])
    expected = {"path": "/v1/ops/none", "status": 404, "code": "operator_not_found"}
    assert expected.items() <= entry.items() and "safe" not in entry["request_id"]


def test_a_success_is_logged_only_if_its_caller_traces_it(server):
    quiet = server.request("POST", "/v1/ops/add", ADD)
    traced = server.request("POST", "/v1/ops/add", ADD, {"X-Request-Id": "job-7"})
    assert added(traced) and traced.headers["X-Request-Id"] == "job-7"
    assert log_entry(server, "job-7")["status"] == 200
    assert f'"{quiet.headers["X-Request-Id"]}"' not in server.log()


def test_the_page_lists_every_setting_with_its_default(monkeypatch):
    monkeypatch.delenv("KERNELSERVE_DATA_DIR")
    listed = {flag[2:].replace("-", "_"): cells[0] for flag, cells in rows(r"--[a-z-]+").items()}
    assert listed.keys() == Settings.model_fields.keys()
    assert {name for name, default in listed.items() if "derived" in default} == DERIVED
    defaults = {name: listed[name] for name in listed.keys() - DERIVED if listed[name] != "none"}
    assert Settings(**defaults).model_dump() == Settings().model_dump()
    assert defaults.keys() | DERIVED == {name for name, x in Settings() if x not in (None, "")}


def test_the_page_lists_every_error_with_its_status():
    listed = {code: cells[0] for code, cells in rows(r"[a-z_]+").items() if cells[0].isdigit()}
    assert listed == {code: str(status) for code, status in STATUS.items()}


def test_the_page_lists_every_metric(small):
    small.request("GET", "/none")
    text = small.request("GET", "/metrics").body.decode()
    served = dict(re.findall(r"^# TYPE (kernelserve_\w+) (\w+)", text, re.MULTILINE))
    assert {name: cells[0] for name, cells in rows(r"kernelserve_\w+").items()} == served
