"""Files that cannot be served, and external data."""

import gc
import os
import weakref

import numpy as np
import pytest

import onnx
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import read_bytes, read_file
from onnx_models import LIMITS, load, parse, run

WEIGHT = np.arange(100, dtype="float32")
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def of_x(body, opset=18, functions="", **weights):
    return parse(f"(float[n, 100] x) => (float[] y) {{ {body} }}", opset, functions, **weights)


def refusal(read, *arguments, code="invalid_model"):
    with pytest.raises(ServiceError) as caught:
        read(*arguments)
    assert caught.value.code == code
    return caught.value.message


def test_every_cause_is_named_at_once_with_its_node():
    proto = parse(
        """(float[n, 4] x, string[n] words) => (float[] y) {
            [first] a = Det(x)
            [second] b = Det(a)
            [fused] c = com.microsoft.Inverse(b)
            [smooth] d = Resize<antialias=1>(c, "", scales)
            [narrow] e = Cast<to=4>(d)
            [found] f = Unique(x)
            [odd] y = Transpose<perm=[0, 5]>(x)
        }""",
        scales=np.float32([1, 2]),
        phases=np.complex64([1j]),
    )
    assert refusal(load, proto).splitlines() == [
        "the model cannot be served, for 8 reasons:",
        "  the input 'words': the dtype string is not supported",
        "  the initializer 'phases': the dtype complex64 is not supported",
        "  Det 'first', Det 'second': the operator Det is not supported",
        "  com.microsoft.Inverse 'fused': the operator com.microsoft.Inverse is not supported",
        "  Resize 'smooth': antialias=1 is not supported (only 0)",
        "  Cast 'narrow': the dtype uint16 is not supported",
        "  Unique 'found': the operator Unique is not supported",
        "  Transpose 'odd': the axis 5 is out of range for float32[n, 4]",
    ]


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (of_x("a = Relu(y)  y = Add(a, x)"), "they form a cycle"),
        (of_x("y = Add(y, x)"), "Add 'y': they form a cycle"),
        (of_x("y = Add(x, z)"), "Add 'y': nothing defines 'z'"),
        (of_x("a = Relu(x)"), "the output 'y': nothing defines it"),
        (of_x("y = Relu(x)  y = Neg(x)"), "its output 'y' is defined twice"),
        (of_x("y = Shape(x)"), "it is declared as float32, but is int64"),
        (of_x("y = Add(x, k)", k=1), "one dtype, but have float32 and int64"),
        (of_x("y = Add(x)"), "it cannot have 1 inputs"),
        (of_x("y = Concat(x, x)"), "the attribute axis is required"),
        (of_x("y = Softmax<axis=1.5>(x)"), "the attribute axis has the wrong type"),
        (of_x("y = Unsqueeze<axes=[0]>(x, a)", a=[0]), "no attribute 'axes' in the model's opset"),
        (of_x("y = MatMul(x, w)", w=WEIGHT[:7]), "x's 100 columns must match y's 7 rows"),
        (of_x("y = DepthToSpace<blocksize=2>(x)"), "(float32[n, 100]) do not fit together"),
        (of_x("y = Add(x, x)", 6), "opset 6 is not supported"),
        (of_x("y = Relu(x)", 99), "opset 99 is not supported"),
        (of_x("y = Gelu(x)", 17), "opset 17 has no Gelu"),
        (of_x('y = Dropout(x, "", on)', on=True), "training mode is not supported"),
        (
            of_x("y = ConstantOfShape(s)", s=[1 << 20, 1 << 20]),
            "a constant of 4,398,046,511,104 bytes",
        ),
        (
            of_x("y = local.F(x)", 18, f"{FUNCTION} F (x) => (y) {{ y = local.F(x) }}"),
            "calls itself",
        ),
        (  # a fault that lies beyond a size that depends on data
            of_x("a = NonZero(x)  b = Cast<to=1>(a)  y = Transpose<perm=[0, 5]>(b)"),
            "Transpose 'y': the axis 5 is out of range",
        ),
    ],
)
def test_a_faulty_graph_is_refused(proto, cause):
    assert cause in refusal(load, proto)


def test_functions_cannot_multiply_without_end(monkeypatch):
    monkeypatch.setattr("kernelserve.formats.onnx.reader._MOST_STEPS", 1000)
    doubling = [
        f"F{i} (x) => (y) {{ a = local.F{i + 1}(x)  y = local.F{i + 1}(a) }}" for i in range(40)
    ]
    functions = " ".join(
        f"{FUNCTION} {each}" for each in [*doubling, "F40 (x) => (y) { y = Neg(x) }"]
    )
    assert "more than 1,000 nodes" in refusal(load, of_x("y = local.F0(x)", 18, functions))


