"""A model's chat template: from messages to a prompt in which only the template has markers.

A marker is a token such as <|im_end|>. Were a message's own text read as one, it could end its turn
and speak as the system. So the prompt is tokenised by a copy of the tokenizer that knows each
marker only by a secret name, and only the template's markers are given those names.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from kernelserve.errors import ServiceError, StartupError

# transformers' own tag, which marks the assistant's words for training and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        """`tokens` are the template's variables, such as `bos_token`. Raises StartupError."""
        self.source = source
        self._template = _compiled(source, tokens)
        added = {
            id: t for id, t in tokenizer.get_added_tokens_decoder().items() if t.content.strip()
        }
        special = {t.content: id for id, t in added.items() if t.special}
        # Some tokenizers do not flag the tokens that start a turn as special.
        used = {t.content: id for id, t in added.items() if t.content in source} | special
        markers = {text: id for text, id in used.items() if len(text) > 1}
        secret = secrets.token_hex(16)
        self._break = f"b{secret}b"
        self._aliases = {text: f"a{secret}a{id}a" for text, id in markers.items()}
        self._markers = re.compile(_any_of(markers))
        self._marker_starts = re.compile(f"(?={self._markers.pattern}).", re.DOTALL)
        # A template may look for the others, such as </think>, in what the model said before.
        self._special_starts = re.compile(f"(?={_any_of(markers.keys() & special)}).", re.DOTALL)

        document = json.loads(tokenizer.to_str())
        for token in document["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        self.tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(document))
        self._model_ids = {
            self.tokenizer.token_to_id(each["content"]): [each["id"]]
            for each in document["added_tokens"]
        }
        # A vocabulary may hold a marker as an ordinary piece too. That one is spelt out.
        for text, id in markers.items():
            is_unknown = text in (
                tokens.get("unk_token"),
                getattr(tokenizer.model, "unk_token", ""),
            )
            if tokenizer.model.token_to_id(text) == id and not is_unknown:
                letters = map(tokenizer.model.token_to_id, text)
                self._model_ids[id] = [each for each in letters if each is not None]

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The prompt, as text for `self.tokenizer`."""
        try:
            text = self._template.render(messages=[self._escaped(each) for each in messages])
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the model's chat template refused the messages: {error}"
            raise ServiceError("invalid_request", problem.replace(self._break, "")) from None
        named = self._markers.sub(lambda marker: self._aliases[marker[0]], text)
        return named.replace(self._break, "")

    def model_ids(self, ids: Iterable[int]) -> list[int]:
        """The model's ids for those that `self.tokenizer` gave."""
        return [each for id in ids for each in self._model_ids.get(id, (id,))]

    def _escaped(self, message: Mapping[str, str]) -> dict[str, str]:
        """With a break inside whatever looks like a marker."""
        starts = self._special_starts if message["role"] == "assistant" else self._marker_starts
        return {key: starts.sub(rf"\g<0>{self._break}", text) for key, text in message.items()}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _compiled(source: str, tokens: Mapping[str, str]) -> Template:
    """In the environment that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    variables = {
        **tokens,
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    plain = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)
    try:
        return environment.from_string(plain, variables)
    except TemplateSyntaxError as error:
        raise StartupError(f"the chat template, line {error.lineno}: {error.message}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
