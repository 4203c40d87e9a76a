"""Tiny generating models with random weights, in folders as their exporters write them, and
greedy decoding over ONNX Runtime to compare with. Every writer returns its folder."""

import json

import numpy as np
import onnxruntime

import onnx

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 96, 2, 4, 2, 16
WIDTH, KV_WIDTH = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
LONGEST = 2048  # positions
END, START = 2, 1  # the end token, and an encoder-decoder's first

_CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "second": [1],
    "third": [2],
    "last": [-1],
    "middle": [1, 2],
    "half": [HEAD_SIZE // 2],
    "to_the_end": [2**63 - 1],
    "split": [0, 0, -1, HEAD_SIZE],
    "joined": [0, 0, WIDTH],
    "kv_heads": [KV_HEADS],
    "group": [HEADS // KV_HEADS],
    "all_heads": [HEADS],
    "head_size": [HEAD_SIZE],
    "nothing": np.float32(0),
    "unit": np.float32(1),
    "square": np.float32(2),
    "epsilon": np.float32(1e-5),
    "scale": np.float32(HEAD_SIZE**-0.5),
    "lowest": np.finfo(np.float32).min,
}
_FREQUENCIES = (1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)).astype(np.float32)
_IDS = "int64[batch_size, sequence_length] input_ids"
_MASK = "int64[batch_size, total_sequence_length] attention_mask"
_LOGITS = f"float[batch_size, sequence_length, {VOCABULARY}] logits"


class _Graph:
    """Gathers nodes in ONNX's text format. `g.Add(a, b)` returns the name of the sum."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)
        self._lines, self._count = [], 0
        self.weights = dict(_CONSTANTS)

    def __getattr__(self, op):
        def add(*inputs, out=None, **attrs):
            self._count += 1
            out = out or f"node{self._count}"
            given = ", ".join(f"{name} = {value}" for name, value in attrs.items())
            given = f"<{given}>" if given else ""
            self._lines.append(f"{out} = {op}{given}({', '.join(inputs)})")
            return out

        return add

    def weight(self, name, *shape, scale=1.0, mean=0.0):
        if name not in self.weights:
            self.weights[name] = self._random.normal(mean, scale, shape).astype(np.float32)
        return name

    def linear(self, x, name, inputs=WIDTH, outputs=WIDTH, gain=1.5):
        return self.MatMul(x, self.weight(name, inputs, outputs, scale=gain / inputs**0.5))

    def body(self):
        """The nodes since the last call."""
        text, self._lines = "\n".join(self._lines), []
        return f"{{ {text} }}"

    def save(self, path, inputs, outputs):
        header = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'
        text = f"{header} main ({', '.join(inputs)}) => ({', '.join(outputs)}) {self.body()}"
        model = onnx.parser.parse_model(text.replace("__", "_DOT_"))
        words = set(text.translate(str.maketrans("(),", "   ")).split())
        for name in sorted(words & self.weights.keys()):
            array = np.asarray(self.weights[name])
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        _put_dots(model.graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)


def _put_dots(graph):
    """The text format's names cannot have them."""
    for port in (*graph.input, *graph.output):
        port.name = port.name.replace("_DOT_", ".")
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [name.replace("_DOT_", ".") for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _put_dots(attribute.g)


def _cache(start, length, part="", heads=KV_HEADS):
    return [
        f"float[batch_size, {heads}, {length}, {HEAD_SIZE}] {start}__{layer}__{part}{kind}"
        for layer in range(LAYERS)
        for kind in ("key", "value")
    ]


def _names(ports):
    return [port.split()[-1] for port in ports]


def _embed(g, ids="input_ids"):
    # Small, or else a tied model would repeat its last token for ever.
    return g.Gather(g.weight("embedding", VOCABULARY, WIDTH, scale=0.2), ids)


def _norm(g, x, name):
    spread = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, "square"), "last"), "epsilon"))
    return g.Mul(g.weight(name, WIDTH, scale=0.2, mean=1), g.Mul(x, g.Div("unit", spread)))


