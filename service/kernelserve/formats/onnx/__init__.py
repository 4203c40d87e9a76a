"""ONNX files as graphs. Importing this is slow, because importing `onnx` is."""

from .model import OnnxModel, read_bytes, read_file
from .reader import Port

__all__ = ["OnnxModel", "Port", "read_bytes", "read_file"]
