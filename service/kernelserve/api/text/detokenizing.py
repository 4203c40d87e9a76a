"""From a generation's tokens to its text, piece by piece."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BROKEN = "\ufffd"  # what the first bytes of a character decode to
_MOST_CONTEXT = 8  # tokens


class Detokenizer:
    """Holds back half a character, and whatever may turn out to start a stop string.

    The text continues that of `prompt`: whether a token starts with a space may depend on it.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], prompt: Sequence[int]) -> None:
        self.count = 0  # of the tokens taken, which end with the one that completed a stop string
        self.has_stopped = False
        self._decode = tokenizer.decode
        self._stops = stops
        self._held = ""
        self._pending: list[int] = []  # which have given no text yet
        # The last tokens that did. New ones are decoded after them.
        tails = (list(prompt[-count:]) for count in range(1, _MOST_CONTEXT + 1))
        whole = (each for each in tails if (text := self._decode(each)) and _BROKEN not in text)
        self._context = next(whole, [])

    def add(self, tokens: Iterable[int]) -> str:
        pieces = []
        for token in tokens:
            if self.has_stopped:
                break
            self.count += 1
            self._pending.append(token)
            if (text := self._pending_text()) and not text.endswith(_BROKEN):
                self._context, self._pending = self._pending, []
                pieces.append(self._release(text))
        return "".join(pieces)

    def finish(self) -> str:
        """What was held back."""
        return "" if self.has_stopped else self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # A decoder may rewrite its earlier text, as when an invalid byte spoils those before it.
        return str(
            after[len(before) :] if after.startswith(before) else self._decode(self._pending)
        )

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        unsure = (at for at in range(len(text)) for s in self._stops if s.startswith(text[at:]))
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]
