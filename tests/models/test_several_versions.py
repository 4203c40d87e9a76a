"""The versions that a version_policy names are served side by side, and a caller can pin one."""

import asyncio
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import decoders
from api.support import metric, samples
from harness import serve
from kernelserve.api.metrics.usage import BySubject, Subject
from kernelserve_client import AsyncClient, Client, KernelserveError, NotFound, Program
from runtime.support import infer, ok, refused
from served_models import encoder, save

ALL = "version_policy { all {} }"
ONE = np.ones(1, np.float32)
PROMPT = {"input_ids": decoders.prompt(5)}


def write(folder, *versions, policy=ALL, factor=None):
    """Each version adds `x` times its own number to its state."""
    for number in versions:
        p = Program()
        x, total = p.input("x", "float32", [1]), p.input("total", "float32", [1])
        p.output(y=total + x * (factor or number), after=total + x * (factor or number))
        p.save(folder / str(number), state={"total": "after"})
    (folder / "config.pbtxt").write_text(policy)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write(root / "all", 1, 2, 10)
    write(root / "latest", 1, 2, 3, policy="version_policy { latest { num_versions: 2 } }")
    write(root / "specific", 1, 2, 3, policy="version_policy { specific { versions: [1, 2] } }")
    write(root / "no_policy", 1, 2, policy="")
    write(root / "damaged", 1, 2, 3)
    (root / "damaged/2/model.json").write_text("{")
    for number in 1, 2:
        decoders.llama(root / f"llama/{number}", seed=number)
    (root / "llama/config.pbtxt").write_text(ALL)
    with serve("--models", root) as running:
        running.root = root
        yield running


@pytest.fixture
def ks(server):
    with Client(server.url, retry_for=0) as client:
        yield client


def factor(ks, name, version=None):
    return ks.run_model(name, {"x": ONE, "total": 0 * ONE}, version=version).y.item()


def served(server, name):
    return ok(server.request("GET", f"/v1/models/{name}"))["versions"]


def load(server, name):
    return server.request("POST", f"/v2/repository/models/{name}/load")


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("all", [1, 2, 10]),
        ("latest", [2, 3]),
        ("specific", [1, 2]),
        ("no_policy", [2]),
        ("damaged", [1, 3]),
    ],
)
def test_each_version_of_the_policy_answers_and_the_highest_is_the_default(
    server, ks, name, versions
):
    assert served(server, name) == [str(each) for each in versions]
    assert [factor(ks, name, each) for each in versions] == versions
    assert factor(ks, name) == versions[-1]


def test_a_version_that_is_not_served_is_refused_with_those_that_are(server, ks):
    error = refused(infer(server, "latest@1", x=ONE, total=ONE), 404, "model_not_found")
    assert (error["message"], error["versions"]) == (
        "latest serves version 2, 3, not '1'",
        ["2", "3"],
    )
    refused(infer(server, "nothing@1", x=ONE), 404, "model_not_found")
    refused(server.request("DELETE", "/v1/models/all@1"), 422, "invalid_request")
    for wrong in -1, 1.0, True, "1/generate":
        with pytest.raises(ValueError, match="whole number"):
            factor(ks, "all", wrong)


def test_tritons_client_pins_a_version(server):
    inputs = [triton.InferInput(n, [1], "FP32").set_data_from_numpy(ONE) for n in ("x", "total")]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        for asked, ran in ("", "3"), ("1", "1"), ("1", "1"), ("3", "3"):
            result = client.infer("damaged", inputs, model_version=asked)
            assert result.as_numpy("y") == 1 + int(ran)
            assert result.get_response()["model_version"] == ran
            assert result.get_response()["model_name"] == "damaged"
        assert client.get_model_metadata("damaged")["versions"] == ["1", "3"]
        assert client.get_model_metadata("damaged", "1")["versions"] == ["1"]
        assert client.get_model_config("damaged", "1")["name"] == "damaged"
        assert [client.is_model_ready("damaged", n) for n in "1234"] == [True, False, True, False]
        with pytest.raises(InferenceServerException, match=r"version 2 of 'damaged'.*model\.json"):
            client.infer("damaged", inputs, model_version="2")

        index = [e for e in client.get_model_repository_index() if e["name"] == "damaged"]
        assert [(e["version"], e["state"], "reason" in e) for e in index] == [
            ("1", "READY", False),
            ("2", "UNAVAILABLE", True),
            ("3", "READY", False),
        ]

        def counts(version=""):
            entries = client.get_inference_statistics("damaged", version)["model_stats"]
            return {each["version"]: each["inference_count"] for each in entries}

        before = counts()
        client.infer("damaged", inputs, model_version="1")
        assert counts() == before | {"1": before["1"] + 1} and counts("3") == {"3": before["3"]}


