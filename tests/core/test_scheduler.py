"""Who gets a pass's rows, memory limits, and failures that spare the others."""

import random
from collections import Counter

import pytest
from support.fakes import CONTEXT, FakeBackend, ScriptedDrafter, new_engine, new_request, run_all

from forerun.config import SamplingParams
from forerun.core.budget import AdaptiveBudget, FixedBudget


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
    def forward(self, work):
        if any(len(feed.cache.tokens) > 8 and feed.cache.tokens[0] == 7 for feed in work.feeds):
            raise MemoryError
        return super().forward(work)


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


def running(engine):
    return Counter(slot.request.tenant for slot in engine.scheduler.slots)


@pytest.mark.parametrize("limits", [{"max_batch": 8}, {"cache_tokens": 1200}], ids=["slots", "memory"])
def test_a_tenant_that_fills_the_batch_makes_room_for_the_others(limits):
    engine = plain_engine(prefix_tokens=10_000, **limits)
    engine.scheduler.submit(*(greedy := [new_request([number] * 70, tenant="a") for number in range(12)]))
    for _ in range(9):
        engine.step()
    whole = running(engine)["a"]
    engine.scheduler.submit(*(new_request([number, 1] * 35, tenant="b") for number in range(12)))
    engine.step()
    assert 4 <= whole < 12
    assert min(running(engine)[tenant] for tenant in "ab") >= whole // 2 - 1
    run_all(engine, [])
    alone = run_all(plain_engine(), [new_request(request.tokens[:70]) for request in greedy])
    assert [request.tokens for request in greedy] == [request.tokens for request in alone]


def test_more_tenants_than_slots_take_turns():
    engine = plain_engine(max_batch=1, prefix_tokens=10_000)
    engine.scheduler.submit(long := new_request([1], tenant="a"), short := new_request([2], max_tokens=5, tenant="b"))
    while not short.finish_reason:
        engine.step()
    assert 256 <= len(long.answer) < 256 + 64 < CONTEXT


@pytest.mark.parametrize(("shares", "together"), [(True, 10), (False, 2)])
def test_pages_that_requests_share_count_once(shares, together):
    backend = FakeBackend()
    backend.shares_pages = shares
    engine, most = plain_engine(backend, cache_tokens=15 * 64, prefix_tokens=10_000), 0
    engine.scheduler.submit(*(new_request([3] * 330, max_tokens=20) for _ in range(12)))
    while engine.scheduler.busy:
        most = max(most, len(engine.step()))
        assert engine.scheduler.running_tokens + engine.scheduler.kept_tokens <= 15 * 64
    assert most == together  # five full pages, and a last one for each


@pytest.mark.parametrize("seed", range(12))
def test_mixed_tenants_get_their_own_answers_within_the_limits(seed):
    rng, cancelled, requests = random.Random(seed), set(), []
    limits = {"max_batch": rng.choice([1, 2, 5]), "cache_tokens": rng.choice([448, 900]), "prefix_tokens": 900}
    prompts = [[7] * rng.choice([1, 70, 140]) + rng.choices(range(12), k=rng.randrange(1, 40)) for _ in range(16)]
    sampling = SamplingParams(temperature=1, seed=seed)
    alone = {tuple(p): run_all(plain_engine(), [new_request(p, sampling)])[0].tokens for p in prompts}
    engine = new_engine(FakeBackend(), ScriptedDrafter(alone, 0.7), AdaptiveBudget(), paces_prompts=True, **limits)
    scheduler = engine.scheduler
    while prompts or scheduler.busy:
        if prompts and rng.random() < 0.1:
            options = {"max_tokens": rng.choice([3, 40, None]), "tenant": rng.choice("aaabc")}
            requests.append(new_request(prompts.pop(), sampling, **options))
            scheduler.submit(requests[-1])
        if requests and rng.random() < 0.01:
            cancelled.add(victim := rng.choice(requests))
            victim.cancel()
            scheduler.sweep()
        engine.step()
        assert len(scheduler.slots) <= limits["max_batch"]
        assert scheduler.running_tokens + scheduler.kept_tokens <= limits["cache_tokens"] + 64 * len(scheduler.slots)
    for place, request in enumerate(requests):
        assert request.tokens == alone[tuple(request.tokens[: request.prompt_length])][: len(request.tokens)]
        assert request.finish_reason == "length" or (request in cancelled and not request.error)
        assert not request.stats.cached_tokens or any(other.tenant == request.tenant for other in requests[:place])
    assert (scheduler.running_tokens, engine.drafter.known) == (0, set())


@pytest.mark.parametrize(("fixed", "per_row"), [(30, 10), (100, 1), (1, 10)], ids=["laptop", "gpu", "starved"])
def test_a_long_prompt_leaves_a_running_answer_a_quarter_of_its_speed_and_its_drafts(monkeypatch, fixed, per_row):
    class Timed(FakeBackend):
        max_context, now = 9000, 0

        def forward(self, work):
            self.now += fixed + sum(
                per_row * len(feed.tokens) * (1 + len(feed.cache.tokens) / 2000) for feed in work.feeds
            )
            return super().forward(work)

    def tokens_per_second(until):
        start, tokens = backend.now, len(answer.tokens)
        while not until():
            engine.step()
        return (len(answer.tokens) - tokens) / (backend.now - start)

    backend = Timed(memory=2)
    monkeypatch.setattr("forerun.core.engine.perf_counter", lambda: backend.now)
    [script] = run_all(plain_engine(backend), [new_request([1], max_context=2000)])
    drafter = ScriptedDrafter({(1,): script.tokens}, 1)
    engine = new_engine(backend, drafter, FixedBudget(3), paces_prompts=True)
    engine.scheduler.submit(answer := new_request([1], max_context=2000))
    alone = tokens_per_second(lambda: len(answer.tokens) > 60)
    engine.scheduler.submit(long := new_request([2] * 1500, max_context=2000, max_tokens=1))
    start = backend.now
    assert tokens_per_second(lambda: long.finish_reason) > alone / 4
    assert answer.stats.tokens_per_step == 3
    beside, start = backend.now - start, backend.now
    run_all(plain_engine(backend), [new_request([2] * 1500, max_context=2000, max_tokens=1)])
    assert beside < 2 * (backend.now - start)
