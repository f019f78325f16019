"""Who gets a pass's rows, memory limits, and failures that spare the others."""

import random

import pytest
from support.fakes import FakeBackend, ScriptedDrafter, new_request, run_all

from forerun.core.budget import FixedBudget
from forerun.core.engine import Engine
from forerun.core.prefixes import PrefixCache
from forerun.core.sampling import Sampling


def plain_engine(backend=None):
    return Engine(backend or FakeBackend(), None, FixedBudget(1))


@pytest.mark.parametrize("seed", range(6))
def test_a_short_memory_sets_requests_aside_and_changes_no_token(seed):
    rng = random.Random(seed)
    prompts = [[seed] * rng.randrange(1, 40) + rng.choices(range(12), k=9) for _ in range(6)]

    def requests():
        return [new_request(prompt, Sampling(temperature=1, seed=seed), max_tokens=300) for prompt in prompts]

    expected = [request.tokens for request in run_all(plain_engine(), requests())]
    engine = Engine(
        FakeBackend(), ScriptedDrafter(dict(zip(map(tuple, prompts), expected, strict=True)), 0.7), FixedBudget(4)
    )
    scheduler, set_aside = engine.scheduler, 0
    scheduler.cache_tokens, scheduler.prefixes = 600, PrefixCache(600)
    engine.submit(*(crowded := requests()))
    while engine.busy:
        scheduler.admit()
        assert scheduler.held_tokens + scheduler.prefixes.tokens <= 600
        set_aside += any(request.answer for request in scheduler.waiting)
        engine.step()
    assert [request.tokens for request in crowded] == expected
    assert set_aside
    assert not engine.drafter.known


def test_a_short_prompt_overtakes_a_long_one_without_starving_it():
    engine = plain_engine()
    engine.submit(long := new_request([1] * 390, max_tokens=1))
    engine.step()
    engine.submit(short := new_request([2] * 30, max_tokens=1))
    engine.step()
    assert (short.finish_reason, long.finish_reason) == ("length", None)
    for _ in range(10):
        engine.submit(new_request([3] * 72, max_tokens=1), new_request([4] * 72, max_tokens=1))
        engine.step()
    assert long.finish_reason == "length"


def test_a_prompt_takes_fewer_rows_while_answers_wait_for_the_pass():
    engine = plain_engine()
    engine.scheduler.rows_beside_answers = 20
    run_all(engine, [new_request([1], max_tokens=3), new_request([2] * 300, max_tokens=1)])
    assert engine.backend.passes == [[1, 95], [1, 20], [1, 20], [96], [69]]


class Poisonable(FakeBackend):
    def forward(self, feeds):
        if any(len(feed.cache.tokens) > 8 and feed.cache.tokens[0] == 7 for feed in feeds):
            raise MemoryError
        return super().forward(feeds)


@pytest.mark.parametrize("after", [0, 5])
def test_one_failing_request_harms_no_other(after):
    def stops_at(token):
        if len(in_its_text.answer) > after:
            raise ValueError

    [expected] = run_all(plain_engine(), [new_request([1, 2], max_tokens=30)])
    engine = plain_engine(Poisonable())
    engine.isolates = True
    in_its_text, in_the_pass = new_request([3], stops_at=stops_at), new_request([7])
    _, sound, _ = run_all(engine, [in_its_text, new_request([1, 2], max_tokens=30), in_the_pass])
    assert (sound.tokens, sound.error) == (expected.tokens, None)
    assert (type(in_its_text.error), type(in_the_pass.error)) == (ValueError, MemoryError)