def _feed_forward(g, x, layer):
    normed = _norm(g, x, f"mlp_norm{layer}")
    gate, up = (g.linear(normed, f"{each}{layer}", outputs=2 * WIDTH) for each in ("gate", "up"))
    return g.Add(x, g.linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), f"down{layer}", 2 * WIDTH))


def _logits(g, x, out):
    g.weights["lm_head"] = g.weights["embedding"].T.copy()
    g.MatMul(_norm(g, x, "final_norm"), "lm_head", out=out)


def _heads(g, x, name, width=WIDTH, out=None):
    split = g.Reshape(g.linear(x, name, outputs=width), "split")
    return g.Transpose(split, perm=[0, 2, 1, 3], out=out)


def _size(g, x, axis):
    return g.Gather(g.Shape(x), axis)


def _attend(g, query, key, value, mask, name):
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), "scale")
    mixed = g.MatMul(g.Softmax(g.Add(scores, mask), axis=-1), value)
    return g.linear(g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), "joined"), name)


def _padding(g, mask):
    return g.Where(g.Equal(g.Unsqueeze(mask, "middle"), "zero"), "lowest", "nothing")


def _causal(g, past):
    """The new positions, and the mask [new, past + new]."""
    total = g.Add(past, _size(g, "input_ids", "one"))
    positions = g.Range(past, total, "one")
    is_later = g.Greater(g.Range("zero", total, "one"), g.Unsqueeze(positions, "second"))
    return positions, g.Where(is_later, "lowest", "nothing")


def _repeated(g, x):
    """transformers' repeat_kv."""
    batch, length = _size(g, x, "first"), _size(g, x, "third")
    grouped = g.Concat(batch, "kv_heads", "group", length, "head_size", axis=0)
    flat = g.Concat(batch, "all_heads", length, "head_size", axis=0)
    return g.Reshape(g.Expand(g.Unsqueeze(x, "third"), grouped), flat)


def _llama(g, has_past=True, prefix="", stays_in_place=True):
    g.weights["frequencies"] = _FREQUENCIES
    angles = g.Mul(g.Unsqueeze(g.Cast("position_ids", to=1), "last"), "frequencies")
    angles = g.Concat(angles, angles, axis=-1)
    cos, sin = g.Unsqueeze(g.Cos(angles), "second"), g.Unsqueeze(g.Sin(angles), "second")

    def rotated(x):
        low, high = g.Slice(x, "first", "half", "last"), g.Slice(x, "half", "to_the_end", "last")
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))

    def cached(new, name):
        parts = [f"past_key_values__{name}"] * has_past
        return g.Concat(*parts, new, axis=-2, out=f"{prefix}present__{name}")

    _, causal = _causal(g, _size(g, "past_key_values__0__key", "two") if has_past else "zero")
    mask, x = g.Min(causal, _padding(g, "attention_mask")), _embed(g)
    for layer in range(LAYERS):
        normed = _norm(g, x, f"norm{layer}")
        query = rotated(_heads(g, normed, f"q{layer}"))
        key = cached(rotated(_heads(g, normed, f"k{layer}", KV_WIDTH)), f"{layer}__key")
        value = cached(_heads(g, normed, f"v{layer}", KV_WIDTH), f"{layer}__value")
        key, value = _repeated(g, key if stays_in_place else g.Tanh(key)), _repeated(g, value)
        x = _feed_forward(g, g.Add(x, _attend(g, query, key, value, mask, f"o{layer}")), layer)
    _logits(g, x, f"{prefix}logits")


def _merge(g, branch, outputs):
    """As Optimum joins a decoder with its version that has no past."""
    branches = {}
    for name, has_past in ("then", True), ("else", False):
        branch(g, has_past, f"{name}_")
        ports = ", ".join(f"{name}_{each}" for each in _names(outputs))
        branches[f"{name}_branch"] = f"{name}_graph () => ({ports}) {g.body()}"
    g.If("use_cache_branch", out=", ".join(_names(outputs)), **branches)


