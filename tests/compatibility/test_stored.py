"""What a release stored opens whole. That release wrote the files, so never write them again."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

from compatibility.write_stored import GRADIENTS, HEAD, START, VARIABLES, add_once
from harness import serve
from kernelserve_client import Client
from runtime.support import read, residents
from served_models import IDS, encoded

STORED = Path(__file__).parent / "data/fe1b898"


@pytest.mark.parametrize(("version", "adam_steps"), [(2, 0), (3, 2)])
def test_a_checkpoint_keeps_values_stamps_keys_and_moments(tmp_path, version, adam_steps):
    folder = shutil.copytree(STORED / f"checkpoint_v{version}", tmp_path / "data")
    metadata = safe_open(folder / "variables.safetensors", "numpy").metadata()
    assert metadata["format_version"] == str(version)
    stamps = json.loads(metadata["state"])["variables"]

    with serve("--data-dir", folder) as server, Client(server.url) as ks:
        assert add_once(server)["variables"] == {"sum": stamps["sum"]}
        for name, value in (VARIABLES | {"sum": 2 * START}).items():
            assert_array_equal(read(server, {"ref": name}), value, strict=True)
            assert residents(server)[name].items() >= stamps[name].items()

        resumed, unbroken = ks.variable("trained"), ks.variable("unbroken", START)
        for variable, gradients in (resumed, GRADIENTS[adam_steps:]), (unbroken, GRADIENTS):
            for gradient in gradients:
                ks.adam(variable, gradient, learning_rate=0.1)
        assert_allclose(resumed.read(), unbroken.read(), rtol=1e-6)


def test_a_model_folder_keeps_its_parts_and_its_warm_up():
    assert json.loads((STORED / "models_v2/ranker/model.json").read_text())["format_version"] == 2
    with serve("--models", STORED / "models_v2") as server, Client(server.url) as ks:
        result = ks.run_model("ranker", {"ids": IDS})
    assert_array_equal(result.scores, encoded().sum(1) @ HEAD)
    assert {kernel.cache for kernel in result.kernels} == {"hit"}
