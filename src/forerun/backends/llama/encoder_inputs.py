"""Texts as an encoder's tokens. The tokenizer is the library's, as ours has neither WordPiece nor Unigram."""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.llama.context import Context
from forerun.errors import InputError

_CHARACTERS_A_TOKEN = 32  # more than any real text has. What lies beyond is not even tokenized


class Input(NamedTuple):
    tokens: list[int]
    second: int = 0  # where a pair's document begins
    is_cut: bool = False


class InputMaker:
    """The message of its InputError follows the name of what is refused."""

    def __init__(self, context: Context, max_context: int, pair_template: str) -> None:
        self._context, self.max_context, self._template, library = context, max_context, pair_template, context.library
        self._vocabulary = vocabulary = library.llama_model_get_vocab(self._context.model)
        self._vocab_size = library.llama_vocab_n_tokens(vocabulary)
        # The library frames even an empty text. Whatever follows the first token's place comes last.
        frame, bos = self._tokenize("", framed=True), library.llama_vocab_bos(vocabulary)
        self._opening = frame[:1] if frame[:1] == [bos] and library.llama_vocab_get_add_bos(vocabulary) else []
        self._ending = frame[len(self._opening) :]
        separator = [library.llama_vocab_sep(vocabulary)] * library.llama_vocab_get_add_sep(vocabulary)
        self._between = self._ending + separator

    def is_own(self, tokens: Sequence[int]) -> bool:
        """Whether they are framed as this model's tokenizer frames a text."""
        opening, ending = self._opening, self._ending
        is_framed = tokens[: len(opening)] == opening and tokens[len(tokens) - len(ending) :] == ending
        return bool(opening or ending) and is_framed and max(tokens) < self._vocab_size

    def text(self, text: str, *, cuts: bool) -> Input:
        tokens, is_cut = self._within(text, self.max_context - len(self._opening + self._ending), cuts=cuts)
        if not (framed := self._opening + tokens + self._ending):
            raise InputError("it has no tokens")
        return Input(framed, is_cut=is_cut)

    def tokens(self, tokens: list[int], *, cuts: bool) -> Input:
        if len(tokens) <= self.max_context:
            return Input(tokens)
        if not cuts:
            raise self._too_long(str(len(tokens)), self.max_context)
        return Input(tokens[: self.max_context - len(self._ending)] + self._ending, is_cut=True)

    def pairs(self, query: str, *, cuts: bool) -> Callable[[str], Input]:
        """Makes the input for each of its documents. Only those are ever cut."""
        head, _, tail = self._template.partition("{document}")
        space = head[len(head.rstrip(" ")) :]  # which a tokenizer joins to the word that follows
        if self._template:
            before, after = self._filled(head.rstrip(" "), query), self._filled(tail, query)
        else:
            before, after = self._opening + self._within(query, self.max_context)[0] + self._between, self._ending
        if (room := self.max_context - len(before + after)) < 1:
            raise InputError(f"it leaves no room in the model's context of {self.max_context}")

        def pair(document: str) -> Input:
            tokens, is_cut = self._within(space + document, room, cuts=cuts)
            return Input(before + tokens + after, len(before), is_cut)

        return pair

    def _filled(self, template: str, query: str) -> list[int]:
        """Special tokens count only in the template's own text."""
        tokens: list[int] = []
        for at, part in enumerate(re.split(r"( *)\{query\}", template)):
            tokens += self._within(part + query, self.max_context)[0] if at % 2 else self._tokenize(part, special=True)
        return tokens

    def _within(self, text: str, room: int, *, cuts: bool = False) -> tuple[list[int], bool]:
        """And whether it was cut."""
        most = _CHARACTERS_A_TOKEN * self.max_context
        tokens = self._tokenize(text[:most])
        if (is_cut := len(tokens) > room or len(text) > most) and not cuts:
            if len(tokens) <= room:
                raise InputError(f"it has {len(text)} characters, and the limit is {most}")
            raise self._too_long("over " * (len(text) > most) + str(len(tokens)), room)
        return tokens[:room], is_cut

    def _too_long(self, count: str, room: int) -> InputError:
        return InputError(f"it has {count} tokens, and the model's context of {self.max_context} has room for {room}")

    def _tokenize(self, text: str, *, framed: bool = False, special: bool = False) -> list[int]:
        data = text.encode()
        # A character may come apart into several when it is normalised.
        tokens, library = np.empty(16 + 8 * len(data), np.int32), self._context.library
        where = tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        with self._context.held():
            count = library.llama_tokenize(self._vocabulary, data, len(data), where, len(tokens), framed, special)
        if count < 0:
            raise InputError("it cannot be tokenized")
        return list(tokens[:count].tolist())
