"""A program is saved with its variables' present values, and served after a reload."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import kernelserve_client as sdk
from harness import serve
from kernelserve_client._values import ITEM_SIZES

X = np.float32([[1, 2]])


def affine(weight, bias):
    p = sdk.Program()
    p.output(y=p.input("x", "float32", ["n", 2]) @ weight + bias)
    return p


def copies(*variables):
    p = sdk.Program()
    p.output(**{f"y{n}": p.cast(each, dtype=each.dtype) for n, each in enumerate(variables)})
    return p


def saved(folder):
    weights = load_file(folder / "weights.safetensors")
    return [weights[name] for name in sorted(weights, key=lambda name: int(name.split("_")[1]))]


def test_a_running_server_serves_each_save_after_a_reload(tmp_path):
    with serve("--models", tmp_path) as server, sdk.Client(server.url) as ks:
        weight, bias = ks.variable("w", np.eye(2, dtype=np.float32)), ks.variable("b", [0.0])
        plain, nested = affine(weight, bias), sdk.Program()
        inner = nested.run_model(ks.load(plain), {"x": nested.input("x", "float32", ["n", 2])})
        nested.output(y=inner + bias)
        for n in 1, 2:
            bias.assign([n])
            plain.save(tmp_path / "plain")
            nested.save(tmp_path / "nested")
            bias.assign([-1])
            assert sorted(ks.reload()["loaded"]) == ["nested", "plain"]
            assert_array_equal(ks.run_model("plain", {"x": X}).y, X + n)
            assert_array_equal(ks.run_model("nested", {"x": X}).y, X + 2 * n)
        assert_array_equal(ks.run(plain, {"x": X}).y, X - 1)  # it still reads its variables
        weight.delete()
        assert_array_equal(ks.run_model("plain", {"x": X}).y, X + 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 33)])
def test_every_bit_of_every_dtype_is_saved(ks, name, tmp_path, shape):
    rng, values = np.random.default_rng(0), []
    for dtype, size in ITEM_SIZES.items():
        bits = rng.integers(
            0, 2 if dtype == "bool" else 256, size * np.prod(shape, dtype=int), "u1"
        )
        values.append(bits.view(dtype).reshape(shape))
    copies(*(ks.variable(f"{name}.{each.dtype}", each) for each in values)).save(tmp_path)
    for got, want in zip(saved(tmp_path), values, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, shape, want.tobytes())


def test_a_save_during_training_holds_one_steps_values(ks, name, tmp_path):
    variables = [ks.variable(f"{name}.{n}", np.zeros(1000, np.float32)) for n in range(8)]
    step, done = sdk.Program(), threading.Event()
    for variable in variables:
        step.assign(variable, step.add(variable, 1))

    def train():
        while not done.is_set():
            ks.run(step)

    seen = set()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            while len(seen) < 10 and not training.done():
                copies(*variables).save(tmp_path)
                (value,) = np.unique(saved(tmp_path))
                seen.add(value)
        finally:
            done.set()
    training.result()


def test_variables_too_large_for_one_request_are_saved_unless_they_change(relay, tmp_path):
    def write_before_the_last_read(exchange, _):
        if is_training and exchange.path == "/v1/tensors/v2":
            server.request("PUT", "/v1/tensors/v0", -values[0])
        return exchange.forward(server)

    values, is_training = [np.full(100_000, n + 1, np.float32) for n in range(3)], False
    with serve("--max-request-bytes", "1MiB") as server:
        ks = sdk.Client(relay(write_before_the_last_read).url)
        program = copies(*(ks.variable(f"v{n}", each) for n, each in enumerate(values)))
        program.save(tmp_path)
        is_training = True
        with pytest.raises(sdk.Conflict, match="'v0' changed"):
            program.save(tmp_path)
    assert_array_equal(saved(tmp_path), values)


def test_an_async_clients_variables_are_saved(server, name, tmp_path):
    async def main():
        async with sdk.AsyncClient(server.url) as ks:
            variable = await ks.variable(name, X)
            copies(variable).save(tmp_path)
            return await variable.read()

    assert_array_equal([asyncio.run(main())], saved(tmp_path))


def test_what_cannot_be_saved_leaves_no_folder(ks, name, tmp_path):
    bias = ks.variable(name, [1.0])
    training, forward = (affine(np.eye(2, dtype=np.float32), bias) for _ in range(2))
    training.adam(bias, [1.0], learning_rate=0.1)
    with pytest.raises(ValueError, match="update steps"):
        training.save(tmp_path / "m")
    silent = sdk.Program()
    silent.assign(silent.input("target", "float32", [1]), 0)
    with pytest.raises(ValueError, match="must return something"):
        silent.save(tmp_path / "m")
    bias.delete()
    with pytest.raises(sdk.TensorNotFound):
        forward.save(tmp_path / "m")
    ks.variable(name, [2.0])
    with pytest.raises(sdk.VariableRolledBack):
        forward.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())
