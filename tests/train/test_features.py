from itertools import islice
from time import monotonic

import numpy as np
import pytest
from support.heads import states_of
from support.models import load, logits_of

from forerun import InputError
from forerun.train.collect import collect, tasks_of
from forerun.train.examples import Example
from forerun.train.features import Examples, FeatureStore, PassageShard, Use

OPENING = list(range(20))


def examples(count):
    """The first is finished, and longer than a chunk of a prompt."""
    tokens = [np.array([*OPENING, 30 + index, *range(index or 100)], np.int32) for index in range(count)]
    return [Example(text, len(text) if index else 50) for index, text in enumerate(tokens)]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_features_are_the_models_own_at_every_position(tiny, tmp_path, backend):
    model, store, given = load(tiny, threads=1, backend=backend), FeatureStore(tmp_path, {}), examples(40)
    collect(model, islice(tasks_of(given, again=True), 45), store, "training", max_tokens=9)
    nodes = Examples.joined([shard.nodes() for shard in store.shards("training")])
    passages = [nodes.where(nodes.texts == number) for number in range(45)]
    assert sum(len(passage.tokens) for passage in passages) == len(nodes.tokens)
    for number, (passage, example) in enumerate(zip(passages, given + given[1:], strict=False)):
        text = [0, *passage.tokens[1:].tolist()]
        assert text[: len(example.tokens)] == example.tokens.tolist()[: len(text)]
        assert passage.parents.tolist() == list(range(-1, len(text) - 1))
        context = len(OPENING) + 1 if number < 40 else len(example.tokens)
        uses = [Use.CONTEXT] * context + [Use.PROMPT] * (example.answer_start - context) + [Use.ANSWER] * len(text)
        assert passage.uses.tolist() == uses[: len(text)]
        states = states_of(model.backend, text)
        np.testing.assert_allclose(passage.states, states / np.sqrt((states**2).mean(1, keepdims=True)), atol=3e-3)
        assert passage.top_tokens[:, 0].tolist() == logits_of(model.backend, text).argmax(1).tolist()
    assert len(passages[0].tokens) == len(given[0].tokens)
    assert all(passages[n].tokens[1:].tolist() != passages[n + 39].tokens[1:].tolist() for n in range(1, 6))


def test_processes_share_the_jobs_and_skip_those_done():
    def numbers(**options):
        return [job.number for job in islice(tasks_of(examples(5), **options), 4)]

    assert numbers(again=False, share=(1, 2)) == [1, 3]
    assert numbers(again=True, share=(0, 2), skipped={2}) == [0, 4, 6, 8]


def test_collecting_ends_at_its_size_or_its_deadline(tiny, tmp_path):
    model, store = load(tiny, "q8", 1), FeatureStore(tmp_path, {})
    collect(model, tasks_of(examples(3), again=True), store, "training", max_tokens=5, train_tokens=600)
    assert 600 <= sum(shard.train_tokens for shard in store.shards("training")) < 900
    collect(model, tasks_of(examples(3), again=True), store, "held-out", max_tokens=200, deadline=monotonic())
    assert 0 < sum(shard.train_tokens for shard in store.shards("held-out")) < 200


def test_features_of_another_origin_or_damaged_are_refused(tmp_path):
    FeatureStore(tmp_path, {"model": "a"})
    with pytest.raises(InputError, match="differ in their model"):
        FeatureStore(tmp_path, {"model": "b"})
    (tmp_path / "shard").write_bytes(b"junk")
    with pytest.raises(InputError, match="is damaged"):
        PassageShard(tmp_path / "shard")
