import random

import numpy as np
import pytest
from support.fakes import VOCABULARY, FakeBackend, new_engine, new_request, run_all

from forerun import _native
from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget
from forerun.core.tree import Source
from forerun.drafting.auto import TABLE_SLOTS, AutoDrafter, Use
from forerun.drafting.tables.file import SLOT, TableFile
from forerun.drafting.tables.starter import starter_table


def calibrated(vocabulary, uses=Use.ALL):
    drafter = AutoDrafter(vocabulary, uses)
    starter_table("", None).add_to(drafter.core)
    return drafter


def answer_many(drafter, memory, nodes=4, temperature=0.0, count=60):
    """Short answers, which cannot copy much. Returns the later half."""
    rng, engine = random.Random(0), new_engine(FakeBackend(memory), drafter, FixedBudget(nodes), max_batch=1)
    requests = [
        new_request(
            rng.choices(range(VOCABULARY), k=3), SamplingParams(temperature=temperature, seed=seed), max_tokens=13
        )
        for seed in range(count)
    ]
    return run_all(engine, requests)[count // 2 :]


def tokens_per_step(requests):
    return sum(request.stats.decoded_tokens for request in requests) / sum(request.stats.steps for request in requests)


def ranking(*best):
    tokens, probabilities = np.zeros((1, 8), np.int32), np.zeros((1, 8), np.float32)
    tokens[0, : len(best)], probabilities[0, : len(best)] = zip(*best, strict=True)
    return tokens, probabilities


def test_longer_contexts_are_learned():
    short = tokens_per_step(answer_many(calibrated(VOCABULARY, Use.ORDER_1), memory=2))
    assert tokens_per_step(answer_many(calibrated(VOCABULARY, Use.ORDER_1 | Use.LONGER_ORDERS), memory=2)) > short + 0.7


def test_the_samplers_noise_helps_to_guess_samples():
    blind = tokens_per_step(answer_many(calibrated(VOCABULARY, Use.ALL & ~Use.NOISE), memory=1, temperature=1))
    assert tokens_per_step(answer_many(calibrated(VOCABULARY), memory=1, temperature=1)) > blind + 0.5


def test_rejected_nodes_teach_the_table():
    def contexts(uses):
        drafter = calibrated(VOCABULARY, uses)
        answer_many(drafter, memory=9, nodes=8, count=10)
        return len(TableFile.of(drafter.core).slots)

    assert contexts(Use.ALL) > 2 * contexts(Use.ALL & ~Use.REJECTED)


@pytest.mark.parametrize("memory", [2, 99])
def test_trees_come_best_first_and_their_reach_is_honest(memory):
    drafter, expected = calibrated(VOCABULARY), {}
    propose = drafter.propose

    def watched(requests, nodes, floor):
        [tree] = trees = propose(requests, nodes, floor)
        assert tree.reach == sorted(tree.reach, reverse=True)
        assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree) <= nodes
        expected[requests[0]] = expected.get(requests[0], 0) + sum(tree.within(requests[0].room).reach)
        return trees

    drafter.propose = watched
    requests = answer_many(drafter, memory, count=300)
    assert sum(map(expected.get, requests)) == pytest.approx(12 * len(requests), rel=0.1)


def test_a_row_is_the_mean_of_its_rankings():
    core = _native.Drafter(50, 64, Use.ALL)
    draft = _native.Draft(core, [], 1, 0.0)
    draft.extend([9])
    draft.observe_prompt(1, *ranking((1, 0.8), (2, 0.2)))
    draft.observe_prompt(1, *ranking((3, 0.6), (2, 0.3)))
    [slot] = TableFile.of(core).slots.view(SLOT)[:, 0]
    assert (slot["count"], slot["order"], (slot["entries"] >> 12).tolist()) == (2, 1, [1, 3, 2, 0, 0, 0])
    np.testing.assert_allclose((slot["entries"] & 4095) / 4095, [0.4, 0.3, 0.25, 0, 0, 0], atol=1e-3)
    assert slot["key"] == 0xEA46F4A5  # stored tables depend on it


def test_a_full_table_keeps_its_size_and_goes_on_learning():
    core = _native.Drafter(5000, 64, Use.ORDER_1)
    for token in [*range(4000), 4999]:
        draft = _native.Draft(core, [], 1, 0.0)
        draft.extend([token])
        draft.observe_prompt(1, *ranking((token, 1.0)))
    assert len(TableFile.of(core).slots) == 64
    assert draft.grow(2, 0.0)[0] == [4999, 4999]
    assert TABLE_SLOTS * SLOT.itemsize < 31e6


@pytest.mark.parametrize("edit", ["replace", "insert", "delete"])
def test_a_prediction_finds_its_place_again(edit):
    # Every line starts alike, so only the place can tell which comes next.
    lines = [[1, 2, 3, 100 + 3 * line, 101 + 3 * line, 102 + 3 * line, 4] for line in range(40)]
    changed = {"replace": [[1, 2, 3, 900, 901, 4]], "insert": [[1, 2, 3, 900, 4], lines[10]], "delete": []}[edit]
    old, new = (np.concatenate(text).tolist() for text in (lines, lines[:10] + changed + lines[11:]))
    drafter = calibrated(1000)
    draft = _native.Draft(drafter.core, old, 1, 0.0)
    draft.extend([999, new[0]])
    at, steps = 0, 0
    while at < len(new) - 1:
        tokens, parents, _, sources = draft.grow(8, 0.0)
        children, path = {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}, [0]
        while at + len(path) < len(new) - 1 and (child := children.get((path[-1], new[at + len(path)]))):
            path.append(child)
        at, steps = at + len(path), steps + 1
        draft.observe(
            tokens, parents, path, new[at], np.zeros((len(tokens), 8), np.int32), np.zeros((len(tokens), 8), np.float32)
        )
    assert len(new) / steps > 5.5
    assert sources[1] == Source.PREDICTED


def test_slots_of_random_bytes_only_make_bad_guesses():
    drafter = calibrated(VOCABULARY)
    expected = [request.tokens for request in answer_many(drafter, memory=2, count=10)]
    slots = TableFile.of(drafter.core).slots
    slots[:, 4:] = np.random.default_rng(0).integers(256, size=slots[:, 4:].shape)
    slots[::2, 8:] = np.tile(np.array([3 << 12 | 4000], "<u4").view(np.uint8), 6)  # one token, six times
    damaged = calibrated(VOCABULARY)
    damaged.core.adopt(slots)
    assert [request.tokens for request in answer_many(damaged, memory=2, count=10)] == expected


def test_misuse_is_an_error_and_not_a_crash():
    draft = _native.Draft(_native.Drafter(50, 64, Use.ALL), [], 1, 0.0)
    with pytest.raises(ValueError, match="root"):
        draft.grow(4, 0.0)
    draft.extend([1])
    for call, cause in [
        (lambda: draft.extend([50]), "vocabulary"),
        (lambda: draft.begin([np.zeros(3, np.int32)]), "noise"),
        (lambda: draft.observe([1], [-1], [1], 2, *ranking((1, 1.0))), "path"),
        (lambda: draft.observe([1], [-1], [0], 2, *ranking((50, 1.0))), "vocabulary"),
        (lambda: draft.observe([1, 2], [-1, 0], [0], 2, *ranking((1, 1.0))), "ranking"),
        (lambda: draft.expand(4, 0.0, [0.1], 3, False, -1), "price"),
        (lambda: draft.add_rankings(*ranking((1, 1.0)), Source.HEADS), "one ranking"),
        (lambda: draft.observe_prompt(2, *ranking((1, 1.0))), "outside"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
