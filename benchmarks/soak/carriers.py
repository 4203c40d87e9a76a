"""Two small models that carry state, with their answers in float64. Weights follow from a seed."""

import json
from pathlib import Path

import numpy as np

import onnx
from benchmarks.cases import Arrays, Case
from benchmarks.soak.revisions import WORDS, Answer

WIDTH, HEADS, HEAD, POSITIONS = 128, 4, 32, 512

_DECODER = f"""<ir_version: 10, opset_import: ["": 18]>
decoder (
    int64[batch, length] input_ids,
    int64[batch, length] position_ids,
    int64[batch, total] attention_mask,
    float[batch, {HEADS}, past, {HEAD}] past_key,
    float[batch, {HEADS}, past, {HEAD}] past_value
) => (
    float[batch, length, {WORDS}] logits,
    float[batch, {HEADS}, total, {HEAD}] present_key,
    float[batch, {HEADS}, total, {HEAD}] present_value
) <
    int64[4] split = {{0, 0, {HEADS}, {HEAD}}}, int64[3] joined = {{0, 0, {WIDTH}}},
    int64 one = {{1}}, int64[2] as_keys = {{1, 2}}, int64[2] as_queries = {{1, 3}},
    float scale = {{{HEAD**-0.5}}}, float open = {{0}}, float shut = {{-1e30}}
> {{
    word = Gather(words, input_ids)
    place = Gather(places, position_ids)
    x = Add(word, place)
    q0 = MatMul(x, to_query)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, to_key)    k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 1, 3]>(k1)
    v0 = MatMul(x, to_value)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    present_key = Concat<axis = 2>(past_key, k)
    present_value = Concat<axis = 2>(past_value, v)

    counts = CumSum<exclusive = 1>(attention_mask, one)
    of_keys = Unsqueeze(counts, as_keys)
    of_queries = Unsqueeze(position_ids, as_queries)
    is_earlier = LessOrEqual(of_keys, of_queries)
    mask = Where(is_earlier, open, shut)

    keys = Transpose<perm = [0, 1, 3, 2]>(present_key)
    products = MatMul(q, keys)
    scaled = Mul(products, scale)
    scores = Add(scaled, mask)
    shares = Softmax(scores)
    a0 = MatMul(shares, present_value)
    a1 = Transpose<perm = [0, 2, 1, 3]>(a0)
    attended = Reshape(a1, joined)
    hidden = Add(x, attended)
    logits = MatMul(hidden, to_logits)
}}"""

_RECURRENT = f"""<ir_version: 10, opset_import: ["": 18]>
recurrent (int64[batch, 1] input_ids, float[batch, 1, {WIDTH}] h)
    => (float[batch, 1, {WORDS}] logits, float[batch, 1, {WIDTH}] next_h) {{
    word = Gather(words, input_ids)
    carried = MatMul(h, to_next)
    sum = Add(word, carried)
    next_h = Tanh(sum)
    logits = MatMul(next_h, to_logits)
}}"""


def write_decoder(folder: Path, seed: int) -> Answer:
    """One layer of attention, whose key-value cache is written in place."""
    tables = {"words": [WORDS, WIDTH], "places": [POSITIONS, WIDTH]}
    matrices = {f"to_{name}": [WIDTH, WIDTH] for name in ("query", "key", "value")}
    w = _save(_DECODER, folder, tables, matrices, seed)

    def answer(inputs: Arrays) -> np.ndarray:
        length = len(inputs["ids"])
        x = w["words"][inputs["ids"]] + w["places"][:length]
        q, k, v = ((x @ w[name]).reshape(length, HEADS, HEAD).swapaxes(0, 1) for name in matrices)
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) * HEAD**-0.5))
        attended = shares @ v / shares.sum(2, keepdims=True)
        return (x + attended.swapaxes(0, 1).reshape(length, WIDTH)) @ w["to_logits"]

    return answer


def write_recurrent(folder: Path, seed: int) -> Answer:
    """A recurrent cell, whose state is named by the option `state`, and swapped."""
    w = _save(_RECURRENT, folder, {"words": [WORDS, WIDTH]}, {"to_next": [WIDTH, WIDTH]}, seed)
    (folder / "model.json").write_text(json.dumps({"format_version": 2, "state": {"h": "next_h"}}))

    def answer(inputs: Arrays) -> np.ndarray:
        states = [np.zeros(WIDTH)]
        for word in w["words"][inputs["ids"]]:
            states.append(np.tanh(word + states[-1] @ w["to_next"]))
        return np.array(states[1:]) @ w["to_logits"]

    return answer


def _save(
    text: str, folder: Path, tables: dict[str, list[int]], matrices: dict[str, list[int]], seed: int
) -> Arrays:
    """Gives the weights that it drew, as float64."""
    weights = Case("", "", tables, matrices | {"to_logits": [WIDTH, WORDS]}).arrays(seed)
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return {name: each.astype(np.float64) for name, each in weights.items()}
