import random

import pytest
from support.fakes import FakeBackend, new_engine, new_request, run_all

from forerun.core.budget import FixedBudget


def engine_with(capacity):
    return new_engine(FakeBackend(), None, FixedBudget(1), prefix_tokens=capacity)


def answer(engine, prompt, tenant=None):
    return run_all(engine, [new_request(prompt, max_tokens=10, tenant=tenant)])[0]


@pytest.mark.parametrize("seed", range(5))
def test_reuse_changes_no_token_and_stays_within_its_capacity(seed):
    rng, engine, texts, cached = random.Random(seed), engine_with(600), [[1] * 30], 0
    for _ in range(25):
        prompt = rng.choice(texts)[: rng.randrange(1, 200)] + rng.choices(range(12), k=rng.choice([0, 3, 120]))
        if rng.random() < 0.3:  # one that is cancelled, in its prompt or its answer
            engine.scheduler.submit(dropped := new_request(prompt))
            for _ in range(rng.randrange(1, 4)):
                engine.step()
            dropped.cancel()
            engine.scheduler.sweep()
        request = answer(engine, prompt)
        assert request.tokens == answer(engine_with(0), prompt).tokens
        assert engine.scheduler.kept_tokens <= 600
        texts.append(request.tokens)
        cached += request.stats.cached_tokens
    assert cached > 300


def test_a_second_turn_computes_only_what_is_new_and_only_for_its_tenant():
    engine = engine_with(600)
    second = [*answer(engine, [3] * 100, "one").tokens, 4, 5]
    assert answer(engine, second, "other").stats.cached_tokens == 0
    engine.backend.passes.clear()
    assert answer(engine, second, "one").stats.cached_tokens == 108
    assert engine.backend.passes[0] == [4]
