"""Published drafters at work: what they gain, and that they change nothing else."""

import json
import logging

import pytest
from support.assistant import Assistant, gemma4
from support.blocks import LAYOUTS, Block
from support.families import saved, tiny_model
from support.knowing import copying_block, counting, counting_assistant, markov_block

from forerun import LLM, ModelError
from forerun.core.scheduler import Scheduler

PROMPT = list(range(10, 30))
LONG = {"max_tokens": 200, "ignore_eos": True}


def knowing(folder, kind, family="qwen3"):
    """A model's folder, and its drafter's."""
    target = counting("gemma4_text" if kind == "assistant" else family)
    drafter = counting_assistant(target) if kind == "assistant" else copying_block(target, kind)
    return saved(target, folder / "model"), drafter.saved(folder / "drafter")


def network_in(llm):
    return llm._runner._tenants.usual_network.network


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        *((kind, "qwen3") for kind in ("dflash", "dspark", "dflash2", "assistant")),
        *(("dspark", family) for family in ("qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")),
    ],
)
@pytest.mark.parametrize("option", ["heads", "draft_model"])
def test_one_that_knows_the_answer_gives_six_tokens_a_step_at_eight_nodes(tmp_path, caplog, kind, family, option):
    model, drafter = knowing(tmp_path, kind, family)
    alone = LLM(model, tree_nodes=8, threads=1).generate(PROMPT, **LONG)
    output = LLM(model, tree_nodes=8, threads=1, **{option: drafter}).generate(PROMPT, **LONG)
    assert output.token_ids == alone.token_ids == list(range(30, 230))
    assert (output.stats.tokens_per_step >= 6, alone.stats.tokens_per_step < 1.5, caplog.text) == (True, True, "")


def test_it_drafts_the_seeded_sample_at_every_level(tmp_path):
    """Each token is a toss between two, so a drafter that knew only the chances would give under three a step."""
    model = saved(target := counting(steps=(1, 2)), tmp_path / "model")
    llm = LLM(model, heads=markov_block(target).saved(tmp_path / "drafter"), tree_nodes=8, threads=1)
    options = {"max_tokens": 130, "temperature": 2, "top_k": 2, "ignore_eos": True}
    outputs = [llm.generate(PROMPT, seed=seed, **options) for seed in (1, 2)]
    assert (
        outputs[0].token_ids == llm.generate(PROMPT, seed=1, draft=False, **options).token_ids != outputs[1].token_ids
    )
    assert outputs[0].stats.tokens_per_step >= 6


@pytest.mark.parametrize("kind", ["dspark", "assistant"])
def test_it_knows_the_answer_in_a_batch_after_a_reused_prefix_and_after_preemption(tmp_path, monkeypatch, kind):
    (model, drafter), preempted = knowing(tmp_path, kind), []
    llm = LLM(model, heads=drafter, drafter=kind, tree_nodes=8, threads=1)
    llm.generate(list(range(10, 90)), 1)
    again = llm.generate(list(range(10, 92)), 9)  # its first block reads the states of the reused part
    assert (again.stats.cached_tokens > 70, again.stats.steps <= 2) == (True, True)

    def admit(scheduler, admit=Scheduler.admit):
        if (slots := scheduler.slots) and len(slots[-1].request.answer) > 30 * (1 + len(preempted)):
            preempted.append(scheduler._preempt(slots[-1], keep=len(preempted) % 2))
        admit(scheduler)

    monkeypatch.setattr(Scheduler, "admit", admit)
    outputs = llm.generate_batch([list(range(start, start + 20)) for start in (0, 7, 40)], 150, ignore_eos=True)
    assert [output.token_ids for output in outputs] == [list(range(at + 20, at + 170)) for at in (0, 7, 40)]
    assert len(preempted) >= 3
    assert max(output.stats.steps for output in outputs) <= 22 + len(preempted)  # seven a step, and one step to resume


