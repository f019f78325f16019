"""Who gets a pass's rows, memory limits, and failures that spare the others."""

import random

import pytest
from support.fakes import FakeBackend, ScriptedDrafter, new_engine, new_request, run_all

from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget


def plain_engine(backend=None, **limits):
    return new_engine(backend or FakeBackend(), None, FixedBudget(1), **limits)


@pytest.mark.parametrize("seed", range(6))
def test_a_short_memory_preempts_requests_and_changes_no_token(seed):
    rng = random.Random(seed)
    prompts = [[seed] * rng.randrange(1, 40) + rng.choices(range(12), k=9) for _ in range(6)]

    def requests():
        return [new_request(prompt, SamplingParams(temperature=1, seed=seed), max_tokens=300) for prompt in prompts]

    expected = [request.tokens for request in run_all(plain_engine(), requests())]
    engine = new_engine(
        FakeBackend(),
        ScriptedDrafter(dict(zip(map(tuple, prompts), expected, strict=True)), 0.7),
        FixedBudget(4),
        cache_tokens=600,
        prefix_tokens=600,
    )
    scheduler, preempted = engine.scheduler, 0
    engine.scheduler.submit(*(crowded := requests()))
    while engine.scheduler.busy:
        scheduler.admit()
        assert scheduler.running_tokens + scheduler.kept_tokens <= 600
        preempted += sum(bool(request.answer and not request.finish_reason) for request in crowded) > len(
            scheduler.slots
        )
        engine.step()
    assert [request.tokens for request in crowded] == expected
    assert preempted
    assert not engine.drafter.known


def test_a_short_prompt_overtakes_a_long_one_without_starving_it():
    engine = plain_engine()
    engine.scheduler.submit(long := new_request([1] * 390, max_tokens=1))
    engine.step()
    engine.scheduler.submit(short := new_request([2] * 30, max_tokens=1))
    engine.step()
    assert (short.finish_reason, long.finish_reason) == ("length", None)
    for _ in range(10):
        engine.scheduler.submit(new_request([3] * 72, max_tokens=1), new_request([4] * 72, max_tokens=1))
        engine.step()
    assert long.finish_reason == "length"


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
    in_its_text, in_the_pass = new_request([3], stops_at=stops_at), new_request([7])
    _, sound, _ = run_all(engine, [in_its_text, new_request([1, 2], max_tokens=30), in_the_pass])
    assert (sound.tokens, sound.error) == (expected.tokens, None)
    assert (type(in_its_text.error), type(in_the_pass.error)) == (ValueError, MemoryError)
