from collections import Counter

import numpy as np
import pytest
from support.fakes import VOCABULARY, new_request

from forerun.core.protocols import TopK
from forerun.core.tree import Tree
from forerun.drafting.baselines.lookup import LookupDrafter
from forerun.drafting.baselines.recycling import RANK_RATES, TEMPLATE, RecyclingDrafter


def test_the_template_has_the_papers_shape():
    assert Counter(map(len, TEMPLATE)) == {0: 1, 1: 8, 2: 21, 3: 25, 4: 15, 5: 8, 6: 3}
    assert all(path[:-1] in TEMPLATE[:at] for at, path in enumerate(TEMPLATE) if path)


def test_each_node_holds_its_rank_in_its_parents_row():
    drafter = RecyclingDrafter(10**5)
    drafter.matrix[:] = np.random.default_rng(0).integers(10**5, size=drafter.matrix.shape)
    for nodes in 1, 5, 81:
        [tree] = drafter.propose([new_request([3])], nodes, 0.0)
        paths = [()]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            paths.append((*paths[parent], drafter.matrix[tree.tokens[parent]].tolist().index(token)))
        assert paths == TEMPLATE[:nodes]


def test_every_node_overwrites_its_row_and_an_accepted_one_wins():
    drafter = RecyclingDrafter(VOCABULARY)
    tree = Tree([1, 2, 3, 3], [-1, 0, 1, 0], [1, 0.5, 0.2, 0.1], [0] * 4)
    top = TopK((np.arange(32).reshape(4, 8) % VOCABULARY).astype(np.int32), np.zeros((4, 8), np.float32))
    drafter.observe_prompt(new_request([5] * 4), 4, top)
    drafter.observe(new_request([1, 3, 7]), tree, [0, 3], top)
    np.testing.assert_array_equal(drafter.matrix[1:4], top.tokens[[0, 1, 3]])
    assert not drafter.matrix[4:].any()


def test_a_cold_matrix_offers_the_budget_nothing():
    assert len(RecyclingDrafter(VOCABULARY).propose([new_request([3])], 81, 0.01)[0]) == 1


def written_rows(tokens):
    """A drafter that has just verified these tokens. Rank r of token t's row is 10 * t + r."""
    drafter = RecyclingDrafter(10**4)
    tree = Tree(tokens, [-1] + [0] * (len(tokens) - 1), [1.0] * len(tokens), [0] * len(tokens))
    top = TopK(10 * np.array(tokens, np.int32)[:, None] + np.arange(8, dtype=np.int32), np.zeros((len(tokens), 8)))
    drafter.observe(new_request([tokens[0], 0]), tree, [0], top)
    return drafter


def test_a_node_is_worth_more_if_it_renews_a_row():
    def worth_of_the_best_guess(drafter):
        [tree] = drafter.propose([new_request([3])], 81, 0.0)
        return tree.reach[tree.tokens.index(30)]

    assert worth_of_the_best_guess(written_rows([3, 30])) == pytest.approx(RANK_RATES[0][0])
    assert worth_of_the_best_guess(written_rows([3])) > RANK_RATES[0][0] + 0.01


def test_a_hit_after_a_first_rank_raises_only_the_rate_of_such_nodes():
    drafter = written_rows([3, 30])
    tree = Tree([3, 30], [-1, 0], [1.0, 0.3], [0, 0])
    drafter.observe(new_request([3, 30, 302]), tree, [0, 1], TopK.empty(2, 8))
    raised = np.array(drafter.rank_rates) > np.array(RANK_RATES) + 1e-9
    assert np.argwhere(raised).tolist() == [[0, 0], [2, 2]]


def test_lookup_continues_the_longest_match():
    def guesses(text):
        return LookupDrafter().propose([new_request(text)], 4, 0.0)[0].tokens[1:]

    assert guesses([1, 2, 3, 4, 5, 9, 2, 7, 1, 2]) == [3, 4, 5]
    assert guesses([1, 2, 1]) == [2, 1, 2]
    assert guesses([1, 2, 3]) == guesses([1]) == []
