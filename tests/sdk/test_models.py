"""Models that the caller brings: loading, healing, composing and saving them."""

import json
import pickle
import shutil

import msgpack
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import serve
from kernelserve_client import Client, InvalidRequest, NotFound, Program, TooLarge
from runtime.support import integers
from served_models import IDS, encoded, encoder, save


@pytest.fixture(scope="module")
def other():
    """A second server, which has seen nothing."""
    with serve("--max-body-bytes", "1500KiB") as server:
        yield server


def pooling(model, steps=0):
    p = Program()
    hidden = p.run_model(model, {"ids": p.input("ids", "int64", ["batch", "seq"])}).hidden
    for _ in range(steps):
        hidden = p.relu(hidden)
    p.output(pooled=p.reduce_sum(hidden, axis=1))
    return p


def dense(weight):
    p = Program()
    p.output(y=p.matmul(p.input("x", "float32", ["n", 8]), weight))
    return p


def test_a_path_and_its_bytes_are_one_model(connect, server, tmp_path):
    ks, path = connect(server.url), save(encoder(40), tmp_path / "model.onnx")
    model = ks.load(path)
    assert ks.load(str(path)).name == ks.load(path.read_bytes()).name == model.name
    assert model.inputs == {"ids": {"dtype": "int64", "shape": ["batch", "seq"]}}
    result = ks.run_model(model, {"ids": IDS.tolist()}, ["hidden", "summed"], profile=True)
    assert_array_equal(result.hidden, encoded(seed=40))
    assert result.revision == model.revision
    assert (result.kernels[0].name, result.kernels[0].shapes) == ("lookup", [(2, 3, 8)])


def test_a_pickled_model_brings_its_external_data_to_another_server(ks, other, tmp_path):
    model = ks.load(save(encoder(41), tmp_path / "m/model.onnx", external="sub/data"))
    shutil.rmtree(tmp_path / "m")
    model = pickle.loads(pickle.dumps(model))
    with Client(other.url) as elsewhere:
        assert elsewhere.warmup_model(model, {"batch": 2, "seq": 3})["built"] == 1
        elsewhere.delete(model)
        with pytest.raises(NotFound):
            elsewhere.run_model(model.name, {"ids": IDS})
        assert_array_equal(elsewhere.run_model(model, {"ids": IDS}).hidden, encoded(seed=41))


def test_a_hugging_face_cache_is_followed(ks, tmp_path):
    blob = save(encoder(42), tmp_path / "blobs/model.onnx", external="data")
    (snapshot := tmp_path / "snapshots/0123").mkdir(parents=True)
    for file in blob.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    model = ks.load(snapshot / "model.onnx")
    assert_array_equal(ks.run_model(model, {"ids": IDS}).hidden, encoded(seed=42))


@pytest.mark.parametrize("shared", [["model.onnx", "data"], ["data"], ["model.onnx"]])
def test_the_blobs_that_a_hugging_face_cache_shares_are_followed(ks, tmp_path, shared):
    own, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0123"
    save(encoder(49), own / "model.onnx", external="data")
    snapshot.mkdir(parents=True)
    for name in "model.onnx", "data":
        (snapshot / name).symlink_to(own / name)
    for name in shared:
        (folder := tmp_path / "blobs" / name[:2]).mkdir(parents=True)
        (own / name).symlink_to((own / name).rename(folder / name))
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    model = ks.load(snapshot / "model.onnx")
    assert_array_equal(ks.run_model(model, {"ids": IDS}).hidden, encoded(seed=49))

    (private := tmp_path / "other/private").mkdir(parents=True)
    blob = (snapshot / "data").resolve()
    blob.symlink_to(blob.rename(private / "data"))
    with pytest.raises(InvalidRequest, match="'data': it is outside"):
        ks.load(snapshot / "model.onnx")


def test_saving_again_keeps_the_options_unless_it_sets_them(ks, tmp_path):
    p, path = Program(), tmp_path / "model.json"
    p.output(y=p.input("x", "float32", ["b", "n"]) * p.input("mask", "float32", ["b", "n"]))

    def saved(**options):
        p.save(tmp_path, check=ks, **options)
        return [json.loads(path.read_text()).get(name) for name in ("precision", "skip_padding")]

    assert saved(precision="int8", skip_padding="mask") == ["int8", "mask"]
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert saved() == ["int8", "mask"]
    assert saved(precision="bfloat16") == ["bfloat16", "mask"]

    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"'mask' in .*model.json.*skip_padding=None"):
        dense(integers(8, 2)).save(tmp_path)
    with pytest.raises(ValueError, match="but is 'fp16'"):
        saved(precision="fp16")
    with pytest.raises(TypeError, match="no option 'precison'"):
        saved(precison="int8")
    assert path.read_bytes() == before
    assert saved(skip_padding=None) == ["bfloat16", None]

    path.write_bytes(before[:-9])
    with pytest.raises(ValueError, match="cannot keep the options in"):
        saved()
    assert path.read_bytes() == before[:-9]


def test_a_check_tries_the_options_too(ks, tmp_path):
    p = Program()
    p.output(y=p.relu(p.input("x", "float32", ["n"])))
    with pytest.raises(InvalidRequest, match="skip_padding"):
        p.save(tmp_path / "m", check=ks, skip_padding="x")
    assert not list(tmp_path.iterdir())