def _configure(folder, longest, **generation):
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": longest}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, **generation}))
    return folder


_PASTS = _cache("past_key_values", "past_sequence_length")
_LLAMA_INPUTS = [_IDS, _MASK, "int64[batch_size, sequence_length] position_ids", *_PASTS]
_LLAMA_OUTPUTS = [_LOGITS, *_cache("present", "total_sequence_length")]


def llama(folder, seed=0, longest=LONGEST):
    """As Optimum exports it, with grouped heads and a tied embedding that is stored twice."""
    _llama(g := _Graph(seed))
    g.save(folder / "model.onnx", _LLAMA_INPUTS, _LLAMA_OUTPUTS)
    return _configure(folder, longest)


def swapped(folder, seed=0, longest=LONGEST):
    """Its keys are changed after they are cached, so that the cache cannot stay in place."""
    _llama(g := _Graph(seed), stays_in_place=False)
    g.save(folder / "model.onnx", _LLAMA_INPUTS, _LLAMA_OUTPUTS)
    return _configure(folder, longest)


def merged(folder, seed=0, longest=LONGEST):
    """In onnx/, with an `If` on `use_cache_branch`."""
    _merge(g := _Graph(seed), _llama, _LLAMA_OUTPUTS)
    inputs = [*_LLAMA_INPUTS, "bool[1] use_cache_branch"]
    g.save(folder / "onnx" / "decoder_model_merged.onnx", inputs, _LLAMA_OUTPUTS)
    return _configure(folder, longest)


def genai(folder, seed=0, longest=LONGEST):
    """As ONNX Runtime GenAI's builder writes it."""
    g, angles = _Graph(seed), np.arange(longest, dtype=np.float32)[:, None] * _FREQUENCIES
    g.weights |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    last = g.Cast(g.Sub(g.ReduceSum("attention_mask", "second", keepdims=0), "second"), to=6)
    total, x = g.Cast(_size(g, "attention_mask", "one"), to=6), _embed(g)
    for layer in range(LAYERS):
        weight = g.weight(f"norm{layer}", WIDTH, scale=0.2, mean=1)
        normed = g.SimplifiedLayerNormalization(x, weight, axis=-1, epsilon=0.00001)
        packed = g.linear(normed, f"qkv{layer}", outputs=WIDTH + 2 * KV_WIDTH)
        pasts = _names(_PASTS)[2 * layer : 2 * layer + 2]
        getattr(g, "com.microsoft.GroupQueryAttention")(
            *(packed, "", "", *pasts, last, total, "cos_cache", "sin_cache"),
            out=f"mixed{layer}, present__{layer}__key, present__{layer}__value",
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        )
        x = _feed_forward(g, g.Add(x, g.linear(f"mixed{layer}", f"o{layer}")), layer)
    _logits(g, x, "logits")
    g.save(folder / "decoder.onnx", [_IDS, _MASK, *_PASTS], _LLAMA_OUTPUTS)
    model = {"context_length": longest, "eos_token_id": END}
    document = {"model": {**model, "decoder": {"filename": "decoder.onnx"}}}
    (folder / "genai_config.json").write_text(json.dumps(document))
    return folder


def _optimised(folder, seed, longest, attend, pasts, presents):
    """A GPT-2 as ONNX Runtime's optimiser leaves it, with inputs of int32."""
    g = _Graph(seed)
    norm = g.weight("gamma", WIDTH, scale=0.2, mean=1), g.weight("beta", WIDTH, scale=0.2)
    tables = g.weight("embedding", VOCABULARY, WIDTH, scale=0.2), g.weight("at", LONGEST, WIDTH)
    getattr(g, "com.microsoft.EmbedLayerNormalization")(
        "input_ids", "", *tables, "", *norm, "", "position_ids", out="normed0, unused, x0"
    )
    for layer in range(LAYERS):
        attend(g, f"normed{layer}", layer, g.weight(f"bias{layer}", 3 * WIDTH, scale=0.2))
        getattr(g, "com.microsoft.SkipLayerNormalization")(
            *(g.linear(f"mixed{layer}", f"o{layer}"), f"x{layer}", *norm),
            out=f'normed{layer + 1}, "", "", x{layer + 1}',
        )
    g.MatMul(f"normed{LAYERS}", g.weight("head", WIDTH, VOCABULARY, scale=0.2), out="logits")
    inputs = [port.replace("int64", "int32") for port in _LLAMA_INPUTS[:3]]
    g.save(folder / "model.onnx", [*inputs, *pasts], [_LOGITS, *presents])
    return _configure(folder, longest)


