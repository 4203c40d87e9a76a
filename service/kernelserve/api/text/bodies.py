"""Reads the bodies of the text routes, which follow OpenAI's. A null counts as absent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from kernelserve.errors import ServiceError
from kernelserve.formats.requests import GENERATION, Rule, check_rules, invalid, read_fields
from kernelserve.wire import brief

Input: TypeAlias = str | list[int]  # a text, or its token ids
Message: TypeAlias = dict[str, str]

MOST_INPUTS = 2048  # OpenAI's limit
_MOST_STOPS, _LONGEST_STOP = 16, 256
_COMPLETION_TOKENS = 16  # OpenAI's default
# OpenAI's default is the whole context, but a generation reserves memory for all that it may write.
_CHAT_TOKENS = 1024
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

_FLAG: Rule = "true or false", lambda x: type(x) is bool
_TEXT: Rule = "a string", lambda x: type(x) is str
_COUNT = GENERATION["max_new_tokens"]
_SAMPLING = "temperature", "top_k", "top_p", "seed"
_COMMON = {"model": _TEXT, "truncate": _FLAG}
_GENERATING = {
    **_COMMON,
    **{name: GENERATION[name] for name in _SAMPLING},
    "max_tokens": _COUNT,
    "stream": _FLAG,
}
# OpenAI's parameters that have no effect on an answer.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
)
# Those that are not supported, with the values that ask for nothing. Libraries often send those.
_UNSUPPORTED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "frequency_penalty": [0, 0.0],
    "presence_penalty": [0, 0.0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "audio": [],
    "reasoning_effort": [],
    "verbosity": [],
    "web_search_options": [],
}


@dataclass(slots=True)
class Embed:
    model: str
    inputs: list[Input]
    truncate: bool
    as_base64: bool
    dimensions: int | None


@dataclass(slots=True)
class Rerank:
    model: str
    query: str
    documents: list[str]
    truncate: bool
    top_n: int | None
    return_documents: bool


@dataclass(slots=True)
class Complete:
    """It has `messages` if it is a chat, and else `prompts`."""

    model: str
    prompts: list[Input]
    messages: list[Message]
    truncate: bool
    max_tokens: int
    sampling: dict[str, Any]
    stop: list[str]
    stream: bool
    include_usage: bool


def read_embed(document: Any) -> Embed:
    formats: Rule = "float or base64", lambda x: x in ("float", "base64")
    rules = {**_COMMON, "encoding_format": formats, "dimensions": _COUNT}
    fields = _fields(document, rules, "input", others=("user",))
    return Embed(
        fields["model"],
        _inputs("input", fields["input"]),
        fields.get("truncate", False),
        fields.get("encoding_format") == "base64",
        fields.get("dimensions"),
    )


def read_rerank(document: Any) -> Rerank:
    rules = {**_COMMON, "query": _TEXT, "top_n": _COUNT, "return_documents": _FLAG}
    fields = _fields(document, rules, "query", "documents")
    if type(given := fields["documents"]) is not list:
        raise invalid(f"documents must be a list of strings, but is {brief(given)}")
    _check_count("documents", given)
    documents = [each.get("text", each) if type(each) is dict else each for each in given]
    for index, each in enumerate(documents):
        if type(each) is not str:
            raise invalid(f"documents[{index}] must be a string, but is {brief(each)}")
    return Rerank(
        fields["model"],
        fields["query"],
        documents,
        fields.get("truncate", False),
        fields.get("top_n"),
        fields.get("return_documents", False),
    )


def read_completion(document: Any) -> Complete:
    fields = _generating_fields(document, _GENERATING, "prompt")
    most = fields.get("max_tokens", _COMPLETION_TOKENS)
    return _complete(fields, _inputs("prompt", fields["prompt"]), [], most)


def read_chat(document: Any) -> Complete:
    rules = {**_GENERATING, "max_completion_tokens": _COUNT}
    fields = _generating_fields(document, rules, "messages")
    if type(given := fields["messages"]) is not list or not given:
        raise invalid(f"messages must be a list of at least one message, but is {brief(given)}")
    _check_count("messages", given)
    messages = [_message(f"messages[{index}]", each) for index, each in enumerate(given)]
    most = fields.get("max_completion_tokens", fields.get("max_tokens", _CHAT_TOKENS))
    return _complete(fields, [], messages, most)


def _fields(
    document: Any, rules: Mapping[str, Rule], *required: str, others: tuple[str, ...] = ()
) -> dict[str, Any]:
    if type(document) is not dict:
        keys = ", ".join(("model", *required))
        raise invalid(f"the body must be a map with {keys}, but is {brief(document)}")
    given = read_fields(document, {*rules, *required, *others}, "the body")
    fields = {name: value for name, value in given.items() if value is not None}
    for name in "model", *required:
        if name not in fields:
            raise ServiceError("invalid_request", f"{name} is required", param=name)
    check_rules(fields, rules)
    return fields


def _generating_fields(document: Any, rules: Mapping[str, Rule], required: str) -> dict[str, Any]:
    others = "stop", "stream_options", *_IGNORED, *_UNSUPPORTED
    fields = _fields(document, rules, required, others=others)
    for name, value in fields.items():
        neutral = _UNSUPPORTED.get(name, [value])
        if not any(type(each) is type(value) and each == value for each in neutral):
            message = f"{name} is not supported, but is {brief(value)}. Leave it out."
            raise ServiceError("invalid_request", message, param=name)
    return fields


def _complete(
    fields: dict[str, Any], prompts: list[Input], messages: list[Message], max_tokens: int
) -> Complete:
    stops = [stop] if type(stop := fields.get("stop", [])) is str else stop
    if (
        type(stops) is not list
        or len(stops) > _MOST_STOPS
        or not all(type(each) is str and len(each) <= _LONGEST_STOP for each in stops)
    ):
        rule = f"a string of up to {_LONGEST_STOP} characters, or up to {_MOST_STOPS} of them"
        raise invalid(f"stop must be {rule}, but is {brief(stop)}")
    known = "include_usage", "include_obfuscation"
    options = read_fields(fields.get("stream_options", {}), known, "stream_options")
    return Complete(
        fields["model"],
        prompts,
        messages,
        fields.get("truncate", False),
        max_tokens,
        {"temperature": 1} | {name: fields[name] for name in _SAMPLING if name in fields},
        [each for each in stops if each],
        fields.get("stream", False),
        bool(options.get("include_usage")),
    )


def _inputs(name: str, given: Any) -> list[Input]:
    is_one = type(given) is str or (type(given) is list and given and type(given[0]) is int)
    inputs = [given] if is_one else given
    if type(inputs) is not list or not inputs or any(type(x) not in (str, list) for x in inputs):
        rule = "a string, a list of token ids, or a list of either"
        raise invalid(f"{name} must be {rule}, but is {brief(given)}")
    _check_count(name, inputs)
    return inputs


def _check_count(name: str, entries: list[Any]) -> None:
    if len(entries) > MOST_INPUTS:
        message = f"{name} has {len(entries)} entries, and a request takes at most {MOST_INPUTS}"
        raise ServiceError("too_large", message, param=name)


def _message(place: str, given: Any) -> Message:
    if type(given) is not dict:
        raise invalid(f"{place} must be a map with a role and content, but is {brief(given)}")
    if type(role := given.get("role")) is not str or role not in _ROLES:
        raise invalid(f"{place}.role must be one of {', '.join(_ROLES)}, but is {brief(role)}")
    for key in "tool_calls", "function_call", "audio":
        if given.get(key):
            raise ServiceError("invalid_request", f"{place}.{key} is not supported", param=key)
    content = given.get("content")
    if type(content) is list:
        content = "\n".join(_part(f"{place}.content[{i}]", part) for i, part in enumerate(content))
    if type(content) is not str:
        raise invalid(f"{place}.content must be a string, but is {brief(content)}")
    message = {"role": _ROLES[role], "content": content}
    if (name := given.get("name")) is not None:
        if type(name) is not str or len(name) > 64:
            raise invalid(f"{place}.name must be up to 64 characters, but is {brief(name)}")
        message["name"] = name
    return message


def _part(place: str, part: Any) -> str:
    if type(part) is dict and part.get("type") == "text" and type(text := part.get("text")) is str:
        return text
    kind = part.get("type") if type(part) is dict else part
    raise invalid(f'{place} must be {{"type": "text", "text": "..."}}, but is {brief(kind)}')