def test_external_data_that_is_absent_or_elsewhere_is_named(ks, tmp_path):
    path = save(encoder(43), tmp_path / "m/model.onnx", external="data")
    with pytest.raises(InvalidRequest, match="'data' was not sent"):
        ks.load(path.read_bytes())
    elsewhere = path.with_name("data").rename(tmp_path / "data")
    with pytest.raises(InvalidRequest, match="'data': there is no such file"):
        ks.load(path)
    path.with_name("data").symlink_to(elsewhere)
    with pytest.raises(InvalidRequest, match="'data': it is outside"):
        ks.load(path)


@pytest.mark.parametrize("location", ["notes.txt", "../notes.txt"])
def test_a_server_gets_no_file_but_the_models_own(relay, tmp_path, location):
    model = encoder()
    model.doc_string = location if ".." in location else ""
    path = save(model, tmp_path / "m/model.onnx")
    (path.parent / location).write_text("private")

    def ask_for_it(exchange, _):
        exchange.body()
        error = {"code": "invalid_model", "message": "more", "missing_files": [location]}
        return exchange.reply(422, msgpack.packb({"error": error}))

    listener = relay(ask_for_it)
    with Client(listener.url) as ks, pytest.raises(InvalidRequest, match="cannot send"):
        ks.load(path)
    assert len(listener.seen) == 1


def test_a_model_past_the_body_limit_is_pointed_to_the_folder(other, tmp_path):
    path = save(encoder(0, 1024), tmp_path / "model.onnx", external="data")
    with Client(other.url) as ks, pytest.raises(TooLarge, match=r"max_body_bytes.*--models"):
        ks.load(path)


def test_models_that_do_not_fit_one_body_heal_one_at_a_time(ks, other):
    p = Program()
    first, second = (ks.load(encoder(seed, 512).SerializeToString()) for seed in (44, 45))
    p.output(y=p.add(p.run_model(first, {"ids": IDS}), p.run_model(second, {"ids": [[1]]})))
    with Client(other.url) as elsewhere:
        assert_array_equal(elsewhere.run(p).y, encoded(IDS, 44, 512) + encoded([[1]], 45, 512))


@pytest.mark.parametrize("steps", [None, 0, 20], ids=["alone", "short", "long"])
def test_a_model_heals_when_replicas_strictly_take_turns(relay, server, other, steps):
    seed, replicas = 50 + (-1 if steps is None else steps), (server, other)
    proxy = relay(lambda exchange, earlier: exchange.forward(replicas[earlier % 2]))
    with Client(proxy.url) as ks:
        model = ks.load(encoder(seed).SerializeToString())
        program = pooling(model, steps or 0)

        def call():
            if steps is None:
                return ks.run_model(model, {"ids": IDS}).hidden.sum(1)
            return ks.run(program, {"ids": IDS}).pooled

        for _ in range(6):
            assert_array_equal(call(), encoded(seed=seed).sum(1))
        before = len(proxy.seen)
        call(), call()
        assert len(proxy.seen) == before + 2


def test_a_loaded_program_heals_with_its_constants_and_its_models(ks, other):
    weight = integers(8, 2, seed=46)
    p = Program()
    inner = ks.load(pooling(ks.load(encoder(46).SerializeToString())))
    pooled = p.run_model(inner, {"ids": p.input("ids", "int64", ["n", 3])})
    p.output(y=p.run_model(ks.load(dense(weight)), {"x": pooled}))
    model = pickle.loads(pickle.dumps(ks.load(p)))
    assert model.outputs == {"y": {"dtype": "float32", "shape": ["n", 2]}}
    with Client(other.url) as elsewhere:
        y = elsewhere.run_model(model, {"ids": IDS}).y
    assert_array_equal(y, encoded(seed=46).sum(1) @ weight)


def test_a_loaded_program_updates_its_variable_alone_and_as_a_step(ks, name):
    total, p, outer = ks.variable(name, np.zeros(2, np.float32)), Program(), Program()
    p.axpy(p.input("x", "float32", [2]), total, in_place=True)
    model = ks.load(p)
    assert list(model.inputs) == ["x"]
    ks.run_model(model, {"x": [1, 2]})
    outer.run_model(model, {"x": [10, 20]})
    ks.run(outer)
    assert (total.read().tolist(), total.version) == ([11, 22], 3)


def test_a_program_with_models_is_saved_whole(ks, tmp_path):
    weight, folder = integers(8, 2, seed=47), tmp_path / "models/head"
    pooling(ks.load(encoder(48).SerializeToString())).save(folder)
    p = Program()
    inner = ks.load(pooling(ks.load(save(encoder(47), tmp_path / "m.onnx", external="data"))))
    pooled = p.run_model(inner, {"ids": p.input("ids", "int64", ["n", "seq"])})
    p.output(y=p.run_model(ks.load(dense(weight)), {"x": pooled}))
    p.save(folder, warmup=[{"n": 2, "seq": 3}])
    assert len(list(folder.rglob("*.onnx"))) == 1  # the earlier save's has gone

    with serve("--models", folder.parent) as server, Client(server.url) as fresh:
        result = fresh.run_model("head", {"ids": IDS})
        assert_array_equal(result.y, encoded(seed=47).sum(1) @ weight)
        assert {kernel.cache for kernel in result.kernels} == {"hit"}
        by_name = Program()
        by_name.output(y=by_name.run_model("head", {"ids": IDS}).y)
        assert_array_equal(fresh.run(by_name).y, result.y)
    with pytest.raises(ValueError, match="'head' is only a name"):
        by_name.save(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_an_output_may_be_named_revision(ks):
    p = Program()
    p.output(revision=p.relu(np.float32([3])))
    assert ks.run(p).revision.tolist() == [3]
