import numpy as np
import pytest

from forerun import InputError, ModelError
from forerun.config import SamplingParams
from forerun.core.sampling import Sampler, gumbel_noise, logprobs_of, random_draws

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(SHARES).astype(np.float32) + 3


def picks(count, logits=LOGITS, prompt=(), **options):
    sampler = Sampler(SamplingParams(**options), prompt, len(logits))
    return [sampler.pick(np.array(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 2}, SHARES * [0, 1, 0, 1, 0]),
        ({"top_p": 0.7}, SHARES * [0, 1, 0, 1, 1]),
        ({"top_p": 0.01}, SHARES * [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, SHARES * [0, 1, 1, 1, 1]),
        ({"top_k": 3, "top_p": 0.7}, SHARES * [0, 1, 0, 1, 0]),  # the nucleus is of what top-k left
        ({"logit_bias": {1: -100, 0: np.log(4)}}, SHARES * [4, 0, 1, 1, 1]),
    ],
)
def test_samples_follow_the_truncated_distribution(options, weights):
    seen = np.bincount(picks(3000, **{"temperature": 1, "seed": 1} | options), minlength=5) / 3000
    np.testing.assert_allclose(seen, weights / weights.sum(), atol=0.03)
    assert not seen[weights == 0].any()


@pytest.mark.parametrize("spread", [0.5, 3, 12])
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 40}, {"top_p": 0.8}, {"min_p": 0.02}, {"top_k": 3, "top_p": 0.9}, {"top_k": 900, "top_p": 0.95}],
)
def test_leaving_out_the_hopeless_tokens_changes_no_pick(spread, options):
    rows = np.random.default_rng(0).normal(0, spread, (150, 1000)).astype(np.float32)
    sampler = Sampler(SamplingParams(temperature=1, seed=3, **options), (), 1000)
    for position, logits in enumerate(rows):
        order = np.argsort(-logits)[: options.get("top_k")]
        weights = np.exp(logits[order] - logits.max(), dtype=np.float64)
        above = (weights.cumsum() - weights) / weights.sum()
        kept = order[(above < options.get("top_p", 1)) & (weights >= options.get("min_p", 0))]
        keys = logits + gumbel_noise(random_draws(3, position, 1000))
        assert sampler.pick(logits) == kept[keys[kept].argmax()]


def test_the_seed_decides_the_text():
    assert picks(40, temperature=1, seed=-5) == picks(40, temperature=1, seed=-5) != picks(40, temperature=1, seed=5)
    assert picks(60, temperature=1) != picks(60, temperature=1)


def test_the_noise_of_a_seed_never_changes():
    np.testing.assert_allclose(gumbel_noise(random_draws(7, 3, 3)), [2.33344, 0.845212, 1.129133], rtol=1e-5)


def test_noise_seen_ahead_is_the_noise_that_is_used():
    sampler = Sampler(SamplingParams(temperature=1, seed=2), [], 5)
    foreseen = [int((LOGITS + gumbel_noise(draws)).argmax()) for draws in sampler.draws_ahead(20)]
    assert [sampler.pick(LOGITS) for _ in range(20)] == foreseen == picks(20, temperature=1, seed=2)


def test_penalties():
    assert picks(4, [3, 2.5, -1], presence_penalty=1) == [0, 1, 0, 0]
    assert picks(5, [3, 1.5, -9], frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert picks(1, [3, 2, 0], prompt=[0], presence_penalty=2, frequency_penalty=2) == [0]
    assert picks(2, [3, 2, 0], prompt=[0], repetition_penalty=2) == [1, 0]
    assert picks(1, [-1, -1.5], prompt=[0], repetition_penalty=2) == [1]


def test_logprobs_are_the_models_own():
    found = logprobs_of(LOGITS, 2, 2)
    assert found.logprob == pytest.approx(np.log(0.1), abs=1e-6)
    assert list(found.top) == [1, 3]
    assert logprobs_of(LOGITS, 2, 0).top == {}
    assert len(logprobs_of(LOGITS, 2, 20).top) == 5


def test_a_tiny_temperature_is_greedy():
    assert picks(3, temperature=1e-45) == [1, 1, 1]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        picks(1, [0, np.nan])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"seed": 2**64},
        {"seed": True},
        {"logprobs": 257},
        {"logit_bias": {5: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": [1]},
    ],
    ids=str,
)
def test_an_option_out_of_range_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        picks(1, **options)