def random_pair(folder, name):
    target = gemma4() if name == "assistant" else tiny_model("qwen3_5_moe_text" if name == "DSpark" else "qwen3")
    drafter = Assistant(target) if name == "assistant" else Block(target, **LAYOUTS[name], outputs=(0, 1))
    return saved(target, folder / "model"), drafter.saved(folder / "drafter")


@pytest.mark.parametrize("name", ["DFlash with windows", "DSpark", "DFlash2", "assistant"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 5}], ids=["greedy", "seeded"])
def test_logits_keep_their_bits_alone_in_a_batch_and_up_to_the_contexts_end(tmp_path, name, sampling):
    model, drafter = random_pair(tmp_path, name)
    prompts, options = (
        ["a", "Once upon a time, " * 6, "xy" * 145],
        {"max_tokens": 50, "logprobs": 2, "ignore_eos": True},
    )

    def answers(outputs):
        return [(output.token_ids, output.logprobs) for output in outputs]

    expected = answers(LLM(model, drafter="none", threads=1).generate_batch(prompts, **options, **sampling))
    for nodes, threads in (None, 1), (9, 2):
        llm = LLM(model, heads=drafter, tree_nodes=nodes, threads=threads)
        assert answers(llm.generate_batch(prompts, **options, **sampling)) == expected
        assert answers([llm.generate(prompts[0], **options, **sampling)]) == expected[:1]


@pytest.mark.parametrize("name", ["DSpark", "assistant"])
def test_schemas_and_thinking_give_the_same_answers(tmp_path, name):
    model, drafter = random_pair(tmp_path, name)
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(template + "{% if enable_thinking is not false %}<think>{% endif %}")
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}, "n": {"enum": [10, 250]}}}
    schema |= {"required": ["sure", "n"], "additionalProperties": False}
    options = {"response_format": schema, "think": True, "thinking_budget": 12, "max_tokens": 200}
    plain, drafted = (
        LLM(model, threads=1, **settings).generate([{"role": "user", "content": "hi"}], **options)
        for settings in ({"drafter": "none"}, {"heads": drafter, "tree_nodes": 8})
    )
    assert drafted.token_ids == plain.token_ids
    assert (json.loads(drafted.text).keys(), bool(drafted.reasoning)) == ({"sure", "n"}, True)


def test_a_block_shrinks_to_the_slots_that_trees_reach_and_grows_again(tmp_path):
    model, drafter = knowing(tmp_path, "dspark")
    llm = LLM(model, heads=drafter, drafter="dspark", tree_nodes=8, threads=1)
    llm._runner.engine.budget.least_nodes = 4
    llm.generate(PROMPT, **LONG)
    short, llm._runner.engine.budget.least_nodes = network_in(llm).slots, 8
    llm.generate(PROMPT, **LONG)
    assert (short, network_in(llm).slots) == (3, 7)


def test_one_that_is_nearly_always_wrong_is_named_once(tmp_path, caplog):
    model = saved(target := counting(), tmp_path / "model")
    llm = LLM(model, heads=Block(target, "dflash", outputs=(0,)).saved(tmp_path / "other"), tree_nodes=4, threads=1)
    with caplog.at_level(logging.WARNING, "forerun"):
        llm.generate_batch([PROMPT, PROMPT[1:]], **LONG)
    [message] = caplog.messages
    assert "other' ranked the right token in only" in message


def test_its_cache_counts_against_the_limit(tmp_path):
    model, drafter = random_pair(tmp_path, "DFlash")  # its cache is as large as the model's
    contexts = [LLM(model, cache_gb=8e-5, heads=heads).max_context for heads in (False, drafter)]
    assert [context + 64 for context in contexts] == [312, 156]


def test_its_weights_must_fit_beside_the_models(tmp_path, monkeypatch):
    model, drafter = random_pair(tmp_path, "DFlash")
    resident = LLM(model)._model.backend.bytes_read()
    monkeypatch.setattr("forerun.backends.native.room.memory_bytes", lambda: 2e8 + 1.2 * resident)
    assert LLM(model).generate("a", 2).token_ids
    with pytest.raises(ModelError, match="with its drafter, the model needs"):
        LLM(model, heads=drafter)
