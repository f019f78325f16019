import json

import pytest

from forerun import LLM
from forerun.core.costs import PassCosts
from forerun.runtime.cost_store import CostStore


def timed_store(timings=40, summary="2 threads"):
    store = CostStore("model", summary, PassCosts)
    for step in range(timings):
        store.costs.record(1, 100, 1 + step % 8, 0.01 * (1 + step % 8))
    return store


def test_costs_come_back_for_the_same_back_end_only():
    store = timed_store()
    store.save()
    assert CostStore("model", "2 threads", PassCosts).costs.shape == store.costs.shape != PassCosts().shape
    assert CostStore("model", "8 threads", PassCosts).costs.shape == PassCosts().shape


def test_a_few_timings_are_not_stored(home):
    timed_store(timings=3).save()
    assert not home.exists()


@pytest.mark.parametrize(
    "content",
    ["", "[0.1", "{}", "7", '"text"', "[0.1]", *(json.dumps([bad] * 18) for bad in (float("nan"), 1e9, None, "x", {}))],
)
def test_a_damaged_file_is_replaced(content):
    assert len(PassCosts().shape) == 18
    path = CostStore("model", "2 threads", PassCosts).path
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert CostStore("model", "2 threads", PassCosts).costs.shape == PassCosts().shape
    store = timed_store()
    store.save()
    assert json.loads(path.read_text()) == store.costs.shape


@pytest.mark.parametrize("learn", [True, False])
def test_an_llm_stores_its_costs_if_it_may(tiny, home, learn, monkeypatch):
    monkeypatch.setattr("forerun.runtime.cost_store._LEAST_TIMINGS", 1)
    with LLM(tiny, learn=learn) as llm:
        llm.generate("one two three", max_tokens=16)
    assert len(list(home.glob("costs/*.json"))) == learn
