"""The kernelserve SDK."""

from ._clients import AsyncClient, Client
from ._errors import (
    Conflict,
    InvalidRequest,
    KernelserveError,
    NotFound,
    Overloaded,
    ServerError,
    StoreFull,
    TensorNotFound,
    TimedOut,
    TooLarge,
    Unauthorized,
    Unavailable,
    VariableRolledBack,
)
from ._lstm import lengths_from_lod, lstm_from_onnx, lstm_from_paddle, lstm_from_torch
from ._models import Model
from ._program import Program
from ._residents import Constant, Variable
from ._results import Generated, Result, SparseRows
from ._sequences import Sequence
from ._symbols import Symbol
from ._values import TensorSpec

__all__ = [
    "AsyncClient",
    "Client",
    "Conflict",
    "Constant",
    "Generated",
    "InvalidRequest",
    "KernelserveError",
    "Model",
    "NotFound",
    "Overloaded",
    "Program",
    "Result",
    "Sequence",
    "ServerError",
    "SparseRows",
    "StoreFull",
    "Symbol",
    "TensorNotFound",
    "TensorSpec",
    "TimedOut",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Variable",
    "VariableRolledBack",
    "lengths_from_lod",
    "lstm_from_onnx",
    "lstm_from_paddle",
    "lstm_from_torch",
]
