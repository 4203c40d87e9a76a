"""What the files beside a generating model say of its tokens and of its length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from kernelserve.errors import StartupError

from .folder import read_section
from .layout import GENAI_FILE
from .whisper_languages import language_token

_Token = Annotated[int, Field(gt=-(1 << 62), lt=1 << 62)]  # a negative one stands for none
_Tokens = list[_Token]


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    stop_tokens: Sequence[int] = ()
    longest: int | None = None  # positions, the prompt's included
    # An encoder-decoder's first tokens. None stands for the likeliest of the `languages`.
    start: Sequence[int | None] = ()
    languages: Sequence[int] = ()
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # beside the others, for the first new token
    forced_first: int | None = None


class _Fields(BaseModel):
    """Of transformers' two files, and of the `model` in ONNX Runtime GenAI's."""

    eos_token_id: _Token | _Tokens | None = None
    bos_token_id: _Token | None = None
    decoder_start_token_id: _Token | None = None
    forced_bos_token_id: _Token | None = None
    suppress_tokens: _Tokens | None = None
    begin_suppress_tokens: _Tokens | None = None
    bad_words_ids: list[_Tokens] | None = None
    forced_decoder_ids: list[tuple[int, _Token | None]] | None = None
    lang_to_id: dict[str, _Token] | None = None
    task_to_id: dict[str, _Token] | None = None
    language: str | None = None
    task: str | None = None
    no_timestamps_token_id: _Token | None = None
    context_length: int | None = None
    max_target_positions: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    max_seq_len: int | None = None
    relative_attention_num_buckets: int | None = None  # T5's, whose length then has no limit


class _GenAi(BaseModel):
    model: _Fields


def files_for(onnx: Path) -> list[Path]:
    """Those that are read if they exist. A later one overrides an earlier one."""
    folder = onnx.parent.parent if onnx.parent.name == "onnx" else onnx.parent
    return [folder / name for name in ("config.json", GENAI_FILE, "generation_config.json")]


def read_config(files: Sequence[Path]) -> GenerationConfig:
    """Raises StartupError."""
    merged: dict[str, object] = {}
    for path in filter(Path.exists, files):
        is_genai = path.name == GENAI_FILE
        found = read_section(_GenAi, path).model if is_genai else read_section(_Fields, path)
        merged |= found.model_dump(exclude_none=True)
    given = _Fields.model_validate(merged)
    stop = [given.eos_token_id] if isinstance(given.eos_token_id, int) else given.eos_token_id
    lengths = given.context_length, given.max_target_positions, given.max_position_embeddings
    longest = next(
        (n for n in (*lengths, given.n_positions, given.max_seq_len) if n and n > 0), None
    )
    lone_words = (word[0] for word in given.bad_words_ids or () if len(word) == 1)
    return GenerationConfig(
        stop_tokens=_real(stop or ()),
        longest=None if given.relative_attention_num_buckets else longest,
        start=_start(given, files[-1]),
        languages=sorted((given.lang_to_id or {}).values()),
        suppressed=_real([*(given.suppress_tokens or ()), *lone_words]),
        suppressed_first=_real(given.begin_suppress_tokens or ()),
        forced_first=next(iter(_real([given.forced_bos_token_id])), None),
    )


def _real(tokens: Iterable[int | None]) -> list[int]:
    return [token for token in tokens if token is not None and token >= 0]


def _start(given: _Fields, path: Path) -> list[int | None]:
    """Whisper's goes on with the language, the task, and the token that turns timestamps off."""
    if not (first := _real([given.decoder_start_token_id, given.bos_token_id])[:1]):
        return []
    forced = [token for _, token in sorted(given.forced_decoder_ids or (), key=lambda p: p[0])]
    if given.lang_to_id and (given.language or given.task or not forced):
        forced = _language_and_task(given, path)
    start = [*first, *(token for token in forced if token is not None or given.lang_to_id)]
    last = given.no_timestamps_token_id
    return start if last in (None, start[-1]) else [*start, last]


def _language_and_task(given: _Fields, path: Path) -> list[int | None]:
    languages, tasks, language = given.lang_to_id or {}, given.task_to_id or {}, None
    if given.language and (language := languages.get(language_token(given.language))) is None:
        raise StartupError(f"{path}: the language {given.language!r} is not in lang_to_id")
    if given.task and given.task not in tasks:
        raise StartupError(f"{path}: the task {given.task!r} is not in task_to_id")
    return [language, *_real([tasks.get(given.task or "transcribe")])]
