"""The files that let a model take text: its tokenizer, chat template, pooling and longest input."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from kernelserve.errors import StartupError

from .folder import read_section
from .layout import TEXT_FILES, Source, encodable, exists, is_onnx_file, unreadable
from .options import Pooling
from .tensor_files import TensorFileError, require_real_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from .chat_template import ChatTemplate

S = TypeVar("S", bound=BaseModel)

_UNLIMITED = 1 << 20  # transformers writes 1e30 for a length that it does not know
# Their positions start at 2, so the first two rows of the table hold no token.
_OFFSET_POSITIONS = frozenset({"roberta", "xlm-roberta", "camembert", "mpnet"})
_POOLING_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


@dataclass(frozen=True, slots=True)
class TextConfig:
    """The tokenizer neither pads nor truncates. A `*_problem` is why a route cannot be served."""

    digest: str
    tokenizer: Tokenizer
    longest: int | None  # tokens in one input
    lowercases: bool
    end_token: int | None
    pooling: Pooling | None
    pooling_problem: str | None
    chat: ChatTemplate | None
    chat_problem: str | None
    scores_are_logits: bool  # a cross-encoder's, which otherwise go through a sigmoid


class _AddedToken(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _SpecialTokens(BaseModel):
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None
    sep_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    cls_token: str | _AddedToken | None = None

    def by_name(self) -> dict[str, str]:
        tokens = {name: getattr(self, name) for name in _SpecialTokens.model_fields}
        return {name: getattr(each, "content", each) for name, each in tokens.items() if each}


class _TokenizerConfig(_SpecialTokens):
    longest: float | None = Field(None, alias="model_max_length")
    chat_template: str | list[_NamedTemplate] | None = None


class _CrossEncoder(BaseModel):
    activation_fn: str | None = None


class _ModelConfig(BaseModel):
    kind: str | None = Field(None, alias="model_type")
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: _CrossEncoder | None = None


class _SentenceConfig(BaseModel):
    max_seq_length: PositiveFloat | None = None
    do_lower_case: bool = False


class _PoolingConfig(BaseModel):
    """Older files have a flag for each mode, such as `pooling_mode_mean_tokens`."""

    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] | None = None


class TextFiles:
    """Each is looked for beside the ONNX file, in the model's folder, and then above a version."""

    def __init__(self, source: Source, onnx: Path | None) -> None:
        folder = source.path.parent if is_onnx_file(source.path) else source.path
        is_inner = folder.name == "onnx" or (source.version and source.options)
        folders = [onnx.parent if onnx else folder, folder, folder.parent if is_inner else folder]
        self._folders = list(dict.fromkeys(folders))

    def watched(self) -> list[Path]:
        """Those that would change the model by changing, or by appearing."""
        names = TEXT_FILES if self._find("tokenizer.json") else ["tokenizer.json"]
        return [folder / name for folder in self._folders for name in names]

    def read(
        self, own: Pooling | None, fallback: Pooling | None, generates: bool
    ) -> TextConfig | None:
        """None without a tokenizer. Raises StartupError."""
        if not (path := self._find("tokenizer.json")):
            return None
        tokenizer = _tokenizer(text := _text(path), path)
        config = self._section(_TokenizerConfig, "tokenizer_config.json")
        tokens = self._section(_SpecialTokens, "special_tokens_map.json").by_name()
        tokens |= config.by_name()
        model = self._section(_ModelConfig, "config.json")
        sentences = self._section(_SentenceConfig, "sentence_bert_config.json")
        cross_encoder = self._section(_CrossEncoder, "config_sentence_transformers.json")
        activation = (
            cross_encoder.activation_fn
            or (model.sentence_transformers and model.sentence_transformers.activation_fn)
            or model.sbert_ce_default_activation_function
        )
        pooling, pooling_problem, chat, chat_problem = own, None, None, None
        try:
            pooling = own or self._pooling() or fallback
        except StartupError as error:
            pooling_problem = encodable(str(error))
        try:
            chat = self._chat(config, tokens, tokenizer) if generates else None
        except StartupError as error:
            chat_problem = encodable(str(error))
        longest = _longest(config, model, sentences)
        # Of what was read, so that neither a file's place nor its line endings count.
        uses = pooling or pooling_problem, chat.source if chat else chat_problem
        parts = text, tokens, longest, sentences.do_lower_case, activation, uses
        return TextConfig(
            digest=hashlib.sha256(repr(parts).encode()).hexdigest(),
            tokenizer=tokenizer,
            longest=longest,
            lowercases=sentences.do_lower_case,
            end_token=tokenizer.token_to_id(tokens.get("eos_token", "")),
            pooling=pooling,
            pooling_problem=pooling_problem,
            chat=chat,
            chat_problem=chat_problem,
            scores_are_logits=(activation or "").endswith("Identity"),
        )

    def _find(self, name: str) -> Path | None:
        return next(filter(os.path.lexists, (each / name for each in self._folders)), None)

    def _section(self, section: type[S], name: str) -> S:
        return read_section(section, path) if (path := self._find(name)) else section()

    def _pooling(self) -> Pooling | None:
        if modules := self._find("modules.json"):
            _check_modules(modules)
        if not (path := self._find("1_Pooling/config.json")):
            return None
        config = read_section(_PoolingConfig, path)
        flags = (name for name, is_on in (config.model_extra or {}).items() if is_on is True)
        given = config.pooling_mode or [
            name.removeprefix("pooling_mode_") for name in flags if name.startswith("pooling_mode_")
        ]
        modes = [_POOLING_MODES.get(m, m) for m in ([given] if isinstance(given, str) else given)]
        if len(modes) != 1 or modes[0] not in get_args(Pooling):
            asked = " and ".join(modes) or "no mode"
            raise StartupError(f"{path} asks for {asked}, but pooling must be mean, cls or last")
        return cast(Pooling, modes[0])

    def _chat(
        self, config: _TokenizerConfig, tokens: dict[str, str], tokenizer: Tokenizer
    ) -> ChatTemplate | None:
        source = config.chat_template
        if path := self._find("chat_template.jinja"):
            source = _text(path)
        elif isinstance(source, list):
            source = next((each.template for each in source if each.name == "default"), None)
        if not source:
            return None
        from .chat_template import ChatTemplate

        return ChatTemplate(source, tokens, tokenizer)


def _text(path: Path) -> str:
    try:
        exists(path)
        require_real_file(path)
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(unreadable(error, path)) from None
    except (TensorFileError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _tokenizer(text: str, path: Path) -> Tokenizer:
    # The library's own threads would compete with the kernels'.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenizers import Tokenizer  # only a server with a text model waits for it

    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # it raises nothing narrower
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _check_modules(path: Path) -> None:
    """A layer after the pooling, such as Dense, is not in the transformer's ONNX file."""
    try:
        modules: Sequence[Any] = json.loads(_text(path))
        kinds = [each["type"].rpartition(".")[2] for each in modules]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a valid list of modules: {error}") from None
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise StartupError(
            f"{path} has a {others[0]} module, which pooling alone would leave out. Export the "
            "whole model, with `optimum-cli export onnx --library-name sentence_transformers`."
        )


def _longest(
    config: _TokenizerConfig, model: _ModelConfig, sentences: _SentenceConfig
) -> int | None:
    positions = model.max_position_embeddings or model.n_positions
    if positions and model.kind in _OFFSET_POSITIONS:
        positions -= 2
    limits = sentences.max_seq_length or config.longest, positions
    return min((int(each) for each in limits if each and 0 < each < _UNLIMITED), default=None)
