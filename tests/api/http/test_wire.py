"""The codec on its own, checked against the msgpack and json packages."""

import gc
import hashlib
import json
import weakref

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import encode, from_wire
from kernelserve_client import _wire

LARGE = 100_000  # elements; enough to be lifted out of a message


def read(node):
    return _wire.to_array(_wire.read_tensor(node))


def count(node):
    if isinstance(node, dict):
        node = list(node.values())
    return len(node) + sum(map(count, node)) if isinstance(node, list) else 0


@pytest.mark.parametrize("dtype", _wire.NUMPY_DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (LARGE, 3)], ids=str)
def test_tensors_survive_both_formats(dtype, shape):
    array = np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)
    tensor = _wire.from_array(array)
    packed = b"".join(_wire.pack(tensor))
    for found in (
        msgpack.unpackb(packed, object_hook=from_wire),
        read(_wire.unpack(packed)),
        read(_wire.load_json(_wire.dump_json(tensor))),
    ):
        np.testing.assert_array_equal(found, array, strict=True)


def test_large_data_is_written_uncopied_and_aligned():
    arrays = [np.ones(LARGE + 1, np.int8), np.ones(LARGE, np.float32)]
    offset, found = 0, 0
    for buffer in _wire.pack({"xs": [_wire.from_array(array) for array in arrays]}):
        if any(np.shares_memory(np.frombuffer(buffer, np.uint8), array) for array in arrays):
            assert offset % 64 == 0
            found += 1
        offset += len(buffer)
    assert found == 2


def test_buffers_are_let_go_without_a_collection():
    array = np.ones(LARGE, np.float32)
    body = np.frombuffer(encode(array), np.uint8).copy()
    watched = [weakref.ref(array), weakref.ref(body)]
    gc.disable()
    try:
        _wire.pack(_wire.from_array(array))
        _wire.unpack(body.data)
        del array, body
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("shift", range(8))
def test_misaligned_data_is_aligned_inside_the_body(shift):
    arrays = {"x" * shift: np.arange(LARGE + 1).astype(np.int8), "y": np.arange(LARGE * 1.0)}
    body = np.frombuffer(encode(arrays), np.uint8).copy()
    for name, node in _wire.unpack(body.data).items():
        found = read(node)
        assert found.flags.aligned and np.shares_memory(found, body)
        np.testing.assert_array_equal(found, arrays[name])


documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, width=32)
    | st.sampled_from([0, 1, 31, 32, 256, 70_000]).flatmap(
        lambda size: st.sampled_from(["é" * size, "a" * size, b"\xc6" * size])
    ),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(max_size=3), inner),
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(documents, st.booleans())
def test_a_large_body_reads_as_msgpack_reads_it(document, single):
    wide = {str(key): [key] * 17 for key in range(17)}
    body = msgpack.packb([document, bytes(1 << 18), wide, document], use_single_float=single)
    expected = msgpack.unpackb(body)
    assert _wire.outline(body).entries == count(expected)
    assert _wire.unpack(bytearray(body)) == expected


def test_long_runs_of_scalars_are_walked_and_junk_is_not():
    document = [["a" * 31] * 9000, [0.5] * 30_000, list(range(70_000)), bytes(1 << 18)]
    assert _wire.unpack(msgpack.packb(document)) == document
    with pytest.raises(_wire.Unreadable, match=r"damaged .* at byte \d{1,5}$"):
        _wire.unpack(bytes(1 << 24))


def test_a_size_may_be_written_with_a_point():
    assert read({"dtype": "int8", "shape": [2.0, 1], "data": [1, 2]}).shape == (2, 1)


def test_json_spells_non_finite_numbers_as_strings():
    tensor = _wire.from_array(np.array([np.nan, np.inf, -np.inf, 1.5], ml_dtypes.bfloat16))
    text = _wire.dump_json({"x": tensor, "alpha": np.float32("inf")})
    assert json.loads(text)["x"]["data"] == ["NaN", "Infinity", "-Infinity", 1.5]
    assert json.loads(text)["alpha"] == "Infinity"


def test_listed_integers_are_exact():
    data = [2**63 - 1, -(2**63), 2**53 + 1, 3.0]
    assert read({"dtype": "int64", "data": data}).tolist() == data


def test_any_layout_becomes_row_major_and_little_endian():
    array = np.arange(24, dtype=">f4").reshape(4, 6).T[::2]
    assert bytes(_wire.from_array(array).data) == array.astype("<f4").tobytes()


def test_every_true_byte_becomes_one():
    node = {"dtype": "bool", "shape": [3], "data": b"\x00\x02\xff"}
    assert bytes(_wire.read_tensor(node).data) == b"\x00\x01\x01"


def test_a_constant_is_named_by_dtype_shape_and_data():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    digest = hashlib.sha256(b"float32:2,3:" + array.tobytes()).hexdigest()
    assert _wire.constant_name(_wire.from_array(array)) == f"sha256:{digest}"


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"dtype": "i8", "data": [1]}, "ambiguous: write int8 or int64"),
        ({"dtype": "<u8", "data": [1]}, "dtype must be one of"),
        ({"dtype": "float32", "shape": [2], "data": b"1234"}, "takes 8 bytes, but data has 4"),
        ({"dtype": "float32", "shape": [-1], "data": [1]}, "whole numbers"),
        ({"dtype": "float32", "shape": [0, 2**31, 2**31], "data": b""}, "more elements"),
        ({"dtype": "float32", "shape": [2, 3], "data": [[1, 2]] * 3}, r"nested as \[3, 2\]"),
        ({"dtype": "float32", "data": [[1, 2], [3]]}, "ragged"),
        ({"dtype": "float32", "data": [[1], 2]}, "ragged"),
        ({"dtype": "float32", "data": [1, None]}, "null"),
        ({"dtype": "float32", "data": ["1"]}, "expected numbers"),
        ({"dtype": "float32", "data": [10**400]}, "too large"),
        ({"dtype": "float32", "shape": [1]}, "no data"),
        ({"dtype": "int8", "data": [128]}, r"\[-128, 127\], not 128"),
        ({"dtype": "int32", "data": [1.5]}, "not 1.5"),
        ({"dtype": "int32", "data": ["NaN"]}, "not nan"),
        ({"dtype": "int8", "data": [1], "strides": [1]}, "unknown key 'strides'"),
        ({"ref": 5}, "tensor's name"),
        ({"rows": [0], "values": [[1]]}, "height"),
        ({"rows": [0], "height": 3}, "values: "),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(node, cause):
    with pytest.raises(_wire.WireError, match=cause):
        _wire.read_value(node)
