"""Texts as long as the model and the machine can hold."""

import random

import numpy as np
import pytest
from support.families import reference, saved, tiny_model
from support.gguf_models import write_gguf
from support.models import load

from forerun import LLM
from forerun.config import EngineConfig
from forerun.runtime import build

SHORT = 160  # past so many tokens, all positions turn at another pace
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 4.0, 8.0]}
TOKENS = random.Random(0).choices(range(256), k=200)
OPTIONS = {"max_tokens": 30, "logprobs": 1, "logit_bias": {257: -100}}


@pytest.fixture(scope="module")
def phi():
    own = {"original_max_position_embeddings": SHORT, "partial_rotary_factor": 0.5, "sliding_window": None}
    return tiny_model("phi3", rope_scaling=LONGROPE, **own)


@pytest.mark.parametrize("length", [SHORT - 12, SHORT, SHORT + 1, 200])
def test_each_token_is_transformers_after_the_whole_text_before_it(tmp_path, phi, length):
    expected = TOKENS[:length]
    while len(expected) < length + OPTIONS["max_tokens"]:
        logits = reference(phi, expected)[-1]
        expected.append(int(np.argmax(logits - 100 * (np.arange(len(logits)) == 257))))
    folder = saved(phi, tmp_path / "model")
    plain = LLM(folder, quant="none", drafter="none").generate(TOKENS[:length], **OPTIONS)
    assert plain.token_ids == expected[length:]
    assert LLM(write_gguf(tmp_path / "m.gguf", phi)).generate(TOKENS[:length], **OPTIONS).token_ids == plain.token_ids
    drafted = LLM(folder, quant="none", draft_model=folder, tree_nodes=8).generate(TOKENS[:length], **OPTIONS)
    assert (drafted.logprobs, drafted.stats.steps < 25) == (plain.logprobs, True)


def test_a_prefix_serves_only_texts_of_its_own_pace(tmp_path, phi):
    folder, prompts = saved(phi, tmp_path / "model"), [TOKENS[:length] for length in (120, 200, 190, 125)]
    alone = [LLM(folder).generate(prompt, **OPTIONS).logprobs for prompt in prompts]
    assert [output.logprobs for output in LLM(folder).generate_batch(prompts, **OPTIONS)] == alone
    llm = LLM(folder)
    for prompt, expected, cached in zip(prompts, alone, [0, 0, 189, 119], strict=True):
        with LLM(folder, disk_cache_gb=1) as restarted:
            outputs = [one.generate(prompt, **OPTIONS) for one in (llm, restarted)]
        assert [(one.logprobs, one.stats.cached_tokens) for one in outputs] == [(expected, cached)] * 2


def test_a_servers_one_request_may_outgrow_the_default_cache_but_not_the_memory(tmp_path, monkeypatch):
    model = load(saved(tiny_model(max_position_embeddings=100_000), tmp_path / "model"))
    backend = model.backend
    monkeypatch.setattr("forerun.backends.native.cpu.memory_bytes", lambda: 4 * 5000 * backend.token_bytes)
    runner = build.Builder(EngineConfig()).build(backend, model.table_name, alone_gb=build.spare_gb(backend))
    assert runner.engine.scheduler.limits.cache_tokens == pytest.approx(5000, abs=1)
    assert runner.max_context == pytest.approx(15_000 - backend.bytes_read() / backend.token_bytes, abs=70)
