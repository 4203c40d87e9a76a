"""ONNX files as graphs. Importing this is slow, because importing `onnx` is."""

from .errors import NeedsSizes
from .model import OnnxModel, read_bytes, read_file
from .reader import Port
from .signatures import supported_operators

__all__ = ["NeedsSizes", "OnnxModel", "Port", "read_bytes", "read_file", "supported_operators"]
