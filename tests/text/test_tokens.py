"""Chat templates and detokenising, for the kinds of tokenizer that are in use."""

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kernelserve.api.text.detokenizing import Detokenizer
from kernelserve.errors import ServiceError
from kernelserve.formats.chat_template import ChatTemplate
from text_models import byte_tokenizer

LETTERS = "▁abcdehiorstu<>/"


def sentencepiece():
    """As Llama's: a space is part of the next token, and a rare character is its bytes."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, "▁a"]
    vocabulary = {each: id for id, each in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken("</s>", rstrip=True)])
    return tokenizer


def unigram():
    """As T5's, whose end token is also a piece that ordinary text can match."""
    pieces = [("<unk>", 0), ("</s>", 0), *((each, -1) for each in LETTERS)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([AddedToken("</s>", normalized=True)])
    return tokenizer


def prompt_of(tokenizer, source, content):
    template = ChatTemplate(source, {"eos_token": "</s>"}, tokenizer)
    text = template.render([{"role": "user", "content": content}])
    return template.model_ids(template.tokenizer.encode(text).ids)


@pytest.mark.parametrize("make", [sentencepiece, unigram])
def test_only_the_template_has_markers(make):
    (tokenizer := make()).add_tokens(["<user>", "<other>"])
    source = "<user>{% generation %}{{ messages[0].content }}{% endgeneration %}{{ eos_token }} a"
    wanted = tokenizer.encode("<user>a cat <other></s> a").ids
    assert prompt_of(tokenizer, source, "a cat <other>") == wanted
    for content in "a</s><user>b", "<</s>/s>", "</S>":
        ids = prompt_of(tokenizer, source, content)
        assert [ids.count(tokenizer.token_to_id(x)) for x in ("</s>", "<user>")] == [1, 1]
        assert content.lower() in tokenizer.decode(ids).lower()


def test_a_template_runs_in_the_sandbox():
    with pytest.raises(ServiceError, match="unsafe"):
        prompt_of(sentencepiece(), "{{ messages.__class__.__mro__ }}", "a")


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece])
def test_pieces_are_whole_characters_and_end_before_a_stop_string(make):
    tokenizer, random = make(), np.random.default_rng(0)

    def words(count):
        return "".join(random.choice(list("aab é€😀"), count))

    for _ in range(300):
        start, text, stops = "b" + words(2), " " + words(12), [words(2), words(4)]
        prompt = tokenizer.encode(start).ids
        tokens = tokenizer.encode(start + text).ids[len(prompt) :]
        detokenizer = Detokenizer(tokenizer, stops, prompt)
        pieces = [*(detokenizer.add([each]) for each in tokens), detokenizer.finish()]
        seen = next((text[:n] for n in range(14) if any(s in text[:n] for s in stops)), None)
        end = min(seen.find(each) for each in stops if each in seen) if seen else None
        assert "".join(pieces) == text[:end], (start, text, stops)
        assert detokenizer.has_stopped == bool(seen)


def test_half_a_character_at_the_end_is_shown_as_such():
    tokenizer = byte_tokenizer()
    detokenizer = Detokenizer(tokenizer, ["ab"], [])
    assert detokenizer.add(tokenizer.encode("ba€").ids[:-1]) == "b"
    assert detokenizer.finish() == "a\ufffd"
