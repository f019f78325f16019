"""Holding answers to a grammar with llguidance, while speculation goes on."""

import heapq
import re
import threading
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from itertools import count
from time import monotonic, thread_time
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from forerun.chat.deep_stack import deep_thread, on_deep_stack
from forerun.core.sampling import Mask
from forerun.core.tree import Source, Tree
from forerun.errors import InputError
from forerun.text.token_bytes import token_bytes

if TYPE_CHECKING:
    from forerun.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_TOKENS = re.compile(r'("(?:[^"\\\n]|\\.)*+")|<\[[\d,]+\]>')  # those within a string are left
_SPECIAL = b"\xff"  # llguidance's mark of a token that is not text
_PATIENCE = 0.01  # seconds that the engine waits for a grammar before it goes on without that request
_NO_END = "look for a $ref that always leads back to itself, such as a required property of the type that holds it"
_CAUSES = {
    "NoExtension": f"no JSON value satisfies it; {_NO_END}",
    "ff_tokens": f"it forces a text that is endless, or too long; {_NO_END}",
    "schema too large": "written out, with every allOf and anyOf combined, it is past the limit of its size",
    "Current row has": "it leaves too many choices open at once; require more of its properties, or have fewer",
}


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0].split("failed to compile JSON schema: ")[-1]
        cause = next((plain for sign, plain in _CAUSES.items() if sign in cause), cause)
        raise InputError(f"the schema cannot be enforced: {cause[:300]}")


