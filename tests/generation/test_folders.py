"""The files beside a generating model, as exporters and users save them."""

import json
import shutil

import pytest

import decoders
from decoders import START, prompt
from generation.support import generate, held, tokens
from harness import wait_until
from kernelserve.errors import StartupError
from kernelserve.formats.generation import files_for, read_config
from kernelserve.formats.layout import Root
from runtime.support import ok, refused


def reload(server):
    return server.request("POST", "/v1/reload")


def configure(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))


@pytest.fixture
def folder(server, root):
    """Where the model `own` is to be written."""
    yield root / "own"
    shutil.rmtree(root / "own", ignore_errors=True)
    ok(reload(server))


def test_a_changed_config_is_reloaded(server, folder):
    reference, ids = decoders.Reference(decoders.llama(folder)), prompt(4)
    usual = reference.greedy(ids, 12)
    configure(folder, eos_token_id=[0, usual[-1]])
    ok(reload(server))
    assert tokens(generate(server, "own", ids, stop_tokens=None)) == usual[: usual.index(usual[-1])]

    configure(folder, suppress_tokens=usual[:1], bad_words_ids=[usual[-1:], [3, 4]])
    assert ok(reload(server))["loaded"] == ["own"]
    expected = reference.greedy(ids, 12, suppressed=[usual[0], usual[-1]])
    assert tokens(generate(server, "own", ids)) == expected

    configure(folder, begin_suppress_tokens=usual[:1])
    ok(reload(server))
    first = reference.greedy(ids, 1, suppressed=usual[:1])
    assert tokens(generate(server, "own", ids)) == first + reference.greedy([*ids, *first], 11)


def test_the_decoders_start_follows_the_config(server, folder):
    reference, ids = decoders.Reference(decoders.encoder_decoder(folder)), prompt(6)
    configure(folder, decoder_start_token_id=START, forced_bos_token_id=9)  # as BART's
    ok(reload(server))
    assert tokens(generate(server, "own", ids)) == [9, *reference.greedy(ids, 11, start=[START, 9])]

    languages = {"<|en|>": 10, "<|de|>": 11, "<|fr|>": 12}  # as Whisper's
    whisper = {"lang_to_id": languages, "task_to_id": {"transcribe": 20}}
    configure(folder, decoder_start_token_id=START, no_timestamps_token_id=30, **whisper)
    ok(reload(server))
    language = 10 + reference.step([[START]], {}, **reference.encode(ids))[0, 0, 10:13].argmax()
    expected = reference.greedy(ids, 12, start=[START, language, 20, 30])
    assert tokens(generate(server, "own", ids)) == expected

    configure(folder)
    ok(reload(server))
    assert "decoder_input_ids" in refused(generate(server, "own", ids), 422)["message"]


def test_a_generation_keeps_its_revision_and_its_cache_serves_no_other(ks, server, folder):
    old, ids = decoders.Reference(decoders.llama(folder, 1, longest=None)), prompt(20)
    ok(reload(server))
    ok(generate(server, "own", ids))
    stream = ks.stream("own", {"input_ids": ids}, max_new_tokens=200_000, stop_tokens=[])
    seen = [next(stream)]

    new = decoders.Reference(decoders.llama(folder, 2, longest=None))
    ok(reload(server))
    reply = generate(server, "own", ids)
    assert (tokens(reply), reply.body["cached_tokens"]) == (new.greedy(ids, 12), 0)
    seen += [next(stream) for _ in range(50)]
    assert seen == old.greedy(ids, 51) and held(server)["generations"] == 1

    spare = held(server)["spare_bytes"]
    stream.close()
    wait_until(lambda: held(server)["spare_bytes"] < spare, "the old revision's cache to go")


@pytest.mark.parametrize("layout", decoders.WRITERS)
def test_an_exporters_folder_is_one_model(tmp_path, layout):
    folder = decoders.WRITERS[layout](tmp_path / "chat")
    for merged in folder.rglob("decoder_model_merged.onnx"):
        for name in "decoder_model", "decoder_with_past_model", "decoder_model_merged_quantized":
            shutil.copy(merged, merged.with_stem(name))
    assert [*Root(folder).models()] == [*Root(tmp_path).models()] == ["chat"]


def config_of(folder, **files):
    for name, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / f"{name}.json").write_bytes(data)
    return read_config(files_for(folder / "onnx" / "model.onnx"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_by_any_editor(tmp_path, encoding):
    text = '{\r\n"eos_token_id": [2, 7], "pad_token_id": null, "limit": Infinity, "é": {}}'
    assert config_of(tmp_path, generation_config=text.encode(encoding)).stop_tokens == [2, 7]


def test_the_generation_config_overrides_the_models(tmp_path):
    model = {"eos_token_id": 1, "n_positions": 64}
    found = config_of(tmp_path, config=model, generation_config={"eos_token_id": 0})
    assert (found.stop_tokens, found.longest) == ([0], 64)


def test_a_negative_token_stands_for_none(tmp_path):
    config = {"eos_token_id": -1, "bos_token_id": -1, "suppress_tokens": [-1, 4]}
    found = config_of(tmp_path, config=config)
    assert (found.stop_tokens, found.start, found.suppressed) == ([], [], [4])


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ({}, None),
        ({"max_position_embeddings": -1}, None),
        ({"max_seq_len": 99}, 99),
        ({"max_position_embeddings": 1500, "max_target_positions": 448}, 448),
        ({"n_positions": 512, "relative_attention_num_buckets": 32}, None),
    ],
)
def test_the_models_limit(tmp_path, config, longest):
    assert config_of(tmp_path, config=config).longest == longest


WHISPER = {
    "decoder_start_token_id": 1,
    "lang_to_id": {"<|en|>": 10, "<|hi|>": 11},
    "task_to_id": {"transcribe": 20, "translate": 21},
    "no_timestamps_token_id": 30,
}


@pytest.mark.parametrize(
    ("saved", "start"),
    [
        ({}, [1, None, 20, 30]),
        ({"forced_decoder_ids": [[1, None], [2, 20]]}, [1, None, 20, 30]),
        ({"forced_decoder_ids": [[1, 10], [2, 21], [3, 30]]}, [1, 10, 21, 30]),
        ({"forced_decoder_ids": [[1, 30]], "lang_to_id": None}, [1, 30]),  # English only
        ({"language": "Hindi", "task": "transcribe"}, [1, 11, 20, 30]),  # as fine-tuning leaves it
        ({"language": "hi", "forced_decoder_ids": [[1, 10], [2, 21]]}, [1, 11, 20, 30]),
        ({"language": "<|hi|>", "task": "translate"}, [1, 11, 21, 30]),
        ({"task": "translate"}, [1, None, 21, 30]),
    ],
)
def test_whispers_start(tmp_path, saved, start):
    assert config_of(tmp_path, generation_config=WHISPER | saved).start == start


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'{"eos_token_id": 2,}', "not valid JSON"),
        (b"", "not valid JSON"),
        ([2], "must be a JSON object"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        (WHISPER | {"language": "klingon"}, "klingon"),
        (WHISPER | {"task": "sing"}, "sing"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, problem):
    with pytest.raises(StartupError, match=f"generation_config.json.*{problem}"):
        config_of(tmp_path, generation_config=content)
