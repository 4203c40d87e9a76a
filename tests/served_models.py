"""Small ONNX files to serve, and what they should answer."""

import numpy as np

import onnx
from onnx_models import parse

LONGEST = 16
IDS = np.array([[1, 2, 3], [9, 0, 4]])


def weights(seed, width=8):
    """Small whole numbers, so that every result is exact."""
    random = np.random.default_rng(seed)
    shapes = {"words": (10, width), "places": (LONGEST, width), "w": (width, width)}
    return {name: random.integers(-3, 4, shape).astype("float32") for name, shape in shapes.items()}


def encoder(seed=0, width=8):
    text = f"""(int64[batch, seq] ids) => (float[batch, seq, {width}] hidden) {{
        [lookup] embedded = Gather(words, ids)
        length = Shape<start = 1>(ids)
        positions = Slice(places, zero, length)
        summed = Add(embedded, positions)
        [dense] product = MatMul(summed, w)
        hidden = Relu(product)
    }}"""
    return parse(text, zero=[0], **weights(seed, width))


def encoded(ids=IDS, seed=0, width=8):
    words, places, w = weights(seed, width).values()
    return np.maximum((words[ids] + places[: np.shape(ids)[1]]) @ w, 0)


def reshaper():
    """The value of its second input decides a shape."""
    return parse("(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")


def unsupported():
    text = """(float[2, 2] x) => (float[2, 2] y, int64[2, n] z) {
        [first] y = Det(x)
        [second] z = NonZero(x)
    }"""
    return parse(text)


def save(model, path, external=None):
    """`external` is the location of a file for its weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if external:
        (path.parent / external).parent.mkdir(exist_ok=True)
        (path.parent / external).unlink(missing_ok=True)
    options = {"location": external, "size_threshold": 64} if external else {}
    onnx.save(model, path, save_as_external_data=bool(external), **options)
    return path
