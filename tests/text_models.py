"""Tiny models with tokenizers, in folders as transformers saves them. Writers return the folder."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import decoders as generating
import onnx
from onnx_models import parse

WORDS = "the cat dog sat on a mat ran far away where is".split()  # noqa: SIM905
WIDTH, LONGEST = 8, 24
TEMPLATE = """{% for message in messages %}
{% if message.content == 'no' %}{{ raise_exception('not that') }}{% endif %}
{{ '<|' + 'start|>' + message.role }}
{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def write(folder, name, document):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(document, indent=1))


def word_tokenizer(words=WORDS):
    """As BERT's."""
    vocabulary = {each: id for id, each in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _weights():
    random = np.random.default_rng(0)
    shapes = {"words": (4 + len(WORDS), WIDTH), "places": (LONGEST, WIDTH), "types": (2, WIDTH)}
    shapes |= {"w": (WIDTH, WIDTH), "head": (WIDTH, 1)}
    return {name: random.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def hidden(ids, types=0):
    """The encoder's states for one text."""
    words, places, kinds, w, _ = _weights().values()
    x = words[ids] + places[: len(ids)] + kinds[types]
    return np.tanh((x + x.mean(0)) @ w)


def score(ids, types):
    return (hidden(ids, types)[0] @ _weights()["head"]).item()


def encoder(folder, output="last_hidden_state", words=WORDS):
    """It ignores its mask, so padding would change its answers. Its tokenizer.json asks for both
    padding and truncation, as published ones do."""
    last, shape = {
        "last_hidden_state": ("Identity(states)", f"batch, length, {WIDTH}"),
        "sentence_embedding": ("Exp(first)", f"batch, {WIDTH}"),
        "logits": ("MatMul(first, head)", "batch, 1"),
    }[output]
    names = "input_ids", "attention_mask", "token_type_ids"
    inputs = ", ".join(f"int64[batch, length] {name}" for name in names)
    text = f"""({inputs}) => (float[{shape}] {output}) {{
        length = Shape<start = 1>(input_ids)
        positions = Slice(places, zeros, length)
        embedded = Gather(words, input_ids)
        typed = Gather(types, token_type_ids)
        x = Sum(embedded, typed, positions)
        mean = ReduceMean(x, ones)
        mixed = Add(x, mean)
        product = MatMul(mixed, w)
        states = Tanh(product)
        first = Gather<axis = 1>(states, zero)
        {output} = {last}
    }}"""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(parse(text, zero=0, zeros=[0], ones=[1], **_weights()), folder / "model.onnx")
    tokenizer = word_tokenizer(words)
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(6)
    tokenizer.save(str(folder / "tokenizer.json"))
    write(folder, "tokenizer_config.json", {"model_max_length": 1e30})
    write(folder, "config.json", {"max_position_embeddings": LONGEST})
    return folder


def pooled(folder, mode="mean_tokens"):
    """An encoder as sentence-transformers saves it."""
    flags = {"pooling_mode_cls_token": False, f"pooling_mode_{mode}": True, "include_prompt": True}
    write(encoder(folder), "1_Pooling/config.json", flags)
    return folder


def without_padding(folder):
    """The length of its output depends on the values in its mask."""
    text = f"""(int64[1, n] input_ids, int64[1, n] attention_mask)
        => (float[1, m, {WIDTH}] last_hidden_state) {{
        mask = Squeeze(attention_mask, zeros)
        found = NonZero(mask)
        kept = Squeeze(found, zeros)
        ids = Gather<axis = 1>(input_ids, kept)
        last_hidden_state = Gather(words, ids)
    }}"""
    onnx.save(parse(text, zeros=[0], words=word_vectors()), pooled(folder) / "model.onnx")
    return folder


def word_vectors():
    return _weights()["words"]


def byte_tokenizer():
    """As GPT-2's. A character outside ASCII takes several tokens."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = level.pre_tokenize_str("abcdefghijklmnopqrstuvwxyz <|>\néü€😀")
    pieces = ["<|pad|>", "<|start|>", "<|end|>", *dict.fromkeys(letters)]
    pairs = [(a, b) for a in "Ġetaon" for b in "etaonsirhd"][: generating.VOCABULARY - len(pieces)]
    vocabulary = {each: id for id, each in enumerate(pieces + [a + b for a, b in pairs])}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
    tokenizer.pre_tokenizer, tokenizer.decoder = level, decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def chatting(folder, writer=generating.llama, longest=generating.LONGEST):
    writer(folder, longest=longest)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    write(folder, "tokenizer_config.json", {"eos_token": {"content": "<|end|>"}})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
