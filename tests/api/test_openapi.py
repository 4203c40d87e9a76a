"""The OpenAPI document is true: its examples run, and Schemathesis finds no fault."""

import json
import os
import re
import subprocess
import sys

from api.support import JSON
from kernelserve.api.routes import ROUTES
from kernelserve.ops import OPERATORS


def test_every_example_runs(small):
    paths = small.request("GET", "/openapi.json").body["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            url = path.format(**{each["name"]: each["example"] for each in operation["parameters"]})
            body = b""
            if "requestBody" in operation:
                body = json.dumps(
                    operation["requestBody"]["content"]["application/json"]["example"]
                )
            reply = small.request(method.upper(), url, body and body.encode(), JSON)
            assert reply.status == 200, (method, path, reply.body)


def test_every_route_is_described(small):
    paths = small.request("GET", "/openapi.json").body["paths"]
    names = {"/v1/ops/{op}": OPERATORS, "/v1/models/{name}": ["double"]}
    served = {
        (re.sub(r"\{\w+\}", name, route) if name else route.replace(":path", ""), method.lower())
        for route, methods in ROUTES.items()
        for name in names.get(route, [None])
        for method in methods
    }
    assert {(path, method) for path in paths for method in paths[path]} == served


def test_the_page_needs_no_other_server(server):
    page = server.request("GET", "/docs").body.decode()
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert links and all(server.request("GET", link).status == 200 for link in links)


def test_schemathesis_finds_no_fault(small, tmp_path):
    """SCHEMATHESIS_EXAMPLES=50 makes this a longer search, over every operator."""
    examples = os.getenv("SCHEMATHESIS_EXAMPLES")
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{small.url}/openapi.json"),
        *("--checks", checks, "--phases", "examples,fuzzing", "--seed", "1"),
        *("--max-examples", examples or "5", "--suppress-health-check", "all"),
        *([] if examples else ["--exclude-path-regex", "^/v1/ops/(?!(matmul|sum|slice)$)"]),
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
