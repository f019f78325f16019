"""Every system, compiler and instruction set gives what GCC's build gave on x86-64 Linux."""

import hashlib

import pytest
from support.models import REAL_MODEL, load, logits_of
from support.servers import user

from forerun import LLM, _native

TINY_DIGESTS = {"none": "e421d09ac3e2d42e", "q8": "11f36c3f4b547a33", "q4": "07a71602fc8dfd12"}


def digest(logits):
    return hashlib.sha256((logits + 0.0).tobytes()).hexdigest()[:16]  # the sum turns -0 into 0


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("quant", TINY_DIGESTS)
def test_the_logits_of_a_random_model(tiny, monkeypatch, isa, quant):
    monkeypatch.setenv("FORERUN_ISA", isa)
    assert digest(logits_of(load(tiny, quant, threads=3, backend="native").backend, range(200))) == TINY_DIGESTS[quant]


def test_the_logits_and_answers_of_a_real_model():
    model = load(REAL_MODEL, "q8")
    assert digest(logits_of(model.backend, model.encode("The capital of France is"))) == "da41c8649df134f5"
    with LLM(REAL_MODEL, quant="q8", tree_nodes=4) as llm:
        greedy = llm.generate(user("What is the capital of France?"), 12)
        seeded = llm.generate(user("Write a poem."), 12, temperature=1.2, seed=3)
    assert greedy.text == "The capital of France is Paris."
    assert greedy.stats.tokens_per_step > 1
    assert seeded.token_ids == [20314, 260, 689, 526, 4482, 1238, 198, 17440, 1642, 5002, 350, 711]
