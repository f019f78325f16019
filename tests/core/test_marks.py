"""Prefix caching and preemption over a recurrent state, which resumes only where it was kept."""

import random

import pytest
from support.fakes import FakeBackend, ScriptedDrafter, new_engine, new_request, run_all

from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget

END = 12  # of a message. The fake model never says it
SYSTEM = [1] * 100 + [END]


class RecurrentBackend(FakeBackend):
    state_bytes, forgets = 100 * FakeBackend.token_bytes, True

    def fork(self, cache, length):
        assert length == len(cache.tokens)
        return super().fork(cache, length)


def engine_with(capacity=10_000, drafter=None, **limits):
    return new_engine(RecurrentBackend(), drafter, FixedBudget(4 if drafter else 1), prefix_tokens=capacity, **limits)


def answer(engine, prompt, **options):
    return run_all(engine, [new_request(prompt, **{"max_tokens": 10, "stop_ids": {END}} | options)])[0]


def test_a_prompt_resumes_after_the_system_prompt_the_last_message_or_the_answer():
    engine, asked = engine_with(), [*SYSTEM, *[2] * 30, END]
    first = answer(engine, [*asked, 5, 6, 7])
    assert answer(engine, [*first.tokens, 4]).stats.cached_tokens == len(first.tokens) - 1
    assert answer(engine, [*asked, 5, 9, 9]).stats.cached_tokens == len(asked) - 1
    assert answer(engine, [*SYSTEM, 3, 3]).stats.cached_tokens == len(SYSTEM) - 1
    assert answer(engine, [*asked, 5, 6, 7], tenant="other").stats.cached_tokens == 0


def test_a_place_where_prompts_part_is_learned():
    engine = engine_with()
    assert [answer(engine, [1] * 90 + [rest] * 60).stats.cached_tokens for rest in (2, 3, 4)] == [0, 0, 89]


def test_the_last_prompt_is_kept_beside_its_answer_whatever_the_capacity():
    engine, asked = engine_with(1), [*SYSTEM, *[2] * 30, END]
    answer(engine, [*asked, 5, 6, 7])
    assert answer(engine, [*asked, 9]).stats.cached_tokens == len(asked) - 1


def test_choices_of_one_prompt_compute_it_about_once():
    engine, prompt = engine_with(), [*SYSTEM, *[2] * 250, END, 5]
    run_all(engine, [new_request(prompt, max_tokens=1, stop_ids={END}) for _ in range(8)])
    assert sum(map(sum, engine.backend.passes)) < 2 * len(prompt)


def test_states_count_against_the_memory():
    engine = engine_with(0, cache_tokens=9 * 64)
    engine.scheduler.submit(*(new_request([number] * 5, max_tokens=20) for number in range(6)))
    assert len(engine.step()) == 3  # a page of tokens and two of state each


@pytest.mark.parametrize("seed", range(8))
def test_reuse_and_preemption_change_no_token(seed):
    rng, sampling, texts = random.Random(seed), SamplingParams(temperature=1, seed=seed), [SYSTEM]
    scripts, requests = {}, []
    engine = engine_with(900, ScriptedDrafter(scripts, 0.7), cache_tokens=900, max_batch=rng.choice([1, 4]))
    while len(requests) < 16 or engine.scheduler.busy:
        if len(requests) < 16 and rng.random() < 0.03:
            prompt = rng.choice(texts)[: rng.randrange(90, 200)] + rng.choices(range(13), k=rng.choice([0, 3, 40]))
            options = {"max_tokens": rng.choice([3, None]), "stop_ids": {END}, "tenant": rng.choice("aab")}
            texts.append(answer(engine_with(0), prompt, sampling=sampling, **options).tokens)
            scripts[tuple(prompt)] = texts[-1]
            requests.append(new_request(prompt, sampling, **options))
            engine.scheduler.submit(requests[-1])
        engine.scheduler.admit()
        assert engine.scheduler.running_tokens + engine.scheduler.kept_tokens <= 900
        engine.step()
    assert [(request.tokens, request.error) for request in requests] == [(text, None) for text in texts[1:]]
    assert any(request.stats.cached_tokens for request in requests)
