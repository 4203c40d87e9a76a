"""The wire codec, which the SDK and the service both use in both directions.

Writing takes one step: `pack` or `dump_json` turns a message, made of dicts, lists, scalars and
the types in `_values`, into bytes. Reading takes two: `unpack` or `load_json` gives plain dicts and
lists, and `read_value` turns one of those into a checked value.
"""

from .._values import (
    CONSTANT_PREFIX,
    FLOAT_DTYPES,
    ITEM_SIZES,
    Ref,
    Sparse,
    Tensor,
    TensorSpec,
    Value,
)
from .arrays import NUMPY_DTYPES, constant_name, from_array, parse_dtype, to_array
from .errors import TooLarge, Unreadable, WireError, brief
from .forms import Annotated, Elements
from .json_format import dump_json, json_pieces, load_json
from .msgpack_format import Outline, outline, pack, unpack
from .reader import NON_FINITE, read_tensor, read_value

__all__ = [
    "CONSTANT_PREFIX",
    "FLOAT_DTYPES",
    "ITEM_SIZES",
    "NON_FINITE",
    "NUMPY_DTYPES",
    "Annotated",
    "Elements",
    "Outline",
    "Ref",
    "Sparse",
    "Tensor",
    "TensorSpec",
    "TooLarge",
    "Unreadable",
    "Value",
    "WireError",
    "brief",
    "constant_name",
    "dump_json",
    "from_array",
    "json_pieces",
    "load_json",
    "outline",
    "pack",
    "parse_dtype",
    "read_tensor",
    "read_value",
    "to_array",
    "unpack",
]
