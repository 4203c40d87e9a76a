"""mosec with one stage and no batch to wait for. Arguments: the folder of models, threads, port."""

import os
import sys
from pathlib import Path

import mosec
from mosec.mixin import MsgpackMixin

from benchmarks import LOOPBACK
from benchmarks.peers.msgpack_http import Message, Models


class Inference(MsgpackMixin, mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._models = Models(Path(os.environ["MODELS"]), int(os.environ["THREADS"]))

    def forward(self, data: Message) -> Message:
        return self._models.answer(data)


def main(folder: str, threads: str, port: str) -> None:
    os.environ.update(
        MOSEC_ADDRESS=LOOPBACK,
        MOSEC_PORT=port,
        MOSEC_LOG_LEVEL="error",
        MOSEC_TIMEOUT="60000",
        MOSEC_MAX_REQUEST_SIZE=str(256 << 20),
    )
    server = mosec.Server()
    server.append_worker(Inference, max_batch_size=1, env=[{"MODELS": folder, "THREADS": threads}])
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
