"""Which version of a model in Triton's layout is served."""

import json
import shutil

import numpy as np
import pytest

from api.support import metric
from harness import serve
from kernelserve.errors import StartupError
from kernelserve.formats import layout
from kernelserve_client import Program
from runtime.support import infer, ok, refused
from served_models import IDS, encoded, encoder, save

# Lists of messages with no colon, at every depth, are how these files are usually written.
OTHER_FIELDS = """
name: "m"  # version_policy { all {} }
platform: "onnxruntime_onnx"
input [ { name: "ids" data_type: TYPE_INT64 dims: [ -1, -1 ] reshape: { shape: [ ] } } ]
output [ { name: "a" dims: -1 }, { name: "version_policy { all {} }" } ]
instance_group [ { count: 2, kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
sequence_batching { control_input [ { control [ { fp32_false_true: [ 0, 1.5 ] } ] } ] }
optimization { execution_accelerators { cpu_execution_accelerator : [ { name : "openvino" } ] } }
parameters { key: "threads" value: { string_value: "1" } }
a_field_of_a_later_triton { enable: true }
"""


def allowed(folder, config):
    for number in "1", "2", "10", "011":
        (folder / number).mkdir()
        (folder / number / "model.onnx").touch()
    (folder / "12").mkdir()
    (folder / "config.pbtxt").write_bytes(config)
    return [int(each.version) for each in layout.allowed_versions(layout.Source(folder))]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10, 2, 1]),
        ("version_policy: { all: {} }", [10, 2, 1]),
        ("version_policy { latest { num_versions: 2 } }", [10, 2]),
        ("version_policy: { specific: { versions: [1, 2, 7] } }", [2, 1]),
        ("version_policy < specific { versions: 1 versions: 10 } >", [10, 1]),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_policy_gives_the_versions_highest_first(tmp_path, policy, versions, encoding, newline):
    text = (OTHER_FIELDS + policy).replace("\n", newline)
    assert allowed(tmp_path, text.encode(encoding)) == versions


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"version_policy { specific { versions: 7 } }", r"none of the versions \[10, 2, 1\]"),
        (b"version_policy { specfic { versions: 1 } }", "latest, all or specific"),
        (b"version_policy { latest { } }", "allows none"),
        (b"version_policy { all {} latest { num_versions: 1 } }", "another member"),
        (b'name: "m"\nversion_policy { specific { versions: one } }', "2:"),
        (b'default_model_filename: "../other.onnx"', "inside a version's folder"),
        ('name: "m"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, config, cause):
    with pytest.raises(StartupError, match=rf"config\.pbtxt.*{cause}"):
        allowed(tmp_path, config)


def write_options(folder, **options):
    (folder / "model.json").write_text(json.dumps({"format_version": 2, **options}))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The seed of each file is the number of its version."""
    root = tmp_path_factory.mktemp("models")
    for name in "pinned", "damaged", "cold", "rolled", "bounded":
        for number in 1, 2, 3:
            save(encoder(number), root / f"{name}/{number}/model.onnx")
    (root / "pinned/config.pbtxt").write_text("version_policy { specific { versions: 2 } }")
    (root / "bounded/config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
    for name in "damaged", "bounded":
        (root / name / "3/model.onnx").write_bytes(b"damaged")
    write_options(root / "cold/3", warmup=[{"batch": 1, "seq": 99}])

    save(encoder(9), root / "renamed/2/model.onnx")
    save(encoder(2), root / "renamed/2/small.onnx")
    (root / "renamed/config.pbtxt").write_text('default_model_filename: "small.onnx"')
    write_options(root / "renamed", warmup=[{"batch": 2, "seq": 3}])
    save(encoder(2), root / "several/2/model.onnx/model.onnx", external="data")
    save(encoder(9), root / "several/03/model.onnx")
    save(encoder(2), root / "outranked/2/model.onnx")
    save(encoder(9), root / "outranked/model.onnx")
    with serve("--models", root) as server:
        server.root = root
        yield server


def version(server, name):
    """Which the model both says that it is, and computes like."""
    number = int(ok(server.request("GET", f"/v1/models/{name}"))["version"])
    hidden = ok(infer(server, name, ids=IDS))["outputs"]["hidden"]
    np.testing.assert_array_equal(hidden, encoded(seed=number))
    return number


def load(server, name):
    return server.request("POST", f"/v2/repository/models/{name}/load")


@pytest.mark.parametrize("name", ["pinned", "renamed", "several", "outranked", "damaged", "cold"])
def test_the_highest_version_that_is_allowed_and_works_is_served(served, name):
    assert version(served, name) == 2


def test_a_failure_at_the_start_is_reported_as_after_a_reload(served):
    def reasons():
        index = ok(served.request("POST", "/v2/repository/index"))
        return {each["name"]: each["reason"] for each in index if "reason" in each}

    at_start = reasons()
    assert at_start.keys() == {"bounded", "cold", "damaged"}
    assert at_start["cold"].startswith("version 3: warm-up failed")
    assert metric(served, "models_failing") == served.log().count("model not loaded") == 3
    refused(infer(served, "bounded", ids=IDS), 404, "model_not_found")
    assert refused(served.request("POST", "/v1/reload"), 422)["models"] == at_start == reasons()


def test_reloads_follow_the_policy_and_the_versions(served):
    folder = served.root / "rolled"
    (folder / "config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
    ok(load(served, "rolled"))
    assert version(served, "rolled") == 1

    (folder / "config.pbtxt").write_text("version_policy {")
    assert "config.pbtxt" in load(served, "rolled").body["error"]
    assert version(served, "rolled") == 1

    (folder / "config.pbtxt").unlink()
    save(encoder(4), folder / "4/misnamed.onnx")
    assert "version 4" in load(served, "rolled").body["error"]
    assert version(served, "rolled") == 3

    (folder / "3/model.onnx").write_bytes(b"half copied")
    assert "version 3" in load(served, "rolled").body["error"]
    assert version(served, "rolled") == 3

    for number in "34":
        shutil.rmtree(folder / number)
    ok(load(served, "rolled"))
    assert version(served, "rolled") == 2


def test_a_saved_program_is_a_version_and_takes_the_folders_options(served):
    folder, p = save(encoder(1), served.root / "mixed/1/model.onnx").parents[1], Program()
    write_options(folder, precision="int8")
    p.output(y=p.input("x", "float32", ["n"]) * 2)
    for number, options, precision in (2, {}, "int8"), (3, {"precision": "bfloat16"}, "bfloat16"):
        p.save(folder / str(number), **options)
        ok(load(served, "mixed"))
        described = ok(served.request("GET", "/v1/models/mixed"))
        assert (described["version"], described["precision"]) == (str(number), precision)
        assert ok(infer(served, "mixed", x=[3.0]))["outputs"]["y"].tolist() == [6]
