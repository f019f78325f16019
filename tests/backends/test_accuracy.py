"""The native model against transformers in float32."""

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support.models import LLAMA3_ROPE, REAL_MODEL, load, logits_of, write_model

from forerun.chat.request import ChatRequest
from forerun.prompts import built_in, read_prompts


def reference(model, tokens):
    with torch.no_grad():
        return transformers.LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[
            0
        ]


def divergence(expected, logits):
    expected, found = expected.log_softmax(-1), torch.from_numpy(logits).log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": np.float32},
        {"dtype": np.float16, "shards": 3},
        {"dtype": ml_dtypes.bfloat16, "tie_word_embeddings": True},
        {"num_key_value_heads": 6, "head_dim": 80},
        {"num_key_value_heads": 1, "num_attention_heads": 36},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {
            "edit": lambda tensors: tensors.update(
                {name: value.astype(np.float32) for name, value in tensors.items() if "k_proj" in name}
            )
        },
        {"intermediate_size": 30_001, "num_hidden_layers": 1},  # several slabs
    ],
    ids=lambda variant: "-".join(variant),
)
def test_tiny_models(tmp_path, variant):
    folder = write_model(tmp_path / "model", **variant)
    tokens = np.random.default_rng(0).integers(261, size=100).tolist()
    expected = reference(folder, tokens)
    np.testing.assert_allclose(logits_of(load(folder, "none").backend, tokens), expected, atol=1e-4)
    assert divergence(expected, logits_of(load(folder, "q8").backend, tokens)) < 0.002
    assert divergence(expected, logits_of(load(folder, "q4").backend, tokens)) < 0.08


def test_the_real_model():
    exact = load(REAL_MODEL, "none")
    messages = [{"role": "user", "content": " ".join(prompt.text for prompt in read_prompts(built_in("bench")))}]
    tokens = exact.encode(ChatRequest(messages))
    original = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    assert tokens == original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = reference(REAL_MODEL, tokens)
    np.testing.assert_allclose(logits_of(exact.backend, tokens), expected, atol=2e-3)
    assert divergence(expected, logits_of(load(REAL_MODEL, "q8").backend, tokens)) < 0.004
    assert divergence(expected, logits_of(load(REAL_MODEL, "q4").backend, tokens)) < 0.22
