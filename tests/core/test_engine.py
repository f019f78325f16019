import random

import pytest
from support.fakes import CONTEXT, VOCABULARY, FakeBackend, ScriptedDrafter, new_engine, new_request, run_all

from forerun import InputError
from forerun.config import SamplingParams
from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.protocols import MAX_ROWS, PREFILL_ROWS
from forerun.core.tree import Source, Tree


def plain(prompt, sampling=None, **options):
    """Decoding with no engine at all."""
    backend, request = FakeBackend(), new_request(prompt, sampling, **options)
    while not request.finish_reason:
        request.advance(backend.logits(request.tokens))
    return request


def drafting(requests, skill, budget, **options):
    scripts = {tuple(request.tokens[: request.prompt_length]): request.tokens for request in requests}
    return new_engine(FakeBackend(), ScriptedDrafter(scripts, skill), budget, **options)


def random_case(rng):
    sampling = SamplingParams(
        temperature=rng.choice([0, 0.7, 2]),
        seed=rng.randrange(99),
        top_k=rng.choice([0, 3]),
        top_p=rng.choice([1, 0.8]),
        min_p=rng.choice([0, 0.2]),
        repetition_penalty=rng.choice([1, 1.5]),
        presence_penalty=rng.choice([0, 1]),
        frequency_penalty=rng.choice([0, 0.5]),
        logit_bias=rng.choice([None, {1: 2, 2: -100}]),
        logprobs=rng.choice([None, 2]),
    )
    prompt = rng.choices(range(VOCABULARY), k=rng.choice([1, 5, PREFILL_ROWS, 2 * PREFILL_ROWS + 1]))
    return prompt, sampling, {"max_tokens": rng.randint(1, 30), "stop_ids": rng.choice([(), (3,)])}


@pytest.mark.parametrize("skill", [0, 0.6, 1])
@pytest.mark.parametrize("seed", range(12))
def test_no_drafter_or_schedule_changes_an_answer(seed, skill):
    rng = random.Random(seed)
    cases = [random_case(rng) for _ in range(5)]
    expected = [plain(prompt, sampling, **options) for prompt, sampling, options in cases]
    budget = rng.choice([FixedBudget(2), FixedBudget(9), AdaptiveBudget()])
    engine = drafting(expected, skill, budget, max_batch=rng.choice([1, 3, 8]))
    requests = [new_request(prompt, sampling, **options) for prompt, sampling, options in cases]
    for request in requests:
        engine.scheduler.submit(request)
        for _ in range(rng.randrange(3)):
            engine.step()
    run_all(engine, [])

    for got, wanted in zip(requests, expected, strict=True):
        assert (got.tokens, got.finish_reason, got.logprobs) == (wanted.tokens, wanted.finish_reason, wanted.logprobs)
        assert got.stats.decoded_tokens + 1 == len(got.answer) == len(got.sources)
    assert not engine.drafter.known


@pytest.mark.parametrize(("skill", "steps"), [(1, 6), (0, 24)])
def test_steps_count_the_passes_after_the_prompt(skill, steps):
    expected = plain([1, 2], max_tokens=25)
    [request] = run_all(drafting([expected], skill, FixedBudget(4)), [new_request([1, 2], max_tokens=25)])
    assert request.stats.steps == steps
    assert request.stats.tokens_per_step == 24 / steps
    assert request.sources.count(Source.COPIED) == 24 - steps
    assert request.stats.decode_seconds > request.stats.model_seconds > 0


def test_nothing_follows_an_end_token_in_the_middle_of_an_accepted_run():
    endless = plain([4], max_tokens=40)
    end = next(token for at, token in enumerate(endless.answer) if at > 3 and token not in endless.answer[:at])
    [request] = run_all(drafting([endless], 1, FixedBudget(40)), [new_request([4], max_tokens=40, stop_ids={end})])
    assert request.answer == endless.answer[: endless.answer.index(end) + 1]
    assert (request.finish_reason, request.stats.steps, request.sources[-1]) == ("stop", 1, Source.COPIED)


def test_a_prompt_just_short_of_the_context_fills_it():
    prompt = [1] * (CONTEXT - 4)
    [request] = run_all(drafting([plain(prompt)], 1, FixedBudget(30)), [new_request(prompt, max_tokens=99)])
    assert (len(request.tokens), request.finish_reason, request.stats.steps) == (CONTEXT, "length", 1)


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 7])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_numbers(length):
    with pytest.raises(InputError, match=f"{length} tokens.*{CONTEXT}"):
        new_request([1] * length)


def test_a_long_prompt_does_not_stall_a_running_answer():
    engine = new_engine(FakeBackend(), None, AdaptiveBudget())
    run_all(engine, [new_request([1], max_tokens=9), new_request([2] * 300, max_tokens=1)])
    assert engine.backend.passes[:4] == [[1, PREFILL_ROWS - 1], [1, PREFILL_ROWS], [1, PREFILL_ROWS], [1, 13]]


def test_large_fixed_trees_wait_their_turn():
    expected = [plain([token], max_tokens=300) for token in range(5)]
    engine = drafting(expected, 1, FixedBudget(256))
    requests = run_all(engine, [new_request([token], max_tokens=300) for token in range(5)])
    assert [request.tokens for request in requests] == [request.tokens for request in expected]
    assert 512 < max(map(sum, engine.backend.passes)) <= MAX_ROWS


def test_cancelling_frees_a_request_and_spares_the_others():
    expected = [plain([token], max_tokens=20) for token in range(3)]
    engine = drafting(expected, 1, FixedBudget(3), max_batch=2)
    running, kept, waiting = requests = [new_request([token], max_tokens=20) for token in range(3)]
    for request in requests:
        engine.scheduler.submit(request)
    engine.step()
    engine.step()
    running.cancel()
    waiting.cancel()
    engine.scheduler.sweep()
    assert engine.drafter.known == {kept}
    run_all(engine, [])
    assert [request.finish_reason for request in requests] == ["cancelled", "length", "cancelled"]
    assert (len(running.answer), kept.tokens, waiting.answer) == (4, expected[1].tokens, [])


def test_an_interrupted_step_leaves_the_engine_usable():
    def interrupt(token):
        raise KeyboardInterrupt

    engine = new_engine(FakeBackend(), None, AdaptiveBudget())
    with pytest.raises(KeyboardInterrupt):
        run_all(engine, [new_request([1], stops_at=interrupt)])
    assert not engine.scheduler.busy
    assert run_all(engine, [new_request([1], max_tokens=5)])[0].tokens == plain([1], max_tokens=5).tokens


def test_a_tree_cut_to_its_first_levels_keeps_their_parents():
    tree = Tree([5, 6, 7, 8, 9, 10], [-1, 0, 1, 2, 0, 4], [1, 0.9, 0.8, 0.7, 0.1, 0.05], [0] * 6)
    assert (tree.within(3).tokens, tree.within(3).parents) == ([5, 6, 7, 9, 10], [-1, 0, 1, 0, 3])
    assert tree.within(1).tokens == [5]