def multi_head(folder, seed=0, longest=LONGEST):
    def attend(g, x, layer, bias):
        getattr(g, "com.microsoft.MultiHeadAttention")(
            *(g.linear(x, f"{each}{layer}") for each in "qkv"),
            *(bias, "attention_mask", "", *_names(pasts)[2 * layer : 2 * layer + 2]),
            out=f"mixed{layer}, present__{layer}__key, present__{layer}__value",
            num_heads=HEADS,
            unidirectional=1,
        )

    pasts = _cache("past_key_values", "past_sequence_length", heads=HEADS)
    presents = _cache("present", "total_sequence_length", heads=HEADS)
    return _optimised(folder, seed, longest, attend, pasts, presents)


def stacked(folder, seed=0, longest=LONGEST):
    """Each layer's keys and values are one tensor, whose batch is its second axis."""

    def attend(g, x, layer, bias):
        weight = g.weight(f"qkv{layer}", WIDTH, 3 * WIDTH, scale=0.2)
        getattr(g, "com.microsoft.Attention")(
            *(x, weight, bias, "attention_mask", f"past_{layer}"),
            out=f"mixed{layer}, present_{layer}",
            num_heads=HEADS,
            unidirectional=1,
        )

    pasts, presents = (
        [f"float[2, batch_size, {HEADS}, {n}, {HEAD_SIZE}] {name}_{at}" for at in range(LAYERS)]
        for name, n in (("past", "past_seq_len"), ("present", "total_seq_len"))
    )
    return _optimised(folder, seed, longest, attend, pasts, presents)


def _cross_decoder(g, has_past, prefix):
    past = _size(g, "past_key_values__0__decoder__key", "two") if has_past else "zero"
    (positions, causal), padding = _causal(g, past), _padding(g, "encoder_attention_mask")
    x = g.Add(_embed(g), g.Gather(g.weight("positions", LONGEST, WIDTH, scale=0.5), positions))
    g.weights["empty"] = np.zeros((0, HEADS, 1, HEAD_SIZE), np.float32)
    for layer in range(LAYERS):
        normed, own, cross = _norm(g, x, f"norm{layer}"), [], []
        for kind in "key", "value":
            name, new = f"{layer}__decoder__{kind}", _heads(g, normed, f"{kind}{layer}")
            parts = [f"past_key_values__{name}"] * has_past
            own.append(g.Concat(*parts, new, axis=2, out=f"{prefix}present__{name}"))
            name = f"{layer}__encoder__{kind}"
            if has_past:
                g.Identity("empty", out=f"{prefix}present__{name}")
                cross.append(f"past_key_values__{name}")
            else:
                out = f"{prefix}present__{name}"
                cross.append(_heads(g, "encoder_hidden_states", f"cross_{kind}{layer}", out=out))
        x = g.Add(x, _attend(g, _heads(g, normed, f"q{layer}"), *own, causal, f"o{layer}"))
        query = _heads(g, _norm(g, x, f"cross_norm{layer}"), f"cross_q{layer}")
        x = _feed_forward(g, g.Add(x, _attend(g, query, *cross, padding, f"cross_o{layer}")), layer)
    _logits(g, x, f"{prefix}logits")


