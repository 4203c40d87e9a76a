"""Sequences: a model's state stays on the server from one call to the next."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from generation.support import MIB, held, wait_for_held
from harness import serve
from kernelserve_client import AsyncClient, Client, Constant, KernelserveError, NotFound, Program
from onnx_models import parse
from runtime.support import infer, ok, refused, upload_file
from sdk.conftest import relay  # noqa: F401
from served_models import save

STATE = {"total": "next_total"}


def summer(factor=1):
    """`y` is the sum of the ids so far, times the factor. It has no id above 9."""
    text = """(int64[n] x, float[n] total) => (float[n] y, float[n] next_total) {
        value = Gather(values, x)
        next_total = Add(total, value)
        y = Mul(next_total, factor)
    }"""
    return parse(text, values=np.arange(10, dtype="f4"), factor=np.float32(factor))


def recorder():
    """It keeps all the rows that it has been given, and `y` has their sum."""
    text = """(float[new, width] x, float[old, width] rows)
    => (float[1, width] y, float[all, width] more) {
        more = Concat<axis = 0>(rows, x)
        y = ReduceSum(more, first)
    }"""
    return parse(text, first=[0])


def write(folder, model, state):
    save(model, folder / "model.onnx")
    (folder / "model.json").write_text(json.dumps({"format_version": 2, "state": state}))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write(root / "sum", summer(), STATE)
    write(root / "record", recorder(), {"rows": "more"})
    return root


@pytest.fixture(scope="module")
def shared(root):
    with serve("--models", root, "--max-state-bytes", 4 * MIB) as running:
        yield running
        assert '"level": "error"' not in running.log()


@pytest.fixture
def server(shared):
    """Every test must leave it with all of its memory for state returned."""
    yield shared
    wait_for_held(shared, sequences=0, bytes=0)


@pytest.fixture
def ks(server):
    with Client(server.url, retry_for=0) as client:
        yield client


@pytest.fixture
def folder(server, root):
    """Where the model `own` is to be written."""
    yield root / "own"
    shutil.rmtree(root / "own", ignore_errors=True)
    ok(reload(server))


def reload(server):
    return server.request("POST", "/v1/reload")


def step(server, x, id="a", model="sum", **place):
    inputs = {} if x is None else {"x": [x] if isinstance(x, int) else x}
    body = {"inputs": inputs, "sequence": {"id": id, **place}}
    return server.request("POST", f"/v1/models/{model}", body)


def y(reply):
    return ok(reply)["outputs"]["y"].item()


def sums(ks, model):
    with ks.sequence(model) as sequence:
        return [sequence.run({"x": [x]}).y.item() for x in (1, 2, 3)]


def test_each_sequence_has_its_own_state(server):
    ids = "a", "7", 7
    assert [y(step(server, n, id, start=True)) for n, id in enumerate(ids)] == [0, 1, 2]
    assert y(step(server, [[9.0]], "a", "record", start=True, end=True)) == 9
    assert held(server)["sequences"] == 3
    assert [y(step(server, 5, id, end=True)) for id in ids] == [5, 6, 7]


def test_json_steps(server):
    def post(**place):
        body = json.dumps({"inputs": {"x": [2]}, "sequence": {"id": "call-7", **place}}).encode()
        reply = server.request("POST", "/v1/models/sum", body, {"Content-Type": "application/json"})
        return {name: each["data"] for name, each in ok(reply)["outputs"].items()}

    assert [post(start=True, end=False, step=0), post(end=True)] == [{"y": [2]}, {"y": [4]}]


def test_async_sequences_run_side_by_side(server):
    async def count(ks, x):
        async with ks.sequence("sum") as sequence:
            return [(await sequence.run({"x": [x]})).y.item() for _ in range(3)]

    async def main():
        async with AsyncClient(server.url) as ks:
            return await asyncio.gather(*(count(ks, x) for x in range(10)))

    assert asyncio.run(main()) == [[x, 2 * x, 3 * x] for x in range(10)]


@pytest.mark.parametrize("id", [42, "call-7"])
def test_tritons_sequence_parameters(server, id):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    x = triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([3]))
    places = {"sequence_start": True}, {}, {"sequence_end": True}
    results = [client.infer("sum", [x], sequence_id=id, **place) for place in places]
    assert [each.as_numpy("y").item() for each in results] == [3, 6, 9]
    assert results[0].as_numpy("next_total") is None
    with pytest.raises(InferenceServerException, match="no sequence") as caught:
        client.infer("sum", [x], sequence_id=id)
    assert caught.value.status() == "404"
    client.close()


# The option


def test_the_option_comes_with_an_upload(ks, server):
    assert sums(ks, ks.load(summer().SerializeToString(), state=STATE)) == [1, 3, 6]
    uploaded = ok(upload_file(server, summer(2), query='?state={"total":"next_total"}'))
    assert sums(ks, uploaded["name"]) == [2, 6, 12]
    without = ok(upload_file(server, summer(2)))["name"]
    refused(step(server, 1, model=without, start=True), 422, "missing_input")


def test_a_program_has_state_uploaded_or_saved(ks, server, folder):
    program = Program()
    x, total = (program.input(name, "float32", ["n"]) for name in ("x", "total"))
    following = program.add(x, total)
    program.output(next_total=following, y=program.multiply(following, np.array([2], "f4")))
    assert sums(ks, ks.load(program, state=STATE)) == [2, 6, 12]
    program.save(folder, state=STATE, check=ks)
    program.save(folder)  # which keeps the option
    ok(reload(server))
    assert sums(ks, "own") == [2, 6, 12]


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ('{"totl":"next_total"}', "Did you mean 'total'"),
        ('{"total":"next"}', "output 'next'"),
        ('{"x":"y"}', "'x' is int64, but 'y' is float32"),
        ('["total"]', "state must map"),
        ('{"total":1}', "state must map"),
        ("total", "state must map"),
    ],
)
def test_a_bad_option_is_refused(server, state, problem):
    reply = upload_file(server, summer(), query=f"?state={state}")
    assert problem in refused(reply, 422)["message"]


def test_an_output_that_could_never_be_the_next_input_is_refused(ks):
    model = parse("(float[2] h) => (float[4] next) { next = Concat<axis = 0>(h, h) }")
    with pytest.raises(KernelserveError, match=r"'h' is \[2\], but 'next' is \[4\]"):
        ks.load(model.SerializeToString(), state={"h": "next"})


def test_skip_padding_is_refused_rather_than_ignored(ks):
    model = parse("(float[b, n] x, float[b, n] mask) => (float[b, n] y) { y = Mul(x, mask) }")
    padded = ks.load(model.SerializeToString(), skip_padding="mask")
    with ks.sequence(padded) as sequence, pytest.raises(KernelserveError, match="skip_padding"):
        sequence.run({"x": [[1.0]], "mask": [[1.0]]})


# The state's values


def test_state_starts_as_zeros_that_are_empty_where_it_grows(ks):
    rows = np.arange(12, dtype="f4").reshape(4, 3)
    with ks.sequence("record") as sequence:
        assert_array_equal(sequence.run({"x": rows[:1]}, ["more"]).more, rows[:1])
        assert list(sequence.run({"x": rows[1:3]}).outputs) == ["y"]
        assert_array_equal(sequence.run({"x": rows[3:]}, ["more", "y"]).more, rows)


def test_a_free_axis_that_does_not_grow_starts_at_one(ks):
    text = "(float[1] x, float[2, a] h) => (float[2, b] next) { next = Add(h, x) }"
    with ks.sequence(ks.load(parse(text).SerializeToString(), state={"h": "next"})) as sequence:
        assert sequence.run({"x": [1.0]}).outputs == {}
        assert sequence.run({"x": [2.0]}, ["next"]).next.tolist() == [[3], [3]]


def test_a_caller_that_gives_the_state_sets_it(ks):
    with ks.sequence("sum") as sequence:
        assert sequence.run({"x": [1], "total": [10]}).y == 11
        assert sequence.run({"x": [1]}).y == 12
        given = {"x": [1, 2], "total": Constant(np.array([20, 30], "f4"))}
        assert sequence.run(given).y.tolist() == [21, 32]
        assert sequence.run({"x": [1, 1]}).y.tolist() == [22, 33]


def test_without_a_sequence_the_state_is_the_callers(server):
    outputs = ok(infer(server, "sum", x=[1], total=[4]))["outputs"]
    assert outputs == {"y": 5, "next_total": 5}
    refused(infer(server, "sum", x=[1]), 422, "missing_input")


# Failures and retries


def test_a_failed_step_changes_nothing(ks):
    with ks.sequence("sum") as sequence:
        for expected in 1, 2:
            for bad in {"x": [10]}, {"x": [10], "total": [99]}, {"x": [[1]]}, {"z": [1]}:
                with pytest.raises(KernelserveError):
                    sequence.run(bad)
            assert sequence.run({"x": [1]}).y == expected


def test_a_failed_start_or_end_changes_nothing(server):
    refused(step(server, 10, start=True), 422)
    refused(step(server, 1), 404, "sequence_not_found")
    ok(step(server, 1, start=True))
    refused(step(server, 10, start=True), 422)
    refused(step(server, 10, end=True), 422)
    assert y(step(server, 1, end=True)) == 2


def test_a_start_begins_again_and_an_ended_sequence_never_does(server):
    assert [y(step(server, x, start=True)) for x in (5, 1)] == [5, 1]
    assert ok(step(server, None, end=True))["outputs"] == {}
    for place in {}, {"end": True}, {"step": 0}:
        refused(step(server, 1, **place), 404, "sequence_not_found")


def test_a_repeat_of_the_last_step_gets_its_reply_again(server):
    for number, place in enumerate([{"start": True}, {}, {"end": True}]):
        assert [y(step(server, 1, "b", step=number, **place)) for _ in range(3)] == [number + 1] * 3
    refused(step(server, 1, "b", step=3), 404, "sequence_not_found")


def test_a_step_out_of_order_is_refused(server):
    ok(step(server, 1, start=True, step=0))
    ok(step(server, 1, step=1))
    for x, number in (1, 0), (2, 1), (1, 3):
        assert refused(step(server, x, step=number), 409, "step_conflict")["step"] == 2
    assert y(step(server, 1, step=2, end=True)) == 3


def test_the_sdks_retry_is_applied_once(server, relay):  # noqa: F811
    def lose_every_other_reply(exchange, number):
        reply = exchange.ask(server)
        return number % 2 and exchange.reply(*reply)

    proxy = relay(lose_every_other_reply)
    with Client(proxy.url) as ks:
        assert sums(ks, "sum") == [1, 3, 6]
    ids = [headers["Kernelserve-Sequence"] for *_, headers in proxy.seen]
    assert len(ids) == 8 and len(set(ids)) == 1 and ids[0]


def test_the_sdk_never_starts_a_sequence_again(ks, server):
    with ks.sequence("sum") as lost:
        lost.run({"x": [1]})
        ok(step(server, None, lost.id, end=True))
        for _ in range(2):
            with pytest.raises(NotFound, match="no sequence"):
                lost.run({"x": [1]})
    with ks.sequence("sum") as closed:
        pass
    with pytest.raises(NotFound):
        closed.run({"x": [1]})


@pytest.mark.parametrize(
    "place",
    ["a", {}, {"id": ""}, {"id": -1}, {"id": 1.5}, {"id": "a" * 129}]
    + [{"id": 1, **bad} for bad in ({"start": 1}, {"step": -1}, {"step": True}, {"stop": True})],
    ids=lambda place: str(place)[:30],
)
def test_a_bad_sequence_is_refused(server, place):
    reply = server.request("POST", "/v1/models/sum", {"inputs": {"x": [1]}, "sequence": place})
    refused(reply, 422, "invalid_request")


# Lifetime and memory


def test_a_sequence_keeps_its_revision_whatever_becomes_of_the_model(ks, server, folder):
    write(folder, summer(2), STATE)
    ok(reload(server))
    with ks.sequence("own") as sequence:
        revision = sequence.run({"x": [1]}).revision
        write(folder, summer(10), STATE)
        ok(reload(server))
        assert sums(ks, "own") == [10, 30, 60]
        assert sequence.run({"x": [1]}).y == 4

        shutil.rmtree(folder)
        ok(reload(server))
        result = sequence.run({"x": [1]})
        assert (result.y, result.revision) == (6, revision)
        refused(step(server, 1, model="own", start=True), 404, "model_not_found")


def test_a_sequence_outlives_its_upload(ks, server):
    model = ks.load(summer(3).SerializeToString(), state=STATE)
    assert server.request("DELETE", f"/v1/models/{model.name}").status < 300
    with ks.sequence(model) as sequence:
        assert sequence.run({"x": [1]}).y == 3  # which sends the model again
        assert server.request("DELETE", f"/v1/models/{model.name}").status < 300
        assert sequence.run({"x": [1]}).y == 6


def test_an_idle_sequence_expires(root):
    with serve("--models", root, "--sequence-timeout", 0.05) as server:
        ok(step(server, 1, start=True, step=0))
        wait_for_held(server, sequences=0, bytes=0)
        assert "sequence_timeout" in refused(step(server, 1), 404, "sequence_not_found")["message"]


def test_a_new_sequence_without_room_is_refused_and_evicts_nobody(server):
    def record(id, mib, **place):
        return step(server, np.ones((int(mib * MIB) // 4, 1), "f4"), id, "record", **place)

    ok(record("a", 3, start=True))
    assert 3 * MIB < held(server)["bytes"] < 3.1 * MIB
    full = record("b", 2, start=True)
    assert refused(full, 429, "state_full") and full.headers["Retry-After"]
    refused(record("b", 5, start=True), 413, "too_large")
    refused(record("a", 2), 413, "too_large")
    assert y(record("a", 0.5, end=True)) == 3.5 * MIB / 4
    assert y(record("b", 2, start=True, end=True)) == 2 * MIB / 4
