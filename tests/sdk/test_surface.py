"""What is public, and that it keeps in step with the server."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import kernelserve_client
from harness import serve
from kernelserve_client import AsyncClient, Client, Program

NAMES = """
    AsyncClient Client Constant Model Program Result SparseRows Symbol TensorSpec Variable
    Generated Sequence lengths_from_lod lstm_from_onnx lstm_from_paddle lstm_from_torch
    KernelserveError Conflict InvalidRequest NotFound Overloaded ServerError StoreFull
    TensorNotFound TimedOut TooLarge Unauthorized Unavailable VariableRolledBack
"""
CLIENT_METHODS = """
    call run load run_model generate stream sequence map put variable delete tensors checkpoint
    warmup warmup_model info ops models reload cache clear_cache close url
"""


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names_are_these():
    assert public(kernelserve_client) == set(kernelserve_client.__all__) == set(NAMES.split())


def test_there_is_a_method_for_each_operator_and_little_else(ks):
    operators = set(ks.ops())
    assert public(Client) == public(AsyncClient) == operators | set(CLIENT_METHODS.split())
    own = {"call", "input", "output", "run_model", "gradients", "save"}
    assert public(Program) == operators | own


def test_each_method_takes_its_operators_inputs_and_attributes(ks):
    typed, declared = {}, {}
    for op, description in ks.ops().items():
        method = getattr(Client, op)
        _, *inputs, _ = inspect.signature(method).parameters.values()
        (attrs,) = typing.get_args(typing.get_type_hints(method)["attrs"])
        typed[op] = (
            {each.name: each.default is None for each in inputs},
            {key: key in attrs.__required_keys__ for key in attrs.__annotations__},
        )
        declared[op] = (
            {each["name"]: each["optional"] for each in description["inputs"]},
            {each["name"]: each["required"] for each in description["attrs"]} | {"outputs": False},
        )
    assert typed == declared


def test_each_method_passes_each_input_under_its_own_name(ks):
    class Recorder(Client):
        def call(self, op, inputs, attrs=None, outputs=None):
            return op, inputs, attrs, outputs

    for op in ks.ops():
        method = getattr(Recorder(ks.url), op)
        inputs = {name: name for name in inspect.signature(method).parameters if name != "attrs"}
        assert method(**inputs, outputs=["out"]) == (op, inputs, {}, ["out"])


def test_importing_it_loads_neither_torch_nor_the_server():
    code = "import sys, kernelserve_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "fastapi", "pydantic", "kernelserve"} & set(loaded)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/sdk.md").read_text()
    monkeypatch.chdir(tmp_path)
    with serve() as server:
        monkeypatch.setenv("KERNELSERVE_URL", server.url)
        exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert (tmp_path / "models/encoder/model.json").exists()
