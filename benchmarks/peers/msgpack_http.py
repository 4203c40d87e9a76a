"""What mosec and plain FastAPI share: msgpack tensors, a model, and a caller on http.client."""

import http.client
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from benchmarks import LOOPBACK
from benchmarks.peers import Job
from benchmarks.peers.onnxruntime import SERVER_THREADING, open_session
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants

MSGPACK = "application/msgpack"

Message = dict[str, Any]


def encode(array: np.ndarray) -> Message:
    return {"shape": array.shape, "data": array.data.cast("B")}


def decode(tensor: Message) -> np.ndarray:
    return np.frombuffer(tensor["data"], np.float32).reshape(tensor["shape"])


class Models:
    """A session for each ONNX file in a folder and each way of threading."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._sessions = {
            (model.stem, threading): open_session(model, threads, threading)
            for model in folder.glob("*.onnx")
            for threading in SERVER_THREADING
        }

    def answer(self, request: Message) -> Message:
        session = self._sessions[request["model"], request["threading"]]
        inputs = {name: decode(tensor) for name, tensor in request["inputs"].items()}
        return encode(session.run(None, inputs)[0])


def variants(job: Job) -> Variants:
    return {threading: partial(_caller, job, threading) for threading in SERVER_THREADING}


def _caller(job: Job, threading: str) -> Timed:
    connection = http.client.HTTPConnection(LOOPBACK, job.port, timeout=60)
    model, arrays = job.model.stem, job.inputs

    def call() -> np.ndarray:
        inputs = {name: encode(array) for name, array in arrays.items()}
        body = msgpack.packb({"model": model, "threading": threading, "inputs": inputs})
        connection.request("POST", "/inference", body, {"Content-Type": MSGPACK})
        return decode(msgpack.unpackb(connection.getresponse().read()))

    return stopwatch(call)