def test_generations_and_sequences_pin_a_version(server, ks):
    async def streamed(version):
        async with AsyncClient(server.url) as client:
            return [t async for t in client.stream("llama", PROMPT, version=version, **options)]

    options = {"max_new_tokens": 6, "stop_tokens": []}
    old, new = (
        decoders.Reference(server.root / f"llama/{n}").greedy(PROMPT["input_ids"], 6)
        for n in (1, 2)
    )
    assert old != new
    assert list(ks.generate("llama", PROMPT, **options).tokens) == new
    assert list(ks.generate("llama", PROMPT, version=1, **options).tokens) == old
    assert (
        list(ks.stream("llama", PROMPT, version="1", **options)) == old == asyncio.run(streamed(1))
    )
    with ks.sequence("all", version=2) as steps:
        assert [steps.run({"x": ONE}).y.item() for _ in range(3)] == [2, 4, 6]


def test_a_reload_adds_and_drops_versions_and_leaves_the_others(server, ks):
    folder, latest = server.root / "rolled", "version_policy { latest { num_versions: 2 } }"
    write(folder, 1, 2, policy=latest)
    ok(load(server, "rolled"))
    with ks.sequence("rolled", version=1) as pinned, ks.sequence("rolled") as unpinned:
        assert [each.run({"x": ONE}).y.item() for each in (pinned, unpinned)] == [1, 2]
        write(folder, 3, policy=latest)
        ok(load(server, "rolled"))
        assert served(server, "rolled") == ["2", "3"]
        with pytest.raises(NotFound):
            factor(ks, "rolled", 1)
        # A sequence ends on the version that it started on, and is counted there.
        assert [each.run({"x": ONE}).y.item() for each in (pinned, unpinned)] == [2, 4]
    assert metric(server, "model_seconds_count", model="rolled", version="3") == 0
    assert metric(server, "model_seconds_count", model="rolled", version="2") == 3

    write(folder, 2, policy=ALL, factor=20)
    (folder / "3/model.json").write_text("{")
    assert "version 3" in load(server, "rolled").body["error"]
    assert [factor(ks, "rolled", n) for n in (1, 2, 3, None)] == [1, 20, 3, 3]

    write(folder, 4, policy="version_policy { specific { versions: 4 } }")
    (folder / "4/model.json").write_text("{")
    assert "version 4" in load(server, "rolled").body["error"]
    assert served(server, "rolled") == ["1", "2", "3"]  # rather than nothing

    for number in "34":
        shutil.rmtree(folder / number)
    write(folder, policy="")
    ok(load(server, "rolled"))
    assert served(server, "rolled") == ["2"]


def test_a_new_version_is_warmed_and_the_others_are_left_alone(server):
    write(folder := save(encoder(1), server.root / "grown/1/model.onnx").parents[1])
    ok(load(server, "grown"))
    ok(server.request("DELETE", "/v1/cache"))
    save(encoder(2), folder / "2/model.onnx")
    ok(load(server, "grown"))
    assert served(server, "grown") == ["1", "2"]
    assert metric(server, "cache_entries") == 1


def test_metrics_tell_versions_apart_and_take_no_label_from_a_caller(server, ks):
    def counts():
        return np.array(
            [
                [metric(server, name, model=model, version=version) for version in ("1", "2", "")]
                for name, model in [
                    ("model_seconds_count", "specific"),
                    ("model_errors_total", "specific"),
                    ("first_token_seconds_count", "llama"),
                ]
            ]
        )

    before, seconds = counts(), metric(server, "first_token_seconds_sum", version="1")
    for version in 1, 2, None:
        factor(ks, "specific", version)
    for name in "specific@1", "specific@77", "specific@secret", "secret":
        with pytest.raises(KernelserveError):
            ks.run_model(name, {})
    first_token_us = ks.generate("llama", PROMPT, version=1).timing.first_token_us
    list(ks.stream("llama", PROMPT, max_new_tokens=2))

    assert (counts() - before).tolist() == [[1, 2, 0], [1, 0, 2], [1, 1, 0]]
    after = metric(server, "first_token_seconds_sum", version="1")
    assert after - seconds == pytest.approx(first_token_us / 1e6)
    labels = {value for sample in samples(server) for value in sample.labels.values()}
    assert not [each for each in labels if "@" in each or each in ("77", "secret")]


def test_the_series_of_versions_that_have_gone_are_bounded():
    series = BySubject(SimpleNamespace(named={"m@0": None}), list)
    for number in range(200):
        series[Subject("model", "m", str(number))].append(number)
    assert len(series) < 40 and series[Subject("model", "m", "0")] == [0]
