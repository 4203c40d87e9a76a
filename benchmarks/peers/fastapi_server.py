"""Plain FastAPI on uvloop and httptools. Arguments: the folder of models, threads, port."""

import sys
from pathlib import Path

import msgpack
import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks import LOOPBACK
from benchmarks.peers.msgpack_http import MSGPACK, Models


def main(folder: str, threads: str, port: str) -> None:
    models = Models(Path(folder), int(threads))
    app = FastAPI()

    # On the event loop: with one caller, that beats a hop to FastAPI's thread pool.
    @app.post("/inference")
    async def inference(request: Request) -> Response:
        answer = models.answer(msgpack.unpackb(await request.body()))
        return Response(msgpack.packb(answer), media_type=MSGPACK)

    uvicorn.run(
        app,
        host=LOOPBACK,
        port=int(port),
        loop="uvloop",
        http="httptools",
        access_log=False,
        timeout_keep_alive=3600,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
