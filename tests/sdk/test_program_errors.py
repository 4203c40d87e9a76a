"""A program prints as its steps, and a refusal names the line that made the step."""

import inspect
import pickle

import numpy as np
import pytest

import served_models
from harness import serve
from kernelserve_client import AsyncClient, Client, InvalidRequest, Program, SparseRows

X = np.ones((2, 3), np.float32)


def here():
    return f"test_program_errors.py:{inspect.currentframe().f_back.f_lineno}"


def refusal(call, *arguments, **options):
    with pytest.raises(InvalidRequest) as raised:
        call(*arguments, **options)
    assert str(raised.value) == raised.value.message
    return raised.value.message


def test_a_program_prints_as_its_steps(ks, name):
    p, table = Program(), ks.variable(name, X)
    x, rate = p.input("x", "float32", ["batch", 2]), p.input("rate")
    normed, first = p.layer_norm(p.matmul(x, X, activation="gelu")), here()
    _, second = p.sgd(table, SparseRows([1], X[:1], 2), learning_rate=rate, in_place=True), here()
    _, third = p.output(y=p.sum([normed, normed.mean]) * 2), here()
    assert str(p).splitlines() == [
        "input x: float32[batch, 2]",
        "input rate",
        f"%0 = matmul(x=x, y=<float32[2, 3]>, activation='gelu')  # step 0, {first}",
        f"%1, %1.mean = layer_norm(x=%0)  # step 1, {first}",
        f"sgd(param=<variable {name}: float32[2, 3]>, grad=<rows of 2: <float32[1, 3]>>, "
        f"in_place=True, learning_rate=rate)  # step 2, {second}",
        f"%3 = sum(xs=[%1, %1.mean])  # step 3, {third}",
        f"y = multiply(x=%3, y=2)  # step 4, {third}",
        "return y",
    ]


@pytest.mark.parametrize("subscript", [":, 0", "1:'n-1'", "..., ::-1", "None, -1, ..., :2, None"])
def test_a_slice_prints_as_it_was_written(subscript):
    p = Program()
    p.output(y=eval(f"x[{subscript}]", {"x": p.input("x")}))
    assert str(p).splitlines()[1].startswith(f"y = x[{subscript}]  # step 0")


@pytest.mark.parametrize("before", [0, 20], ids=["short", "stored"])
def test_a_refusal_names_the_line(connect, server, before):
    p = Program()
    h = p.input("x", "float32", ["n", 3])
    for _ in range(before):
        h = p.relu(h)
    wrong, line = h @ X, here()
    p.output(y=p.relu(wrong))
    ks, p = connect(server.url), pickle.loads(pickle.dumps(p))
    start = f"{line}: step {before} (matmul): "
    assert refusal(ks.run, p, {"x": X}).startswith(start)
    assert refusal(ks.load, p).startswith(start)
    assert start in refusal(ks.warmup, p, {"x": X})


def test_a_bad_value_names_the_line_in_each_program_that_leads_to_it(ks):
    inner = Program()
    ids = inner.input("ids", "int64", ["n"])
    rows, inner_line = inner.embedding(X, ids[1:]), here()
    inner.output(rows=rows)
    model, outer = ks.load(inner), Program()
    found, outer_line = outer.run_model(model, {"ids": outer.input("ids", "int64", [2])}), here()
    outer.output(y=outer.embedding(found, [0]))

    inside = f"{inner_line}: step 1 (embedding): "
    assert refusal(ks.run_model, model, {"ids": [0, 9]}).startswith(inside)
    message = refusal(ks.run, outer, {"ids": [0, 9]})
    assert message.startswith(f"{outer_line}: step 0 (run_model): {inside}")
    # The steps of a model that is only a name are not this program's.
    named = Program()
    found, line = named.run_model(model.name, {"ids": [0, 9]}), here()
    named.output(y=named.embedding(found.rows, [0]))
    assert refusal(ks.run, named).startswith(f"{line}: step 0 (run_model): step 1 (embedding): ")


def test_an_error_in_an_onnx_model_names_the_node(ks):
    model, p = ks.load(served_models.encoder().SerializeToString()), Program()
    assert refusal(ks.run_model, model, {"ids": [[10]]}).startswith("lookup: ")
    hidden, line = p.run_model(model, {"ids": [[10]]}), here()
    p.output(y=hidden)
    assert refusal(ks.run, p).startswith(f"{line}: step 0 (run_model): lookup: ")


def test_a_checked_save_writes_only_what_a_server_takes(ks, tmp_path, name):
    p = Program()
    flat, line = p.reshape(p.input("x", "float32", ["n"]), shape=[-1, 2]), here()
    p.output(y=flat @ ks.variable(name, X))
    message = refusal(p.save, tmp_path / "odd", warmup=[{"n": 4}, {"n": 3}], check=ks)
    assert f"{line}: step 0 (reshape): " in message
    p.save(tmp_path / "even", check=ks)  # though no plan exists for n = 1

    p.output(wrong=flat @ X.T)
    assert "step 2 (matmul): " in refusal(p.save, tmp_path / "wrong", check=ks)
    assert [each.name for each in tmp_path.iterdir()] == ["even"]


def test_a_save_is_checked_even_if_its_weights_are_more_than_one_body(tmp_path, random):
    p = Program()
    p.output(y=p.input("x", "float32", ["n", 100]) @ random(100, 100) @ random(99, 100))
    with serve("--max-body-bytes", "64KiB") as server, Client(server.url) as ks:
        assert "step 1 (matmul): " in refusal(p.save, tmp_path, check=ks)


@pytest.mark.parametrize("check", [True, "http://127.0.0.1:8000", AsyncClient()], ids=repr)
def test_only_a_client_can_check(tmp_path, check):
    with pytest.raises(TypeError, match="must be a Client"):
        Program().save(tmp_path, check=check)


def test_a_step_without_a_gradient_is_named_with_its_line(ks):
    p = Program()
    x = p.input("x", "float32", [2, 3])
    rounded, line = p.dequantize(p.quantize(x, out_scale=0.1)), here()
    p.output(grad=p.gradients(p.reduce_sum(rounded), [x])[0])
    assert f"cannot differentiate step 1 (dequantize) at {line}: " in refusal(ks.run, p, {"x": X})
