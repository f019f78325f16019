"""Holding answers to a grammar with llguidance, while speculation goes on."""

import heapq
import json
from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from forerun.core.tree import Source, Tree
from forerun.errors import InputError
from forerun.runtime.model import Model

# Free white space lets a model ramble, and leaves the grammar nothing to force.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


def json_rule(schema: dict[str, Any], *, strict: bool = True) -> str:
    """In llguidance's Lark. Unless `strict`, keywords that it cannot enforce are left to the model."""
    return "%json " + json.dumps(
        schema | {"x-guidance": _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}}
    )


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0].split("failed to compile JSON schema: ")[-1]
        raise InputError(f"the schema cannot be enforced: {cause[:300]}")


class Vocabulary:
    """A model's tokens as llguidance sees them."""

    def __init__(self, model: Model) -> None:
        self.size, tokenizer = model.backend.vocab_size, model.tokenizer.core
        self.ends = sorted(token for token in model.end_ids if 0 <= token < self.size)
        try:
            self.core = LLTokenizer(tokenizer.to_str(), max(self.size, tokenizer.get_vocab_size()), self.ends or None)
        except ValueError as error:
            raise InputError(f"schemas, tools and logprobs are not supported with this tokenizer: {error}") from None
        # Tokens such as <think> show in an answer, but no pattern of text matches them.
        self.tags = {
            token.content: number
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if not token.special and self.core.is_special_token(number) and number not in self.ends
        }

    def bytes_of(self, token: int) -> bytes:
        return self.core.decode_bytes([token])

    def compile(self, lark: str) -> LLMatcher:
        if not self.ends:
            raise InputError("schemas and tools need a model with an end token")
        matcher = LLMatcher(self.core, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # a grammar that allows no text at all shows only here
        _check(matcher)
        return matcher


class Grammar:
    """One answer's Constraint. Guesses are tried on a matcher of their own, so they cannot touch the answer."""

    def __init__(self, vocabulary: Vocabulary, start: LLMatcher) -> None:
        self._vocabulary = vocabulary
        self._judge, self._scout = start.deep_copy(), start.deep_copy()
        self._unscouted: list[int] = []

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._judge.compute_logit_bias(), np.uint8, self._vocabulary.size)
        _check(self._judge)
        return mask.astype(np.bool_)

    def accept(self, token: int) -> None:
        if token not in self._vocabulary.ends:
            self._judge.consume_token(token)
            self._unscouted.append(token)

    def steer(self, tree: Tree, nodes: int) -> Tree:
        self._scout.consume_tokens(self._unscouted)
        self._unscouted.clear()
        children: dict[int | None, list[int]] = defaultdict(list)
        for node in range(1, len(tree)):
            children[tree.parents[node]].append(node)
        steered, order = Tree.root(tree.tokens[0]), count()
        frontier: list[tuple[float, int, list[int], int, int | None, Source]] = []
        path: list[int] = []
        old: int | None = 0
        while len(steered) < nodes:
            for token, chance, child, source in self._guesses_after(path, tree, children[old]):
                heapq.heappush(
                    frontier,
                    (-steered.reach[-1] * chance, next(order), [*path, token], len(steered) - 1, child, source),
                )
            if not frontier:
                break
            reach, _, path, parent, old, source = heapq.heappop(frontier)
            steered.add(path[-1], parent, -reach, source)
        return steered

    def _guesses_after(
        self, path: list[int], tree: Tree, children: list[int]
    ) -> list[tuple[int, float, int | None, Source]]:
        """Each with its chance once the path is reached, and its node in `tree` if it has one."""
        scout = self._scout
        scout.consume_tokens(path)
        guesses: list[tuple[int, float, int | None, Source]]
        if forced := scout.compute_ff_tokens():
            guesses = [
                (
                    forced[0],
                    1.0,
                    next((node for node in children if tree.tokens[node] == forced[0]), None),
                    Source.FORCED,
                )
            ]
        else:
            guesses = [
                (token, tree.reach[node] / (tree.reach[tree.parents[node]] or 1), node, Source(tree.sources[node]))
                for node in children
                if (token := tree.tokens[node]) not in self._vocabulary.ends and scout.validate_tokens([token])
            ]
        scout.rollback(len(path))
        return guesses
