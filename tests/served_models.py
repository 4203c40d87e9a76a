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


def detector(stride=32):
    """As YOLO does, it joins a coarse map to a fine one, so its image must be `stride` wide."""
    text = f"""(float[batch, 3, height, width] image) => (y) {{
        coarse = Conv<strides = [{stride}, {stride}]>(image, kernel)
        up = Resize(coarse, , scales)
        both = Concat<axis = 1>(up, image)
        shape = Shape(both)
        columns = Gather(shape, last)
        limit = Cast<to = 1>(columns)
        grid = Range(zero, limit, one)
        placed = Add(both, grid)
        y = GlobalMaxPool(placed)
    }}"""
    numbers = {
        "kernel": np.ones((1, 3, 1, 1)),
        "scales": [1, 1, stride, stride],
        "zero": 0,
        "one": 1,
    }
    floats = {name: np.array(value, np.float32) for name, value in numbers.items()}
    return parse(text, last=np.array(3), **floats)


def unsupported():
    text = """(float[2, 2] x) => (float[2, 2] y, float[n] z) {
        [first] y = Det(x)
        [second] z = Unique(x)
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
