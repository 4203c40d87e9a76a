"""The OpenAPI document is true: its examples run, and Schemathesis finds no fault."""

import json
import os
import re
import subprocess
import sys

import pytest
from fastapi import APIRouter

import decoders
from api.support import JSON
from harness import serve
from kernelserve.api.http.dispatch import Dispatcher
from kernelserve.api.pages import examples, openapi
from kernelserve.api.routes import router
from kernelserve.ops import OPERATORS
from kernelserve_client import Client
from served_models import detector, encoder, save


def declared_paths(server):
    """Without those of the uploads that other tests have left."""
    paths = server.request("GET", "/openapi.json").body["paths"]
    return {path: each for path, each in paths.items() if "sha256:" not in path}


def test_every_example_runs(small):
    for path, operations in declared_paths(small).items():
        for method, operation in operations.items():
            if openapi.STORE_FIRST in operation.get("description", ""):
                small.request("PUT", "/v1/tensors/example", examples.TENSOR)
            if openapi.UPLOAD_FIRST in operation.get("description", ""):
                small.request("POST", "/v1/models", examples.PROGRAM)
            shown = {
                each["name"]: example["value"]
                for each in operation["parameters"]
                for example in each.get("examples", {}).values()
            }
            url = path.format(**shown)
            body = b""
            if "requestBody" in operation:
                body = json.dumps(
                    operation["requestBody"]["content"]["application/json"]["example"]
                )
            reply = small.request(method.upper(), url, body and body.encode(), JSON)
            assert reply.status == 200, (method, path, reply.body)


def test_every_route_is_described(small):
    paths = declared_paths(small)
    names = {
        ("POST", "/v1/ops/{op}"): [None, *OPERATORS],
        ("POST", "/v1/models/{name}"): [None, "double"],
        ("POST", "/v1/models/{name}/generate"): [],  # for each model that generates
    }
    served = {
        (re.sub(r"\{\w+\}", name, route.path) if name else route.path_format, method.lower())
        for route in router.routes
        if route.include_in_schema and route.tags != ["Text"]  # listed if a model takes them
        for method in route.methods
        for name in names.get((method, route.path), [None])
    }
    assert {(path, method) for path in paths for method in paths[path]} == served


def test_each_model_and_upload_has_examples_that_run(tmp_path):
    decoders.llama(tmp_path / "decoder")
    decoders.encoder_decoder(tmp_path / "translator")
    save(detector(64), tmp_path / "detector.onnx")
    with serve("--models", tmp_path) as server, Client(server.url) as ks:
        upload = ks.load(encoder().SerializeToString()).name
        paths = server.request("GET", "/openapi.json").body["paths"]
        for name in "decoder", "decoder/generate", "translator", "translator/generate", upload:
            body = paths[f"/v1/models/{name}"]["post"]["requestBody"]["content"]["application/json"]
            example = json.dumps(body["example"]).encode()
            assert "outputs" in server.request("POST", f"/v1/models/{name}", example, JSON).body

        large = paths["/v1/models/detector"]["post"]
        assert "example" not in large["requestBody"]["content"]["application/json"]
        command = large["description"].partition("\n\n")[2]
        assert "outputs" in json.loads(subprocess.check_output(["sh", "-c", command]))


def test_a_parameter_that_would_never_be_filled_is_refused():
    other = APIRouter()
    other.get("/things/{name}")(lambda request, name, limit=10: None)
    with pytest.raises(TypeError, match="just the request and the names in /things"):
        Dispatcher(other, None)


def test_the_page_is_only_read(server):
    assert server.request("HEAD", "/docs").status == 200
    assert server.request("POST", "/docs").headers["Allow"] == "GET, HEAD"


def test_the_page_needs_no_other_server(server):
    page = server.request("GET", "/docs").body.decode()
    links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', page)
    assert links and all(server.request("GET", link).status == 200 for link in links)


def test_schemathesis_finds_no_fault(small, tmp_path):
    """SCHEMATHESIS_EXAMPLES=50 makes this a longer search, over every operator."""
    examples = os.getenv("SCHEMATHESIS_EXAMPLES")
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    # Other tests leave uploads behind, and some of those run for minutes.
    left_out = "sha256:" if examples else "sha256:|^/v1/ops/(?!(matmul|sum|slice)$)"
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{small.url}/openapi.json"),
        *("--checks", checks, "--phases", "examples,fuzzing", "--seed", "1"),
        *("--max-examples", examples or "5", "--suppress-health-check", "all"),
        *("--exclude-path", "/v2/repository/models/{name}/unload"),  # other tests need the model
        *("--exclude-path-regex", left_out),
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
