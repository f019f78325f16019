"""The logprobs of a prompt's own tokens, and requests that make no token, on each kind of cache."""

import pytest
import torch
from support.families import HYBRIDS, saved, tiny_model
from support.models import load

from forerun.chat.request import GenerationRequest
from forerun.config import EngineConfig
from forerun.runtime.build import Builder
from forerun.runtime.job import JobMaker

PROMPT = [token % 200 for token in range(0, 910, 7)]  # longer than one pass


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "native"), (min(HYBRIDS), "native"), ("llama", "torch"), ("mamba", "torch")]
)
def test_they_are_transformers_also_after_the_prompt_has_been_cached(tmp_path, family, backend):
    reference = tiny_model(family)
    model = load(saved(reference, tmp_path / "model"), "none" if backend == "native" else None, backend=backend)
    runner = Builder(EngineConfig(learn=False)).build(model.backend, model.table_name, prefix_gb=1)
    with torch.no_grad():
        expected = reference(torch.tensor([PROMPT])).logits[0].log_softmax(-1)

    def end(**details):
        request = GenerationRequest(prompts=[PROMPT], options={"max_tokens": 1, "logprobs": 0}, **details)
        return list(runner.events(JobMaker(model).jobs(request)))[-1]

    for _ in range(2):
        scored = end(scores_prompt=True, prompt_only=True)
        assert scored.output.token_ids == []
        wanted = expected[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
        assert [scores.logprob for scores in scored.prompt_logprobs] == pytest.approx(wanted, abs=2e-3)
    assert end().output.logprobs[0].logprob == pytest.approx(expected[-1].max().item(), abs=2e-3)