def test_odd_tensors_are_refused():
    proto = of_x("y = Add(x, w)", w=WEIGHT, short=WEIGHT, negative=WEIGHT)
    weight, short, negative = proto.graph.initializer
    proto.graph.sparse_initializer.add().values.name = "thin"
    weight.segment.begin = 0
    short.raw_data = short.raw_data[:-4]
    negative.dims[0] = -1
    assert refusal(load, proto).splitlines()[1:] == [
        "  the initializer 'w': a tensor in segments is not supported",
        "  the initializer 'short': its data is not that of a tensor of float32[100]",
        "  the initializer 'negative': the shape [-1] has a negative size",
        "  the initializer 'thin': sparse tensors are not supported",
    ]


def test_a_file_that_is_cut_anywhere_is_unreadable():
    proto = of_x("y = Add(x, w)", w=WEIGHT)
    del proto.opset_import[1:]  # which nothing uses, so that the file would be whole without them
    data = proto.SerializeToString()
    for length in range(len(data)):
        assert "cannot be read" in refusal(read_bytes, data[:length], LIMITS, code="unreadable")


def test_what_is_no_model_is_called_by_its_name(tmp_path):
    (pointer := tmp_path / "pointer.onnx").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    )
    os.mkfifo(pipe := tmp_path / "pipe.onnx")
    causes = {pointer: "Git LFS pointer", pipe: "not a file", tmp_path / "no.onnx": "not exist"}
    for path, cause in causes.items():
        assert cause in refusal(read_file, path, LIMITS, code="unreadable")


def with_external_data(location, **entries):
    proto = of_x("y = Add(x, w)", w=WEIGHT)
    (weight,) = proto.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return proto


def saved(folder, proto):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_through_links_and_not_kept_open(tmp_path):
    (blob := tmp_path / "blob").write_bytes(bytes(12) + WEIGHT.tobytes())
    path = saved(tmp_path / "snapshot", with_external_data("./weights", offset=12, length=400))
    (path.parent / "weights").symlink_to(blob)
    model = read_file(path, LIMITS)
    blob.write_bytes(bytes(412))
    np.testing.assert_array_equal(run(model, {"x": np.zeros((1, 100), "f4")})["y"], [WEIGHT])
    assert model.files == [path, path.parent / "weights"] and model.weight_bytes == 400
    assert read_file(path, LIMITS).revision != model.revision


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("../secret", {}, "outside the model's folder"),
        ("inner/../../secret", {}, "outside the model's folder"),
        ("{root}/secret", {}, "outside the model's folder"),
        ("absent", {}, "'absent' is missing"),
        (".", {}, "'.' is missing"),
        ("", {}, "not the name of a file"),
        ("x" * 300, {}, "cannot be read"),
        ("weights", {"offset": 4}, "cut short, at 400 bytes"),
        ("weights", {"offset": 1 << 70}, "cut short"),
        ("weights", {"offset": -4}, "not that of a tensor"),
        ("weights", {"offset": "start"}, "not that of a tensor"),
        ("weights", {"length": 396}, "not that of a tensor"),
    ],
)
def test_faulty_external_data_is_refused(tmp_path, location, entries, cause):
    proto = with_external_data(location.format(root=tmp_path), **entries)
    path = saved(tmp_path / "model", proto)
    for each in tmp_path / "secret", path.parent / "weights":
        each.write_bytes(WEIGHT.tobytes())
    assert cause in refusal(read_file, path, LIMITS)


def test_an_upload_has_only_the_external_data_that_came_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    proto = with_external_data("weights")
    with pytest.raises(ServiceError, match="was not sent") as caught:
        load(proto)
    assert caught.value.details == {"missing_files": ["weights"]}
    assert (
        load(proto, weights=WEIGHT.tobytes()).revision
        == read_file(saved(tmp_path, proto), LIMITS).revision
    )


def test_a_little_data_cannot_stand_for_a_great_deal():
    proto = with_external_data("weights")
    for index in range(100):
        proto.graph.initializer.append(proto.graph.initializer[0])
        proto.graph.initializer[-1].name = str(index)
    for weight in proto.graph.initializer:
        weight.dims[0] = 10_000
    data, limits = proto.SerializeToString(), LIMITS._replace(memory=100_000)
    assert "repeat its data" in refusal(read_bytes, data, limits, {"weights": bytes(40_000)})


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = load(of_x("a = Add(x, w)  y = Squeeze(a)", w=WEIGHT))
        (node,) = model.graph(["a"], {"x": (1, 100)}).nodes
        weight = weakref.ref(node.inputs["y"][0])
        del model, node
        assert weight() is None
    finally:
        gc.enable()
