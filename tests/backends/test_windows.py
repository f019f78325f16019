"""Sliding layers let go of what lies behind their window, and prompts are reused all the same."""

import random

import numpy as np
import pytest
from support.families import native, saved, tiny_model
from support.models import chain, logits_of
from support.trees import assert_trees_equal_chains, committed

from forerun import LLM, InputError
from forerun.core.protocols import Pass

TOKENS = random.Random(0).choices(range(261), k=900)


@pytest.fixture(params=["gpt_oss", "mistral"], ids=["some layers slide", "all do"])
def folder(request, tmp_path):
    return saved(tiny_model(request.param, sliding_window=70, max_position_embeddings=4096), tmp_path / "model")


def test_a_window_holds_a_bounded_memory_and_every_fork_that_it_offers_is_right(folder):
    backend = native(folder)
    expected, cache = logits_of(backend, TOKENS), committed(backend, TOKENS[:800])
    sliding = cache.bytes - 13 * 64 * cache.token_bytes(sliding=False)
    assert sliding == 6 * 64 * cache.token_bytes(sliding=True)
    assert cache.bytes <= 13 * 64 * backend.token_bytes + backend.other_bytes(800)
    assert 500 < cache.earliest <= 800 - 256
    for length in cache.earliest, 576, 799:
        logits = backend.forward(Pass([chain(backend.fork(cache, length), TOKENS[length:])])).logits
        np.testing.assert_array_equal(logits, expected[length:])
    with pytest.raises(ValueError, match="no longer holds"):
        backend.fork(cache, cache.earliest - 1)
    assert_trees_equal_chains(backend, TOKENS[:440], backend)


def test_long_conversations_resume_after_the_system_prompt_and_the_last_message(folder):
    first = [{"role": "system", "content": "Be brief. " * 50}, {"role": "user", "content": "ab " * 200}]
    second = [*first, {"role": "assistant", "content": "Less."}, {"role": "user", "content": "Why?"}]
    other = [first[0], {"role": "user", "content": "Something else altogether"}]
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    llm, options = LLM(folder), {"max_tokens": 400, "logit_bias": {257: -100}}
    for messages, least in (first, 0), (second, 1100), (other, 500):
        output = llm.generate(messages, **options)
        assert output.token_ids == LLM(folder, drafter="none").generate(messages, **options).token_ids
        assert output.stats.cached_tokens >= least


def test_the_cache_counts_a_window_once(tmp_path):
    folder = saved(tiny_model("gpt_oss", max_position_embeddings=8192), tmp_path / "model")
    llm = LLM(folder, cache_gb=3000 * native(folder, "q8").token_bytes / 1e9)
    assert llm.generate("a" * 2400, 1).stats.prompt_tokens == 2400  # with every layer counted, 1,500 would fit
    with pytest.raises(InputError, match="context"):
        llm.generate("a" * 2700, 1)
