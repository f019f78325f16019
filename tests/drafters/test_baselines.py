from collections import Counter

import numpy as np
from support.fakes import VOCABULARY, new_request

from forerun.core.protocols import TopK
from forerun.core.tree import Tree
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter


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


def test_lookup_continues_the_longest_match():
    def guesses(text):
        return LookupDrafter().propose([new_request(text)], 4, 0.0)[0].tokens[1:]

    assert guesses([1, 2, 3, 4, 5, 9, 2, 7, 1, 2]) == [3, 4, 5]
    assert guesses([1, 2, 1]) == [2, 1, 2]
    assert guesses([1, 2, 3]) == guesses([1]) == []
