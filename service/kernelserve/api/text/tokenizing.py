"""From text to token ids, within a model's limit. It is slow, so keep it off the event loop.

Only as much of a text is tokenised as it takes to fill the limit, so a huge one costs little.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.formats.requests import invalid
from kernelserve.formats.text import TextConfig
from kernelserve.interruption import check_interrupted
from kernelserve.wire import brief

from .bodies import Input, Message

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

    from kernelserve.formats.chat_template import ChatTemplate

_NO_LIMIT = 1 << 17  # tokens, for a model that states none
_MOST_TOKENS = 1 << 20  # in one request
_COUNTED = 100_000  # A text of up to this many characters is refused with its exact token count.
_USUAL_CHARACTERS, _MOST_CHARACTERS = 8, 32  # for each token, over a whole text
_MARGIN = 64  # tokens beside a cut in the text, which the cut may have changed


class Row(NamedTuple):
    ids: list[int]
    type_ids: list[int] | None = None


class Tokenizing:
    """For one request. With `truncate`, a text loses its `cut` side, and is otherwise refused."""

    def __init__(
        self,
        config: TextConfig,
        longest: int | None,
        truncate: bool,
        cut: Literal["left", "right"] = "right",
    ) -> None:
        self.count = 0  # of the tokens so far
        self._config = config
        self._tokenizer = config.tokenizer
        self._longest = longest or _NO_LIMIT
        self._truncate = truncate
        self._cut = cut
        self._most_characters = max(_COUNTED, _MOST_CHARACTERS * self._longest)

    def rows(self, name: str, inputs: Sequence[Input]) -> list[Row]:
        places = [f"{name}[{index}]" for index in range(len(inputs))]
        return list(map(self._row, places if len(places) > 1 else [name], inputs))

    def pairs(self, query: str, documents: Sequence[str]) -> list[Row]:
        """If a pair is cut, its longer text is cut first, as in transformers."""
        room, rows = self._room(is_pair=True), []
        first = self._encoded(self._tokenizer, "query", query)
        for index, document in enumerate(documents):
            second = self._encoded(self._tokenizer, f"documents[{index}]", document)
            pair = [first, second]
            if (length := len(first) + len(second)) > room:
                self._refuse(f"documents[{index}], with the query,", length + self._longest - room)
                pair[0] = first.merge([first])  # a copy
                shorter, longer = sorted(pair, key=len)
                _shorten(shorter, room // 2)
                _shorten(longer, room - len(shorter))
            joined = self._tokenizer.post_process(pair[0], pair[1])
            rows.append(self._counted("query", Row(joined.ids, joined.type_ids)))
        return rows

    def chat(self, template: ChatTemplate, messages: Sequence[Message]) -> Row:
        """The template adds whatever special tokens the model expects."""
        room = self._most_characters
        if (length := sum(len(each["content"]) for each in messages)) > room:
            self._refuse("the chat", length, "characters")
            kept = []
            for each in reversed(messages):  # all stay, since a template may check their order
                kept.append(each | {"content": each["content"][-room:] if room > 0 else ""})
                room -= len(each["content"])
            messages = kept[::-1]
        encoding = self._encoded(template.tokenizer, "the chat", template.render(messages), length)
        return self._fitted("the chat", template.model_ids(encoding.ids))

    def _row(self, place: str, given: Input) -> Row:
        if not isinstance(given, str):
            row, size = self._fitted(place, given), self._tokenizer.get_vocab_size(False)
            for id in row.ids:
                is_id = type(id) is int and 0 <= id < 1 << 32
                if not is_id or (id >= size and self._tokenizer.id_to_token(id) is None):
                    message = f"{place} has {brief(id)}, which is no token id of this model"
                    raise ServiceError("invalid_value", message)
            return row
        encoding, room = self._encoded(self._tokenizer, place, given), self._room(is_pair=False)
        if len(encoding) > room:
            self._refuse(place, len(encoding) + self._longest - room)
            encoding.truncate(room, direction=self._cut)
        return self._counted(place, Row(self._tokenizer.post_process(encoding).ids))

    def _fitted(self, place: str, ids: list[int]) -> Row:
        if len(ids) > (most := self._longest):
            self._refuse(place, len(ids))
            ids = ids[-most:] if self._cut == "left" else ids[:most]
        return self._counted(place, Row(ids))

    def _encoded(self, tokenizer: Tokenizer, place: str, text: str, length: int = 0) -> Encoding:
        """The text without special tokens, or else a part of it that is still too long.
        `length` is the one to report, if it is not the text's own."""
        size = _USUAL_CHARACTERS * (self._longest + _MARGIN) if self._truncate else _COUNTED
        while True:
            check_interrupted()
            part = text[-size:] if self._cut == "left" else text[:size]
            part = part.lower() if self._config.lowercases else part
            try:
                part.encode()
            except UnicodeError as error:
                raise invalid(f"{place} is not valid Unicode: {error}") from None
            # Unlike `encode`, this releases the GIL.
            encoding: Encoding = tokenizer.encode_batch_fast([part], add_special_tokens=False)[0]
            if len(text) <= size:
                return encoding
            if len(encoding) > self._longest + _MARGIN or size >= self._most_characters:
                self._refuse(place, length or len(text), "characters")
                return encoding
            size *= 4

    def _room(self, *, is_pair: bool) -> int:
        special: int = self._tokenizer.num_special_tokens_to_add(is_pair)
        return max(self._longest - special, 0)

    def _refuse(self, place: str, length: int, unit: str = "tokens") -> None:
        """Unless the request asks for truncation."""
        if not self._truncate:
            raise ServiceError(
                "context_length_exceeded",
                f"{place} has {length} {unit}, and the model takes at most {self._longest} tokens. "
                'Shorten it, or send "truncate": true.',
            )

    def _counted(self, place: str, row: Row) -> Row:
        if not row.ids:
            raise invalid(f"{place} is empty")
        self.count += len(row.ids)
        if self.count > _MOST_TOKENS:
            message = f"the request has more than {_MOST_TOKENS} tokens. Send it in parts."
            raise ServiceError("too_large", message)
        return row


def _shorten(encoding: Encoding, length: int) -> None:
    """An encoding keeps what its last cut removed, and a pair is made of every two such pieces.
    A second cut of one token leaves a single piece."""
    encoding.truncate(length + 1)
    encoding.truncate(length)
