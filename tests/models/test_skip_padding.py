"""Each row of a padded batch runs as if alone. ONNX Runtime, given one row, is the reference."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness import serve
from kernelserve_client import InvalidRequest, Program
from onnx_models import parse, reference
from runtime.support import cache, infer, integers, ok, refused, upload_file, warmth
from served_models import save

# Padding leaks into every output. `gain` has only the batch, `places` only the length.
LEAKY = parse(
    """(int64[batch, seq] ids, int64[batch, seq] mask, float[batch, 1, 1] gain,
        float[seq, 4] places, float[4] bias)
    => (float[batch, seq, 4] hidden, float[batch, 4] pooled, float[batch, seq, seq] scores,
        float[seq, batch, 4] by_time) {
        embedded = Gather(words, ids)
        placed = Add(embedded, places)
        scaled = Mul(placed, gain)
        product = MatMul(scaled, w)
        summed = CumSum<reverse = 1>(product, one)
        hidden = Add(summed, bias)
        pooled = ReduceMax<keepdims = 0>(hidden, ones)
        keys = Transpose<perm = [0, 2, 1]>(hidden)
        scores = MatMul(hidden, keys)
        by_time = Transpose<perm = [1, 0, 2]>(hidden)
    }""",
    words=integers(10, 4, seed=1),
    w=integers(4, 4, seed=2),
    one=1,
    ones=[1],
)


def mask_of(lengths, width):
    return (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)


def batch_of(lengths, width=5):
    rows = len(lengths)
    return {
        "ids": np.random.default_rng(rows).integers(0, 10, (rows, width)),
        "mask": mask_of(lengths, width),
        "gain": np.arange(rows, dtype=np.float32).reshape(rows, 1, 1) % 7 + 1,
        "places": integers(width, 4, seed=3),
        "bias": integers(4, seed=4),
    }


def row_by_row(inputs):
    wanted = {name: np.zeros_like(each) for name, each in reference(LEAKY, inputs).items()}
    for row, n in enumerate(inputs["mask"].sum(1)):
        own = {name: inputs[name][[row], :n] for name in ("ids", "mask", "gain")}
        alone = reference(LEAKY, inputs | own | {"places": inputs["places"][:n]})
        wanted["hidden"][row, :n] = alone["hidden"][0]
        wanted["pooled"][row] = alone["pooled"][0]
        wanted["scores"][row, :n, :n] = alone["scores"][0]
        wanted["by_time"][:n, row] = alone["by_time"][:, 0]
    return wanted


def assert_same(outputs, wanted):
    assert outputs.keys() == wanted.keys()
    for name, array in wanted.items():
        assert_array_equal(outputs[name], array, err_msg=name, strict=True)


def load(ks, model, mask="mask"):
    return ks.load(model.SerializeToString(), skip_padding=mask)


@pytest.fixture(scope="module")
def leaky(ks):
    return load(ks, LEAKY)


@pytest.mark.parametrize("lengths", [[5, 1, 3, 3], [2], [5], [5, 5], [1, 1], [3, 4] * 50])
def test_each_row_runs_as_if_alone_and_its_padding_is_zeros(ks, leaky, lengths):
    inputs = batch_of(lengths)
    assert_same(ks.run_model(leaky, inputs).outputs, row_by_row(inputs))


@pytest.mark.parametrize("row", [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 2, 0], [1, -1, 0]])
def test_any_other_mask_runs_padded(ks, leaky, row):
    inputs = batch_of([1, 1], 3) | {"mask": np.array([[1, 0, 0], row])}
    assert_same(ks.run_model(leaky, inputs).outputs, reference(LEAKY, inputs))


def test_what_lies_under_the_padding_is_never_read(server, leaky):
    inputs = batch_of([2, 4])
    wanted = row_by_row(inputs)
    inputs["ids"][inputs["mask"] == 0], inputs["places"][4] = -999, np.nan
    assert_same(ok(infer(server, leaky.name, **inputs))["outputs"], wanted)
    inputs["ids"][1, 0] = 999
    refused(infer(server, leaky.name, **inputs), 422, "invalid_value")


def test_inputs_may_be_lists_constants_or_int32(ks, leaky):
    inputs = batch_of([2, 4])
    wanted = row_by_row(inputs)
    for given in (
        {name: array.tolist() for name, array in inputs.items()},
        {name: ks.put(array) for name, array in inputs.items()},
        inputs | {name: inputs[name].astype(np.int32) for name in ("ids", "mask")},
    ):
        assert_same(ks.run_model(leaky, given).outputs, wanted)


def test_an_input_that_the_call_broadcasts_is_not_cut(ks, leaky):
    inputs = batch_of([2, 4]) | {"gain": np.full((2, 1, 1), 3, np.float32)}
    outputs = ks.run_model(leaky, inputs | {"gain": inputs["gain"][:1]}).outputs
    assert_same(outputs, row_by_row(inputs))


def test_inner_values_are_put_together_too(server, leaky):
    inputs = batch_of([2, 4])
    body = ok(infer(server, leaky.name, ["keys", "pooled"], **inputs))
    wanted = row_by_row(inputs)
    keys = wanted["hidden"].transpose(0, 2, 1)
    assert_same(body["outputs"], {"pooled": wanted["pooled"], "keys": keys})
    assert body["revision"] == leaky.revision
    assert ok(infer(server, leaky.name, [], **inputs))["outputs"] == {}


@pytest.mark.parametrize("dtype", ["bool", "float", "uint8"])
def test_the_mask_may_have_any_dtype_and_its_own_names(ks, dtype):
    text = f"""(float[a, b] x, {dtype}[c, d] mask) => (float[e, f] y) {{
        kept = Cast<to = 1>(mask)
        masked = Mul(x, kept)
        y = Add(masked, one)
    }}"""
    model = load(ks, parse(text, one=np.float32(1)))
    mask = mask_of([1, 2], 2).astype(model.inputs["mask"]["dtype"])
    assert ks.run_model(model, {"x": [[1, 2], [3, 4]], "mask": mask}).y.tolist() == [[2, 0], [4, 5]]


def test_a_dynamically_quantised_row_has_its_own_scale(ks):
    model = parse("""(float[b, n] x, int64[b, n] mask) => (float[b, n] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, scale, zero)
    }""")
    x = np.array([[0.1, 0.23], [900, -700]], np.float32)
    y = ks.run_model(load(ks, model), {"x": x, "mask": mask_of([2, 2], 2)}).y
    assert_allclose(y, x, rtol=0.01)


@pytest.mark.parametrize(
    ("mask", "body", "cause"),
    [
        ("[b]", "y = Identity(mask)", "the mask must be [batch, length]"),
        ("[b, 8]", "y = Identity(mask)", "the mask must be [batch, length]"),
        ("[b, n]", "y = ReduceSum(mask)", "'y' cannot be put back together"),
        ("[b, n]", "y = Flatten<axis = 0>(mask)", "'y' cannot be put back together"),
        ("[b, n]", "y = Concat<axis = 1>(mask, mask)", "'y' cannot be put back together"),
        ("[b, n]", "y = Gemm<transB = 1>(mask, mask)", "'y' cannot be put back together"),
        ("[b, n]", "y = Slice(mask, zero, four, one)", "'y' cannot be put back together"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_at_load(server, mask, body, cause):
    text = f"(float{mask} mask) => (float[] y) {{ {body} }}"
    model = parse(text, zero=[0], one=[1], four=[4])
    ok(upload_file(server, model))
    reply = upload_file(server, model, query="?skip_padding=mask")
    assert cause in refused(reply, 422, "invalid_model")["message"]


def test_a_length_that_only_the_mask_has_is_refused(ks):
    model = parse("(float[b, m] x, float[b, n] mask) => (float[b, m] y) { y = Relu(x) }")
    with pytest.raises(InvalidRequest, match="give those sizes one name"):
        load(ks, model)


@pytest.mark.parametrize(
    "body",
    [
        "a = ReduceSum(q, one)  b = ReduceSum(d, one)  y = Add(a, b)",
        """keys = Transpose<perm=[0, 2, 1]>(d)  scores = MatMul(q, keys)
        mixed = MatMul(scores, d)  summed = Add(q, mixed)  y = ReduceSum(summed, one)""",
        """both = Concat<axis=0>(q, d)  sums = ReduceSum(both, one)
        a, b = Split<num_outputs=2>(sums)  y = Add(a, b)""",
        "both = Concat<axis=1>(q, d)  y = ReduceSum(both, one)",
        # This one takes real sizes.
        "a = ReduceSum(q, one)  b = ReduceSum(d, one)  c = Add(a, b)  y = Reshape(c, to)",
    ],
)
def test_a_second_sequence_is_not_cut_by_the_mask_of_the_first(ks, body):
    proto = parse(
        f"""(float[b, n, 4] query, float[b, n] mask, float[b, n, 4] d, int64[3] to)
        => (float[b, 1, 4] y) {{ kept = Unsqueeze(mask, two)  q = Mul(query, kept)  {body} }}""",
        one=[1],
        two=[2],
    )
    inputs = {
        "query": integers(2, 5, 4),
        "d": integers(2, 5, 4, seed=1),
        "to": np.array([-1, 1, 4]),
    }
    inputs["mask"] = mask_of([2, 3], 5).astype(np.float32)
    models = [load(ks, proto)]
    if "to)" not in body:
        models.append(ks.load(calling(ks.load(proto.SerializeToString())), skip_padding="mask"))
    for model in models:
        assert_same(ks.run_model(model, inputs).outputs, reference(proto, inputs))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, other)",
        "y = Concat<axis=2>(x, other)",
        "keys = Transpose<perm=[0, 2, 1]>(other)  w = MatMul(keys, x)  y = MatMul(x, w)",
        """keys = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(x, keys)
        bias = Transpose<perm=[0, 2, 1]>(other)  biased = Add(scores, bias)
        y = MatMul(biased, x)""",
    ],
)
def test_inputs_whose_positions_are_paired_are_cut_together(ks, body):
    text = f"(float[b, n, 1] x, float[b, n, 1] other, int64[b, n] mask) => (float[] y) {{ {body} }}"
    x = np.ones((2, 3, 1), np.float32)
    y = ks.run_model(load(ks, parse(text)), {"x": x, "other": x, "mask": mask_of([1, 2], 3)}).y
    assert_array_equal(y[..., 0] != 0, mask_of([1, 2], 3))


def test_a_second_mask_is_heeded_where_the_graph_pairs_both_sequences(ks):
    text = """(float[b, n] mask, float[b, n] other_mask, float[b, n] places) => (float[] y) {
        a = Mul(mask, places)  b = Mul(other_mask, places)  y = Add(a, b)
    }"""
    model = load(ks, proto := parse(text))
    inputs = {
        "mask": mask_of([1, 2], 3),
        "other_mask": mask_of([3, 1], 3),
        "places": np.ones((2, 3)),
    }
    inputs = {name: array.astype(np.float32) for name, array in inputs.items()}
    assert_same(ks.run_model(model, inputs).outputs, reference(proto, inputs))


def calling(model):
    p = Program()
    inputs = {name: p.input(name, **port) for name, port in model.inputs.items()}
    p.output(**{name: getattr(p.run_model(model, inputs), name) for name in model.outputs})
    return p


def test_it_holds_for_a_model_in_a_program_and_for_a_whole_program(ks, leaky):
    around_it = calling(leaky)
    whole = ks.load(calling(ks.load(LEAKY.SerializeToString())), skip_padding="mask")
    both = ks.load(around_it, skip_padding="mask")
    for lengths in [2, 5, 1], [4, 2, 2], [3]:
        inputs = batch_of(lengths)
        assert_same(ks.run(around_it, inputs).outputs, row_by_row(inputs))
        assert_same(ks.run_model(whole, inputs).outputs, row_by_row(inputs))
        assert_same(ks.run_model(both, inputs).outputs, row_by_row(inputs))


def test_a_program_may_read_variables_but_not_write_them(ks):
    scale = ks.variable("skip-padding-scale", np.float32([2]))
    p = Program()
    mask = p.input("mask", "float32", ["b", "n"])
    p.output(y=p.add(mask, scale))
    model = ks.load(p, skip_padding="mask")
    assert ks.run_model(model, {"mask": [[1, 0], [1, 1]]}).y.tolist() == [[3, 0], [3, 3]]
    p.sgd(scale, np.float32([1]), learning_rate=1, in_place=True)
    with pytest.raises(InvalidRequest, match="each row would update the variables again"):
        ks.load(p, skip_padding="mask")
    with pytest.raises(InvalidRequest, match="each row would update the variables again"):
        ks.run_model(ks.load(calling(ks.load(p)), skip_padding="mask"), {"mask": [[1, 0], [1, 1]]})
    assert scale.read() == 2
    scale.delete()


def test_warmup_plans_a_row_of_each_batch(tmp_path):
    save(LEAKY, tmp_path / "leaky/model.onnx")
    options = {"format_version": 2, "skip_padding": "mask", "warmup": [{"batch": 3, "seq": 5}]}
    (tmp_path / "leaky/model.json").write_text(json.dumps(options))
    with serve("--models", tmp_path, "--max-steps", "64") as server:
        assert warmth(ok(infer(server, "leaky", **batch_of([5, 5])))) == "hit"
        assert cache(server)["misses"] == 2  # the batch and one row, and no other length
        error = refused(infer(server, "leaky", **batch_of([2] * 65)), 413, "too_large")
        assert "max_steps is 64" in error["message"]


def test_a_batch_that_may_run_padded_may_run_cut():
    model = parse(
        "(float[b, n, 256] x, int64[b, n] mask) => (float[] y) { y = MatMul(x, w) }",
        w=integers(256, 256),
    )
    inputs = {"x": integers(300, 2, 256), "mask": mask_of([1, 2] * 150, 2)}
    wanted = reference(model, inputs)["y"] * inputs["mask"][..., None]
    with serve("--max-request-bytes", "3MiB", "--max-request-work", "2e8") as server:
        padded, cut = (
            ok(upload_file(server, model, query=query))["name"]
            for query in ("", "?skip_padding=mask")
        )
        ok(infer(server, padded, **inputs))
        assert_array_equal(ok(infer(server, cut, **inputs))["outputs"]["y"], wanted)
        inputs = {"x": integers(3000, 2, 256), "mask": mask_of([1, 2] * 1500, 2)}
        refused(infer(server, cut, **inputs), 413, "too_large")
