import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelserve_client as sdk
from harness import serve


def encoder(on, ids, table, weight):
    """Runs at once on a client, and records steps on a program."""
    hidden = on.matmul(on.embedding(table, ids), weight, activation="gelu")
    first = on.embedding(table, [0])
    return on.layer_norm(on.sum([hidden, on.multiply(first, hidden.out)]), outputs=["out", "mean"])


def encoder_program(table, weight):
    program = sdk.Program()
    normed = encoder(program, program.input("ids", np.int64, ["batch", "seq"]), table, weight)
    program.output(y=program.reshape(normed, shape=("batch", -1)), mean=normed.mean)
    return program


def test_a_program_gives_what_its_steps_give_one_at_a_time(connect, server, ks, random):
    table, weight = random(10, 6), ks.put(random(6, 6))
    program = encoder_program(table, weight)
    for ids in ([[1, 2, 3]], np.array([[4, 5], [6, 7]])):
        whole, stepwise = (
            connect(server.url).run(program, {"ids": ids}),
            encoder(ks, ids, table, weight),
        )
        assert list(whole.outputs) == ["y", "mean"]
        assert_allclose(whole.y, stepwise.out.reshape(len(ids), -1), atol=1e-5)
        assert_allclose(whole.mean, stepwise.mean, atol=1e-5)


def test_a_program_can_be_warmed_pickled_and_extended_after_a_run(ks, random):
    program, x = sdk.Program(), random(200, 100)
    doubled = program.multiply(program.input("x", "float32", ["n", 100]), 2)
    program.output(doubled=doubled)
    assert ks.warmup(program, {"x": sdk.TensorSpec("float32", (200, 100))})["built"] == 1
    assert ks.run(program, {"x": x}).kernels[0].cache == "hit"
    program.output(more=program.add(doubled, x))
    assert_array_equal(ks.run(pickle.loads(pickle.dumps(program)), {"x": x}).more, 2 * x + x)


def test_a_training_step_takes_its_rate_from_an_input(ks, name):
    table, program = ks.variable(name, np.ones((4, 2), np.float32)), sdk.Program()
    ids = program.input("ids", "int64", ["n"])
    rows = program.embedding(table, ids)
    gradient = program.embedding_grad(table, ids, rows).grad_table
    program.sgd(table, gradient, learning_rate=program.input("rate"), in_place=True)
    program.output(total=program.reduce_sum(rows))
    ks.run(program, {"ids": [1, 3], "rate": 0.5})
    second = ks.run(program, {"ids": [1, 2], "rate": 0.25})
    assert (second.total, second.kernels[0].cache) == (3, "hit")
    assert table.read()[:, 0].tolist() == [1, 0.375, 0.75, 0.5]


def test_a_program_follows_its_variable_through_a_rollback(ks, name):
    total, program = ks.variable(name, [[0.0]]), sdk.Program()
    program.axpy(sdk.SparseRows([0, 0], [[1], [2]], 1), total, in_place=True)
    total.delete()
    ks.variable(name, [[10.0]])
    with pytest.raises(sdk.VariableRolledBack):
        ks.run(program)
    total.reattach()
    ks.run(program)
    assert total.read() == 13


def test_a_saved_program_is_served_as_a_model(connect, tmp_path, random):
    program = encoder_program(random(10, 6).astype(ml_dtypes.bfloat16), random(6, 6).T)
    program.save(tmp_path / "encoder", warmup=[{"batch": 1, "seq": np.int64(3)}])
    files = sorted((tmp_path / "encoder").iterdir())
    assert [file.name for file in files] == ["model.json", "weights.safetensors"]
    assert files[0].stat().st_mode == files[1].stat().st_mode
    assert json.loads(files[0].read_text())["format_version"] == 2

    with serve("--models", tmp_path) as server:
        ks, inputs = connect(server.url), {"ids": [[1, 2, 3]]}
        assert ks.models()[0]["inputs"] == {"ids": {"dtype": "int64", "shape": ["batch", "seq"]}}
        served = ks.run_model("encoder", inputs)
        assert served.kernels[0].cache == "hit"
        assert_array_equal(served.y, ks.run(program, inputs).y)
        assert list(ks.run_model("encoder", inputs, ["mean"]).outputs) == ["mean"]
        assert ks.warmup_model("encoder", {"batch": 2, "seq": 9})["built"] == 1


def test_whatever_runs_is_saved_and_served_with_the_same_results(ks, tmp_path):
    program = sdk.Program()
    x = program.input("x", "fp16", ["n", 7])
    program.output(
        narrow=program.cast(x, dtype="bf16"),
        masked=program.maximum(x, -np.inf),
        poisoned=program.add(x, np.nan, out_dtype="torch.float32"),
        only_for_some_sizes=program.reshape(x, shape=[-1, 91]),
    )
    program.save(tmp_path / "m")
    inputs = {"x": np.ones((13, 7), np.float16)}
    with serve("--models", tmp_path) as server:
        served = sdk.Client(server.url).run_model("m", inputs)
    for name, expected in ks.run(program, inputs).outputs.items():
        assert_array_equal(served[name], expected, strict=True)


def test_a_program_that_is_no_model_leaves_the_folder_alone(tmp_path):
    def saving(other, shape=("n",), **options):
        program = sdk.Program()
        x = program.input("x", "float32" if shape else None, shape)
        program.output(y=program.add(x, other))
        return lambda: program.save(tmp_path, **options)

    for reason, save in {
        "need a dtype": saving(1, None),
        "dense": saving(sdk.SparseRows([0], [1.0], 1)),
        r"sizes for \['n'\]": saving(1, warmup=[{"m": 1}]),
    }.items():
        with pytest.raises(ValueError, match=reason):
            save()
    assert not list(tmp_path.iterdir())


def test_mistakes_in_a_program_are_named(ks):
    program = sdk.Program()
    x = program.input("x")
    y = program.relu(x)
    with pytest.raises(ValueError, match="returns nothing"):
        ks.run(program, {"x": [1.0]})
    program.output(y=y)
    for reason, mistake in {
        "another program": lambda: sdk.Program().relu(y),
        "already has a value named 'x'": lambda: program.input("x"),
        "already returned as 'y'": lambda: program.output(z=y.out),
        "result of a step": lambda: program.output(z=x),
        r"takes \['x'\], but got \['z'\]": lambda: ks.run(program, {"z": [1.0]}),
    }.items():
        with pytest.raises(ValueError, match=reason):
            mistake()
    program.output(z=program.layer_norm(y).varience)
    with pytest.raises(sdk.InvalidRequest, match=r"step.*Did you mean 'variance'"):
        ks.run(program, {"x": [1.0]})
