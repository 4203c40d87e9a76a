"""The text routes in the OpenAPI document: their schemas, and examples that name a served model."""

from __future__ import annotations

from typing import Any

from kernelserve.api.text.encoders import can_embed, can_rerank
from kernelserve.models.served import ServedModel

from .schemas import STRING, Schema, record


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


_COUNT: Schema = {"type": "integer", "minimum": 0}
_NUMBER: Schema = {"type": "number"}
_FLAG: Schema = {"type": "boolean"}
_INPUTS: Schema = {"anyOf": [STRING, _list(STRING), _list(_COUNT), _list(_list(_COUNT))]}
_COMMON = {
    "model": STRING,
    "truncate": _FLAG | {"description": "Cut a text that is too long, in place of refusing it"},
}
_GENERATING = {
    **_COMMON,
    "max_tokens": _COUNT,
    "temperature": _NUMBER | {"minimum": 0, "default": 1},
    "top_p": _NUMBER | {"minimum": 0, "maximum": 1},
    "top_k": _COUNT,
    "seed": {"type": "integer"},
    "stop": {"anyOf": [STRING, _list(STRING)]},
    "stream": _FLAG | {"description": "Reply with server-sent events"},
    "stream_options": record({"include_usage": _FLAG}),
}
_MESSAGE = record(
    {
        "role": STRING | {"enum": ["system", "developer", "user", "assistant"]},
        "content": {"anyOf": [STRING, _list(record({"type": STRING, "text": STRING}))]},
    },
    *("role", "content"),
)
_USAGE = record(dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _COUNT))


def _reply(key: str, **entry: Schema) -> Schema:
    entries = _list(record({"index": _COUNT, **entry}, "index", *entry))
    return record({key: entries, "model": STRING, "usage": _USAGE}, key, "model", "usage")


_FORMAT = STRING | {"enum": ["float", "base64"]}
EMBED = record({**_COMMON, "input": _INPUTS, "encoding_format": _FORMAT}, "model", "input")
EMBEDDINGS = _reply("data", embedding={"anyOf": [_list(_NUMBER), STRING]})
_RANKING = {"query": STRING, "documents": _list(STRING), "top_n": _COUNT, "return_documents": _FLAG}
RERANK = record(_COMMON | _RANKING, "model", "query", "documents")
RANKED = _reply("results", relevance_score=_NUMBER)
COMPLETE = record({**_GENERATING, "prompt": _INPUTS}, "model", "prompt")
COMPLETION = _reply("choices", text=STRING, finish_reason=STRING)
_CHATTING = {"messages": _list(_MESSAGE), "max_completion_tokens": _COUNT}
CHAT = record(_GENERATING | _CHATTING, "model", "messages")
CHAT_COMPLETION = _reply("choices", message=_MESSAGE, finish_reason=STRING)

_QUESTION = "What is the capital of France?"
_TEXTS = ["Cats sleep a lot.", "Paris is the capital of France."]


def bodies(served: ServedModel) -> dict[str, dict[str, Any]]:
    """An example for each text route that the model takes, by its path."""
    if not (config := served.model.text):
        return {}
    generates, short = served.model.generates, {"max_tokens": 16}
    every: dict[str, Any] = {
        "/v1/embeddings": can_embed(served, config) and {"input": _TEXTS},
        "/v1/rerank": can_rerank(served) and {"query": _QUESTION, "documents": _TEXTS},
        "/v1/chat/completions": config.chat
        and {"messages": [{"role": "user", "content": _QUESTION}], **short},
        "/v1/completions": generates and {"prompt": "The capital of France is", **short},
    }
    return {path: {"model": served.name, **body} for path, body in every.items() if body}
