"""Speculation under a grammar."""

import pytest
from support.models import load

from forerun.chat.grammar import Grammar
from forerun.core.tree import Source, Tree


@pytest.fixture
def model(tiny):
    return load(tiny)


def test_steering_drops_forbidden_guesses_and_adds_forced_tokens(model):
    vocabulary = model.vocabulary
    grammar = Grammar(vocabulary, vocabulary.compile('start: "ab" ("cx" | "dy") /[0-9]/'))
    a, b, c, d, x, y, z, one = model.tokenizer.encode("abcdxyz1")
    grammar.accept(a)
    tree = Tree([a, z, b, z, c, d], [-1, 0, 0, 2, 2, 2], [1, 0.6, 0.4, 0.2, 0.1, 0.05], [Source.COPIED] * 6)
    steered = grammar.steer(tree, 9)
    assert (steered.tokens, steered.parents) == ([a, b, c, x, d, y], [-1, 0, 1, 2, 1, 4])
    assert steered.reach == pytest.approx([1, 1, 0.25, 0.25, 0.125, 0.125])
    assert grammar.steer(tree, 3).sources[1:] == [Source.FORCED, Source.COPIED]
    assert grammar.allowed().nonzero()[0].tolist() == [b]
    for token in b, d, y:
        grammar.accept(token)
    assert grammar.steer(Tree([y, x, one], [-1, 0, 0], [1, 0.5, 0.2], [0] * 3), 9).tokens == [y, one]
