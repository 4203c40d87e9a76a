"""The routes that run a model once on each text: embeddings and reranking.

Each text is a row at its own length. The rows share each pass over a weight, with one another and
with other callers' rows.
"""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter_ns
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kernelserve.api.http.request import Reply, Request
from kernelserve.api.v1.compute import close_timing
from kernelserve.errors import ServiceError
from kernelserve.formats.requests import invalid
from kernelserve.formats.text import TextConfig
from kernelserve.messages import Caller, Result, Rows
from kernelserve.models.served import ServedModel
from kernelserve.wire import NUMPY_DTYPES, Tensor, from_array, to_array

from . import bodies
from .models import find, text_route
from .tokenizing import Row, Tokenizing

Array = NDArray[Any]

_POOLED, _LOGITS = "sentence_embedding", "logits"
_HIDDEN = "last_hidden_state", "token_embeddings"
_MANY_NUMBERS = 1 << 13  # A reply with more is written off the event loop.
# From one text's [length, width] to its [width].
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.sum(0, np.float32),  # it is scaled to length 1 anyway
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}
_INPUTS: dict[str, Callable[[Row], Any]] = {
    "input_ids": lambda row: row.ids,
    "attention_mask": lambda row: [1] * len(row.ids),
    "token_type_ids": lambda row: row.type_ids or [0] * len(row.ids),
    "position_ids": lambda row: range(len(row.ids)),
}


@text_route
async def embed(request: Request) -> Reply:
    work = await request.read(bodies.read_embed)
    served, config = find(request, work.model)
    output, pool = _pooling(served, config)
    caller, tokenizing = request.caller(), Tokenizing(config, config.longest, work.truncate)
    rows = partial(tokenizing.rows, "input", work.inputs)
    result, decoded, vectors = await _run(request, caller, served, rows, output, pool)
    executed = perf_counter_ns()
    if work.dimensions not in (None, width := vectors.shape[1]):
        message = f"dimensions must be the model's {width}, or be left out: vectors are not cut"
        raise ServiceError("invalid_request", message, param="dimensions")

    def write() -> Reply:
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        unit = vectors / np.maximum(lengths, 1e-12)
        embeddings = (
            [base64.b64encode(x).decode() for x in unit] if work.as_base64 else unit.tolist()
        )
        data = [
            {"object": "embedding", "index": index, "embedding": each}
            for index, each in enumerate(embeddings)
        ]
        return request.reply({"object": "list", "data": data, **_ending(work.model, tokenizing)})

    reply = await asyncio.to_thread(write) if vectors.size > _MANY_NUMBERS else write()
    reply.headers.append(close_timing(request, result, decoded, executed)[1])
    return reply


@text_route
async def rerank(request: Request) -> Reply:
    work = await request.read(bodies.read_rerank)
    served, config = find(request, work.model)
    output, caller = _score_output(served), request.caller()
    tokenizing = Tokenizing(config, config.longest, work.truncate)
    if not work.documents:  # as when a search found nothing
        return request.reply({"results": [], **_ending(work.model, tokenizing)})
    rows = partial(tokenizing.pairs, work.query, work.documents)
    result, decoded, found = await _run(request, caller, served, rows, output, np.ravel)
    executed, logits = perf_counter_ns(), found[:, 0].astype(np.float64)
    scores = logits if config.scores_are_logits else np.exp(-np.logaddexp(0, -logits))
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": work.documents[index]}} if work.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: work.top_n].tolist()
    ]
    document = {"results": results, **_ending(work.model, tokenizing)}
    return request.reply(document, close_timing(request, result, decoded, executed)[1])


def _ending(model: str, tokenizing: Tokenizing) -> dict[str, Any]:
    usage = {"prompt_tokens": tokenizing.count, "total_tokens": tokenizing.count}
    return {"model": model, "usage": usage}


async def _run(
    request: Request,
    caller: Caller,
    served: ServedModel,
    rows: Callable[[], list[Row]],
    output: str,
    reduce: Callable[[Array], Array],
) -> tuple[Result, int, Array]:
    """The result, the time when the texts had been tokenised, and a float32 row for each text."""
    engine, ports = request.service.engine, served.model.signature.inputs

    def join(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        reduced = [reduce(np.atleast_1d(to_array(each[output]))[0]) for each in results]
        return {output: from_array(np.array(reduced, np.float32))}

    inputs = await engine.prepare(lambda: [_inputs(ports, row) for row in rows()], caller)
    decoded = perf_counter_ns()
    result = await engine.execute_rows(served, Rows(inputs, output, join), caller)
    values = to_array(cast(Tensor, result.outputs[output]))
    if not np.isfinite(values).all():
        raise ServiceError("invalid_model", f"{served.name} gave NaN or infinity for a text")
    return result, decoded, values


def _inputs(ports: Mapping[str, Any], row: Row) -> dict[str, Any]:
    return {
        name: from_array(np.array([make(row)], NUMPY_DTYPES[ports[name]["dtype"] or "int64"]))
        for name, make in _INPUTS.items()
        if name in ports
    }


def _pooling(served: ServedModel, config: TextConfig) -> tuple[str, Callable[[Array], Array]]:
    """The output to ask for, and what makes a vector of one text's part of it."""
    outputs = served.model.signature.outputs
    if _POOLED in outputs and not served.options.pooling:  # sentence-transformers' whole model
        return _POOLED, np.ravel
    states = (n for n, port in outputs.items() if n != _LOGITS and len(port["shape"] or ()) == 3)
    if not (output := next(filter(outputs.__contains__, _HIDDEN), None) or next(states, None)):
        raise invalid(
            f"{served.name} gives no embeddings: it has no output such as {_HIDDEN[0]}, "
            "[batch, length, width]. Export it with the task feature-extraction."
        )
    if config.pooling_problem:
        raise invalid(f"{served.name} gives no embeddings: {config.pooling_problem}")
    if not (pooling := config.pooling):
        raise invalid(
            f"{served.name} has no pooling, and a guess would give wrong vectors. Its model card "
            "says which it needs: mean, cls or last. Start the server with --pooling mean, or put "
            '{"format_version": 2, "pooling": "mean"} in the model\'s model.json.'
        )

    def pool(states: Array) -> Array:
        if states.ndim != 2:
            raise invalid(f"{served.name}: {output} must be [batch, length, width] to be pooled")
        return _POOLINGS[pooling](states)

    return output, pool


def _score_output(served: ServedModel) -> str:
    outputs = served.model.signature.outputs
    name = _LOGITS if _LOGITS in outputs else next(iter(outputs))
    if (shape := outputs[name]["shape"]) is None or shape[1:] not in ([], [1]):
        raise invalid(
            f"{served.name} cannot rerank: a cross-encoder gives one score for each pair, "
            f"[batch, 1], but its {name} is {shape}"
        )
    return name


def can_embed(served: ServedModel, config: TextConfig) -> bool:
    with suppress(ServiceError):
        return bool(_pooling(served, config))
    return False


def can_rerank(served: ServedModel) -> bool:
    with suppress(ServiceError):
        return bool(_score_output(served))
    return False
