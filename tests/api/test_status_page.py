"""The status page, as text. tests/browser opens it."""

import html
import json
import os
import re
import subprocess

import numpy as np
import pytest

import served_models
from harness import serve
from kernelserve.api import pages
from kernelserve_client import Program
from onnx_models import parse

KEY = {"KERNELSERVE_API_KEY": "open sesame"}
BEARER = {"Authorization": "Bearer open sesame"}
ODD_NAME = 'it\'s <b>"$(touch made)"</b> %s \\n é'


def page(server, headers=None):
    reply = server.request("GET", "/", headers=headers)
    assert (reply.status, reply.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    return reply.body.decode()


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


def test_without_models_it_shows_an_operator(server, tmp_path):
    (command,) = commands(page(server))
    assert outputs(command, tmp_path)["out"]["data"] == [11, 22, 13, 24]
    (proxied,) = commands(page(server, {"Host": "localhost:443", "X-Forwarded-Proto": "https"}))
    assert proxied.startswith("curl https://localhost:443/v1/ops/add")


def test_a_model_that_fails_to_reload_is_shown_with_its_cause(locked, folder):
    served_models.save(served_models.unsupported(), broken := folder / "broken" / "model.onnx")
    assert locked.request("POST", "/v1/reload", b"", BEARER).status == 422
    broken.unlink()
    assert re.search("broken <small>did not load.*NonZero", page(locked, BEARER), re.DOTALL)


def test_it_says_what_this_cpu_makes_slow():
    with serve(env={"ONEDNN_MAX_CPU_ISA": "AVX2", "KERNELSERVE_ISA": "avx2"}) as server:
        text = page(server)
    assert all(each in text for each in ("Without AVX-512,", "bfloat16 is widened", "VNNI"))
    best = {"loops": "avx512", "native_bfloat16": True, "vnni": True, "reference_kernels": False}
    assert not list(pages._slow_here(best))
