"""The status page, as text. tests/browser opens it."""

import html
import json
import os
import re
import subprocess

import numpy as np
import pytest

import decoders
import served_models
import text_models
from api.support import metric
from cpus import capped
from harness import serve, wait_until
from kernelserve.api.pages import status
from kernelserve_client import Client, Program
from onnx_models import parse

KEY = {"KERNELSERVE_API_KEY": "open sesame"}
BEARER = {"Authorization": "Bearer open sesame"}
ODD_NAME = 'it\'s <b>"$(touch made)"</b> %s \\n é'


def page(server, headers=None):
    reply = server.request("GET", "/", headers=headers)
    assert (reply.status, reply.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    return reply.body.decode()


def section(text, name):
    """Its words, without the markup."""
    found = re.search(f'<section id="{name}">(.*?)</section>', text, re.DOTALL)
    return " ".join(html.unescape(re.sub("<.*?>", " ", found[1])).split()) if found else ""


def commands(text):
    return [html.unescape(each) for each in re.findall('"command">(.*?)</pre>', text, re.DOTALL)]


def outputs(command, folder):
    printed = subprocess.check_output(["sh", "-c", command], cwd=folder, env=os.environ | KEY)
    return json.loads(printed)["outputs"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    served_models.save(served_models.encoder(), models / "encoder.onnx")
    text = """(float[n, 3, h, w] image, bool flip, float[0, 2] none) => (y, z) {
        seen = Conv<strides = [4, 4]>(image, kernel)
        y = Where(flip, seen, seen)
        z = Relu(none)
    }"""
    served_models.save(parse(text, kernel=np.ones((1, 3, 200, 200), "f4")), models / "image.onnx")
    masked = parse("(int64[batch, seq] mask) => (int64[batch, seq] y) { y = Neg(mask) }")
    served_models.save(masked, models / "masked" / "model.onnx")
    (models / "masked" / "model.json").write_text('{"format_version": 2, "skip_padding": "mask"}')
    odd = Program()
    odd.output(y=odd.input(ODD_NAME, "float32", ["<i>n</i>"]) + odd.input("x", "float32", [40]))
    odd.save(models / "odd")
    return models


@pytest.fixture(scope="module")
def locked(folder):
    with serve("--models", folder, env=KEY) as server:
        yield server


def test_each_models_command_runs_as_it_is_shown(locked, tmp_path):
    text = page(locked, BEARER)
    encoder, image, masked, odd = (outputs(each, tmp_path) for each in commands(text))
    assert encoder["hidden"]["data"] == served_models.encoded([[0]]).ravel().tolist()
    assert image["y"]["shape"] == [1, 1, 7, 7]  # at the first side that the kernel fits: 224
    assert masked["y"]["data"] == [-1] and "skip_padding: mask" in text
    assert odd["y"]["data"] == [2] * 40
    assert "sesame" not in text and not list(tmp_path.iterdir())


def test_names_stay_text(locked):
    text = page(locked, BEARER | {"Host": "<u>"})
    assert f"{ODD_NAME}: float32 [<i>n</i>]" in html.unescape(text)
    assert not re.search("<[biu]>", text)


def test_the_page_needs_the_key(locked):
    refused = locked.request("GET", "/")
    assert refused.status == 401 and refused.headers["WWW-Authenticate"].startswith("Basic")
    assert "as the password" in refused.body["error"]["message"]
    assert "as the password" in section(page(locked, BEARER), "models")


def test_without_models_it_shows_an_operator(server, tmp_path):
    command, *_ = commands(page(server))  # other tests may have left uploads
    assert outputs(command, tmp_path)["out"]["data"] == [11, 22, 13, 24]
    proxied, *_ = commands(page(server, {"Host": "localhost:443", "X-Forwarded-Proto": "https"}))
    assert proxied.startswith("curl https://localhost:443/v1/ops/add")


def test_a_failed_model_is_at_the_top_and_says_whether_it_still_serves(locked, folder):
    revision = locked.request("GET", "/v1/models/encoder", headers=BEARER).body["revision"]
    for name in "broken", "encoder":
        (folder / f"{name}.onnx").write_bytes(b"damaged")
    assert locked.request("POST", "/v1/reload", b"", BEARER).status == 422
    text = page(locked, BEARER)
    assert re.search('<section id="(.*?)"', text)[1] == "failures"
    assert re.search(
        f"broken No older revision is served.*damaged.* encoder Still served: the older "
        f"revision {revision[:12]}.*damaged",
        section(text, "failures"),
    )


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    decoders.llama(models / "decoder", longest=None)
    decoders.encoder_decoder(models / "translator")
    served_models.save(served_models.detector(), models / "detector.onnx")
    served_models.save(served_models.reshaper(), models / "reshaper.onnx")
    served_models.save(parse("(float[n] x) => (y) { y = NonZero(x) }"), models / "sparse.onnx")
    picky = parse("(float[n] x) => (y) { y = Reshape(x, shape) }", shape=[7, 11])
    served_models.save(picky, models / "picky.onnx")
    with serve("--models", models) as server:
        yield server


def test_warm_up_is_no_call_and_refusals_are_counted_by_cause(varied):
    """It comes first among those of its server."""
    text = page(varied)
    assert "Nothing has been called" in text and not section(text, "refusals")
    assert "calls that found their plan 0 of 0" in section(text, "load")

    for name in "secret", "secret", "detector":
        varied.request("POST", f"/v1/models/{name}", {"inputs": {}})
    text = page(varied)
    counts = "model_not_found status 404 2 missing_input status 422 1"
    assert counts in section(text, "refusals")
    assert "Nothing has been called" not in text and "secret" not in text

    with Client(varied.url) as ks:
        ks.warmup_model("sparse", {"n": 3})
        ks.warmup_model("picky", {"n": 77})
        ks.run_model("picky", {"x": np.ones(77, "f4")})
        ks.relu(np.ones(3, "f4"))
    assert "calls that found their plan 1 of 2" in section(page(varied), "load")


def test_every_command_runs_and_a_model_that_takes_no_guess_has_none(varied, tmp_path):
    with Client(varied.url) as ks:
        upload = ks.load(served_models.encoder().SerializeToString()).name
    text = page(varied)
    assert upload in section(text, "uploads")
    assert re.search(r"picky revision [^{]* No inputs were found", section(text, "models"))
    results = [outputs(each, tmp_path) for each in commands(text)]
    assert [list(each) for each in results] == [
        ["tokens"],
        ["y"],
        ["y"],
        ["y"],
        ["tokens"],
        ["hidden"],
    ]
    assert results[1]["y"]["data"] == [3 + 31, 32, 32, 32]  # the last of 32 columns


def test_text_models_have_commands_and_are_counted_by_version(tmp_path):
    for version in 1, 2:
        text_models.chatting(tmp_path / f"chat/{version}")
    (tmp_path / "chat/config.pbtxt").write_text("version_policy { all {} }")
    text_models.pooled(tmp_path / "embedder")
    text_models.encoder(tmp_path / "ranker", "logits")
    with serve("--models", tmp_path) as server:
        shown = commands(page(server))
        paths = [re.search(r"/v1/(\S+)", each)[1] for each in shown]
        assert paths == [
            *("chat/completions", "completions", "models/chat/generate"),
            *("embeddings", "models/embedder", "rerank", "models/ranker"),
        ]
        for command in *shown, shown[0].replace('"chat"', '"chat@1"'):
            assert "error" not in json.loads(subprocess.check_output(["sh", "-c", command]))
        server.request("POST", "/v1/embeddings", {"model": "chat@1", "input": "secret"})

        text = page(server)
        assert "invalid_request status 400 1" in section(text, "refusals") and "secret" not in text
        for name, counts in [
            ("model_seconds_count", [1, 3]),
            ("first_token_seconds_count", [1, 3]),
            ("model_errors_total", [1, 0]),
        ]:
            assert [metric(server, name, model="chat", version=n) for n in "12"] == counts
        assert metric(server, "model_seconds_count", model="embedder", version="1") == 2


def test_what_is_under_way_is_listed_without_its_data(varied):
    with Client(varied.url) as ks, ks.sequence("decoder") as steps:
        for _ in range(3):
            steps.run({"input_ids": [[5]]})
        tokens = ks.stream("decoder", {"input_ids": [7, 8]}, max_new_tokens=100_000, stop_tokens=[])
        next(tokens)
        text = page(varied)
        tokens.close()
    row = r"Age decoder version 1 3 [\d.]+ KiB [\d.]+ s"
    assert re.search(f"{row}$", section(text, "sequences")) and steps.id not in text
    row = r"Age decoder version 1 2 \d+ of 100000 [\d.]+ s"
    assert re.search(f"{row}$", section(text, "generations"))
    wait_until(lambda: section(page(varied), "generations").endswith("None."), "its end")
    assert section(page(varied), "sequences").endswith("None.")


def test_it_says_what_this_cpu_makes_slow():
    with serve(env=capped("avx2")) as server:
        text = page(server)
    assert all(each in text for each in ("Without AVX-512,", "bfloat16 is widened", "VNNI"))
    best = {"loops": "avx512", "native_bfloat16": True, "vnni": True, "reference_kernels": False}
    assert not list(status._slow_here(best))
