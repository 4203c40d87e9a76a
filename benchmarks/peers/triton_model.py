"""The model.py of every Triton model: ONNX Runtime inside the Python backend."""

import json
from pathlib import Path

import triton_python_backend_utils as backend

from benchmarks.peers.onnxruntime import open_session


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        settings = Path(args["model_repository"], "session.json")
        self._session = open_session(*json.loads(settings.read_text()))

    def execute(self, requests: list) -> list:
        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            out = self._session.run(None, inputs)[0]
            responses.append(backend.InferenceResponse([backend.Tensor("out", out)]))
        return responses