def encoder_decoder(folder, seed=0, longest=LONGEST):
    """As T5 is exported. The cached branch returns the encoder's keys and values empty."""
    g, source = _Graph(seed), "batch_size, encoder_sequence_length"
    x = _embed(g)
    parts = [_heads(g, _norm(g, x, "encoder_norm"), f"encoder_{each}") for each in "qkv"]
    mixed = _attend(g, *parts, _padding(g, "attention_mask"), "encoder_o")
    g.Add(mixed, _norm(g, x, "encoder_norm"), out="last_hidden_state")
    inputs = [f"int64[{source}] input_ids", f"int64[{source}] attention_mask"]
    g.save(folder / "encoder_model.onnx", inputs, [f"float[{source}, {WIDTH}] last_hidden_state"])

    inputs = [
        f"int64[{source}] encoder_attention_mask",
        _IDS,
        f"float[{source}, {WIDTH}] encoder_hidden_states",
        *_cache("past_key_values", "past_decoder_sequence_length", "decoder__", HEADS),
        *_cache("past_key_values", "encoder_sequence_length_out", "encoder__", HEADS),
        "bool[1] use_cache_branch",
    ]
    outputs = [
        _LOGITS,
        *_cache("present", "total_decoder_sequence_length", "decoder__", HEADS),
        *_cache("present", "encoder_sequence_length_out", "encoder__", HEADS),
    ]
    _merge(g, _cross_decoder, outputs)
    g.save(folder / "decoder_model_merged.onnx", inputs, outputs)
    return _configure(folder, longest, decoder_start_token_id=START)


WRITERS = {
    each.__name__: each
    for each in (llama, genai, merged, swapped, multi_head, stacked, encoder_decoder)
}


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(3, VOCABULARY, length)


def session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


class Reference:
    """A folder's model in ONNX Runtime. The cache stays in the caller's hands."""

    def __init__(self, folder, head_size=None):
        self._head_size = head_size  # for a file that does not declare it
        files = {path.name: path for path in folder.rglob("*.onnx")}
        encoder = files.pop("encoder_model.onnx", None)
        self._encoder = encoder and session(encoder)
        self._decoder = session(*files.values())

    def encode(self, ids):
        """The decoder's inputs that come from the encoder."""
        ids = np.array([ids], np.int64)
        mask = np.ones_like(ids)
        (hidden,) = self._encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}

    def step(self, ids, cache, **given):
        """The logits for `ids` [batch, length] after `cache`, which is updated. It starts as {}."""
        ids, ports = np.array(ids, np.int64), self._decoder.get_inputs()
        past = next((x.shape[-2] for name, x in cache.items() if ".encoder." not in name), 0)
        batch, total = len(ids), past + ids.shape[1]
        feeds = {
            port.name: np.zeros((*stack, batch, heads, 0, self._head_size or size), "f4")
            for port in ports
            if port.name.startswith("past")
            for *stack, _, heads, _, size in [port.shape]
        }
        feeds |= {
            "input_ids": ids,
            "attention_mask": np.ones((batch, total), np.int64),
            "position_ids": np.tile(np.arange(past, total), (batch, 1)),
            "use_cache_branch": np.array([past > 0]),
            **cache,
            **given,
        }
        feeds |= {p.name: np.int32(feeds[p.name]) for p in ports if p.type == "tensor(int32)"}
        logits, *presents = self._decoder.run(None, {port.name: feeds[port.name] for port in ports})
        for port, value in zip(self._decoder.get_outputs()[1:], presents, strict=True):
            if value.size:
                start = "past_key_values" if value.ndim == 4 else "past"
                cache[port.name.replace("present", start)] = value
        return logits

    def greedy(self, ids, count, stop=(), start=(START,), suppressed=()):
        """The new tokens. An encoder-decoder encodes `ids`, and goes on from `start`."""
        given, new = (self.encode(ids), start) if self._encoder else ({}, ids)
        cache, tokens = {}, []
        while len(tokens) < count:
            logits = self.step([new], cache, **given)[0, -1]
            logits[list(suppressed)] = -np.inf
            if (token := int(logits.argmax())) in stop:
                break
            tokens.append(token)
            new = [token]
        return tokens