def _compile(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # a grammar that allows no text at all shows only here
    _check(matcher)
    return matcher


def as_lark(grammar: str) -> str:
    """A caller's grammar, which may be in llama.cpp's GBNF."""
    try:
        return str(any_to_lark(grammar))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the grammar cannot be read: {str(error)[:300]}") from None


@lru_cache(8)
def try_grammar(lark: str) -> None:
    """Compiles it for single bytes, of which a zero stands for any special token, and follows what it forces."""
    matcher = _compile(LLTokenizer("byte"), _TOKENS.sub(lambda found: found[1] or '"\\u0000"', lark))
    matcher.consume_tokens(matcher.compute_ff_tokens())
    matcher.compute_bitmask()
    _check(matcher)


class _Tokens:
    """What llguidance's TokenizerWrapper wraps."""

    eos_token_id, bos_token_id = 0, None

    def __init__(self, tokenizer: "Tokenizer", size: int, plain_tags: Collection[str]) -> None:
        _ = tokenizer.unspaced  # the wrapper would swallow an interrupt while it is built
        self.tokens, self._encode = token_bytes(tokenizer), tokenizer.encode_within
        self.tokens += (_SPECIAL + b"<[%d]>" % number for number in range(len(self.tokens), size))
        for token, number in tokenizer.special.ids.items():
            is_text = token in plain_tags
            self.tokens[number] = token.encode() if is_text else _SPECIAL + tokenizer.special.alias(token).encode()

    def __call__(self, text: bytes | str) -> list[int]:
        return self._encode(text if isinstance(text, str) else text.decode())


class Vocabulary:
    """A model's tokens as llguidance sees them: with aliases, so that no text that it forces becomes a special one."""

    def __init__(
        self, tokenizer: "Tokenizer", size: int, end_ids: Collection[int], plain_tags: Collection[str] = ()
    ) -> None:
        self.size, self.ends = size, sorted(token for token in end_ids if 0 <= token < size)
        self.slow_lane = threading.Lock()  # slow grammars take turns, and leave the other cores to the model
        self._names = {number: token.encode() for token, number in tokenizer.special.ids.items()}
        # Given the tokenizer's JSON instead, llguidance would take seconds to build it again.
        tokens = _Tokens(tokenizer, size, plain_tags)
        self._core = LLTokenizer(TokenizerWrapper(tokens), eos_token=self.ends or None)
        tokens.tokens.clear()

    def bytes_of(self, token: int) -> bytes:
        return self._names.get(token) or self._core.decode_bytes([token])

    def compile(self, lark: str) -> LLMatcher:
        if not self.ends:
            raise InputError("schemas and tools need a model with an end token")
        return on_deep_stack(partial(_compile, self._core, lark))


class Grammar:
    """One answer's Constraint. It works on a thread of its own, since one mask can take as long as many passes.

    Draft tokens are tried on a second matcher, so they cannot touch the answer.
    """

    def __init__(self, vocabulary: Vocabulary, start: LLMatcher) -> None:
        self._vocabulary, self._start = vocabulary, start
        self._behind: list[int] = []  # tokens that the second matcher has yet to see
        self._mask: Future[Mask] | None = None
        self._deadline, self._slow = 0.0, False

    # A thread or a copy can take megabytes, so each is made only once the answer has left the queue.
    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return deep_thread()

    @cached_property
    def _answer(self) -> LLMatcher:
        return self._start.deep_copy()

    @cached_property
    def _drafts(self) -> LLMatcher:
        return self._start.deep_copy()

    def ready(self) -> bool:
        mask = self._mask or self._begin([])
        return mask.done() or bool(wait([mask], self._deadline - monotonic()).done)

    def allowed(self) -> Mask:
        return (self._mask or self._begin([])).result()

    def accept(self, token: int) -> None:
        if token not in self._vocabulary.ends:
            self._begin([token])

    def steer(self, tree: Tree, nodes: int) -> Tree:
        if nodes > 1 and not self._slow:
            steering = self._thread.submit(self._steer, tree, nodes, self.allowed())
            if wait([steering], _PATIENCE).done:
                return steering.result()
        return tree.best(1)

    def _begin(self, tokens: list[int]) -> Future[Mask]:
        self._deadline = monotonic() + (0 if self._slow else _PATIENCE)
        self._mask = self._thread.submit(self._advance, tokens)
        return self._mask

    def _advance(self, tokens: list[int]) -> Mask:
        with self._vocabulary.slow_lane if self._slow else nullcontext():
            start = thread_time()
            self._answer.consume_tokens(tokens)
            self._behind += tokens
            mask = self._mask_of(self._answer)
            self._slow = thread_time() - start > _PATIENCE / 2
        _check(self._answer)
        return mask

    def _mask_of(self, matcher: LLMatcher) -> Mask:
        # Unlike llguidance's other questions, this one lets other threads run meanwhile.
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8, self._vocabulary.size).astype(np.bool_)

    def _steer(self, tree: Tree, nodes: int, mask: Mask) -> Tree:
        deadline = thread_time() + _PATIENCE / 2
        self._drafts.consume_tokens(self._behind)
        self._behind.clear()
        children: dict[int | None, list[int]] = defaultdict(list)
        for node in range(1, len(tree)):
            children[tree.parents[node]].append(node)
        steered, order = Tree.root(tree.tokens[0]), count()
        frontier: list[tuple[float, int, list[int], int, int | None, Source]] = []
        path: list[int] = []
        old: int | None = 0
        while len(steered) < nodes and thread_time() < deadline:
            if path:
                self._drafts.consume_tokens(path)
                mask = self._mask_of(self._drafts)
                self._drafts.rollback(len(path))
            for token, chance, child, source in self._candidates(mask, tree, children[old]):
                reach = steered.reach[-1] * chance
                heapq.heappush(frontier, (-reach, next(order), [*path, token], len(steered) - 1, child, source))
            if not frontier:
                break
            reach, _, path, parent, old, source = heapq.heappop(frontier)
            steered.add(path[-1], parent, -reach, source)
        return steered

    def _candidates(self, mask: Mask, tree: Tree, children: list[int]) -> list[tuple[int, float, int | None, Source]]:
        """What may follow a node: each token with its chance, and its node in `tree` if it has one."""
        ends = self._vocabulary.ends
        if np.count_nonzero(mask) == 1 and (forced := int(mask.argmax())) not in ends:
            return [
                (forced, 1.0, next((node for node in children if tree.tokens[node] == forced), None), Source.FORCED)
            ]
        return [
            (token, tree.reach[node] / (tree.reach[tree.parents[node]] or 1), node, Source(tree.sources[node]))
            for node in children
            if mask[token := tree.tokens[node]] and token not in ends
        ]
