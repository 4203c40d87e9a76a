"""An embedding service as it is usually written: FastAPI, tokenizers and ONNX Runtime, with each
batch padded to its longest text. Arguments: the model's repository, threads, port.

A request's `model` chooses the set-up, as "STREAMS CALLS": so many sessions share the threads, and
each takes up to so many waiting calls as one batch.
"""

import asyncio
import base64
import functools
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import LOOPBACK
from benchmarks.peers.onnxruntime import open_session

Waiting = asyncio.Queue[tuple[list[str], asyncio.Future[np.ndarray]]]


def embed(session: onnxruntime.InferenceSession, tokens: Tokenizer, texts: list[str]) -> np.ndarray:
    encodings = tokens.encode_batch_fast(texts)
    ids = np.array([each.ids for each in encodings])
    mask = np.array([each.attention_mask for each in encodings])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (states,) = session.run(None, inputs)
    sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(repository: str, threads: str, port: str) -> None:
    model = Path(hf_hub_download(repository, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()  # to the longest, where the file asks for a fixed length
    app, tasks = FastAPI(), []

    @functools.cache
    def session_of(streams: int) -> onnxruntime.InferenceSession:
        return open_session(model, int(threads) // streams, "spinning")

    async def stream(waiting: Waiting, streams: int, most_calls: int) -> None:
        while True:
            calls = [await waiting.get()]
            calls += [waiting.get_nowait() for _ in range(min(most_calls - 1, waiting.qsize()))]
            texts = [text for own, _ in calls for text in own]
            vectors = await asyncio.to_thread(embed, session_of(streams), tokenizer, texts)
            for own, answer in calls:
                answer.set_result(vectors[: len(own)])
                vectors = vectors[len(own) :]

    @functools.cache
    def queue_of(set_up: str) -> Waiting:
        waiting, (streams, most_calls) = Waiting(), map(int, set_up.split())
        tasks.extend(
            asyncio.create_task(stream(waiting, streams, most_calls)) for _ in range(streams)
        )
        return waiting

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> JSONResponse:
        body, answer = await request.json(), asyncio.get_running_loop().create_future()
        queue_of(body["model"]).put_nowait((body["input"], answer))
        data = [
            {"object": "embedding", "index": index, "embedding": base64.b64encode(each).decode()}
            for index, each in enumerate(await answer)
        ]
        return JSONResponse({"object": "list", "data": data})

    uvicorn.run(app, host=LOOPBACK, port=int(port), loop="uvloop", access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
