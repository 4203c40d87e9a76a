"""The OpenAPI document is true: its examples run, and Schemathesis finds no fault."""

import json
import os
import re
import subprocess
import sys

import pytest
from fastapi import APIRouter

from api.support import JSON
from kernelserve.api import examples
from kernelserve.api.dispatch import Dispatcher
from kernelserve.api.routes import router
from kernelserve.ops import OPERATORS


def test_every_example_runs(small):
    small.request("PUT", "/v1/tensors/example", examples.TENSOR)  # which adam and assign write
    paths = small.request("GET", "/openapi.json").body["paths"]
    for path, operations in sorted(paths.items()):  # an upload comes before its uses
        if path.startswith("/v2/repository/models/"):  # no example could name a server's own model
            continue
        for method, operation in operations.items():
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
    paths = small.request("GET", "/openapi.json").body["paths"]
    names = {
        ("POST", "/v1/ops/{op}"): [None, *OPERATORS],
        ("POST", "/v1/models/{name}"): ["double"],
    }
    served = {
        (re.sub(r"\{\w+\}", name, route.path) if name else route.path_format, method.lower())
        for route in router.routes
        if route.include_in_schema
        for method in route.methods
        for name in names.get((method, route.path), [None])
    }
    assert {(path, method) for path in paths for method in paths[path]} == served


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
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{small.url}/openapi.json"),
        *("--checks", checks, "--phases", "examples,fuzzing", "--seed", "1"),
        *("--max-examples", examples or "5", "--suppress-health-check", "all"),
        *("--exclude-path", "/v2/repository/models/{name}/unload"),  # other tests need the model
        *([] if examples else ["--exclude-path-regex", "^/v1/ops/(?!(matmul|sum|slice)$)"]),
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
