import subprocess
import sys

import numpy as np
import pytest
from support.fakes import new_engine, run_all
from support.heads import (
    DESIGNS,
    SPRIG,
    assert_ranks,
    label,
    network_of,
    probabilities_in_training,
    random_heads,
    save_heads,
    sprig_for,
)
from support.models import load

from forerun import LLM
from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget
from forerun.core.gate import Gate
from forerun.core.request import Request
from forerun.core.sampling import Sampler
from forerun.core.tree import Source
from forerun.drafting.auto import AutoDrafter, Use
from forerun.drafting.drafter import Sources, TenantsDrafter
from forerun.drafting.rounds import Rounds
from forerun.heads.design import Design


def drafter_with(network, kind=AutoDrafter, uses=Use.NOISE):
    sources = Sources(kind(261, uses), Rounds(network, Gate(always_open=True)))
    return TenantsDrafter(lambda request: sources, sources.drafter)


def loaded(tiny, tmp_path, design, quant="none", edit=lambda head: None):
    model = load(tiny, quant, 1)
    edit((objective := random_heads(model.checkpoint, design)).head)
    return (
        model.backend,
        objective,
        network_of(model.backend, save_heads(tmp_path / "heads", model.checkpoint, objective)),
    )


def request_for(backend, prompt, max_tokens=40):
    return Request(
        prompt,
        Sampler(SamplingParams(), prompt, backend.vocab_size),
        max_context=backend.max_context,
        max_tokens=max_tokens,
    )


@pytest.mark.parametrize("design", [SPRIG, Design("clover"), Design("clover2")], ids=label)
def test_decoding_aligns_positions_as_training_does(tiny, tmp_path, design):
    """Through chunked prompts, accepted and rejected guesses, a batch, and a reused prefix."""
    backend, objective, network = loaded(tiny, tmp_path, design)
    prompts = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (200, 1, 97)]

    def plainly(prompt):
        return run_all(new_engine(backend, None, FixedBudget(1)), [request_for(backend, prompt)])[0].tokens

    later = [[*plainly(prompts[0]), 1, 2], [*prompts[2][:70], 3]]
    script, said, rank = {tuple(prompt): plainly(prompt) for prompt in prompts + later}, [], network.rank

    class RightForAWhile(AutoDrafter):
        def propose(self, requests, nodes, floor):
            trees = super().propose(requests, nodes, floor)
            for request, tree in zip(requests, trees, strict=True):
                parent, known = 0, len(request.tokens)
                for token in script[tuple(request.tokens[: request.prompt_length])][known : known + known % 4]:
                    tree.add(token, parent, 0.01, Source.COPIED)
                    parent = len(tree) - 1
            return trees

    def watched(queries):
        top = rank(queries)
        if queries[0].parents == [-1]:
            said.extend(zip([list(query.request.tokens) for query in queries], *top, strict=True))
        return top

    network.rank = watched
    engine = new_engine(backend, drafter_with(network, RightForAWhile), FixedBudget(5), prefix_tokens=1000)
    requests = [r for wave in (prompts, later) for r in run_all(engine, [request_for(backend, p) for p in wave])]

    assert [request.tokens for request in requests] == list(script.values())
    assert [request.stats.cached_tokens for request in requests] == [0, 0, 0, 238, 69]
    assert all(1.3 < request.stats.tokens_per_step < 4 for request in requests)
    assert len(said) == sum(request.stats.steps for request in requests)
    for text, *top in said:
        assert_ranks(*top, probabilities_in_training(objective, backend, text))


@pytest.mark.parametrize("design", DESIGNS, ids=label)
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "auto"])
def test_tokens_are_those_of_plain_decoding(tiny, tmp_path, design, alone):
    checkpoint = load(tiny, "q8", 1).checkpoint
    save_heads(tmp_path / "heads", checkpoint, random_heads(checkpoint, design))
    prompts = ["abcabcabc" * 12, "x", "Once upon a time"]
    for nodes, options in (None, {}), (9, {"temperature": 0.8, "seed": 3}), (2, {}):
        llm = LLM(tiny, "q8", design.architecture if alone else "auto", nodes, 1, heads=tmp_path / "heads")
        plain = LLM(tiny, drafter="none", threads=1).generate_batch(prompts, max_tokens=40, **options)
        for _ in range(2):  # the second time from the cache
            drafted = llm.generate_batch(prompts, max_tokens=40, **options)
            assert [output.token_ids for output in drafted] == [output.token_ids for output in plain]
            assert nodes is None or all(output.stats.drafted_tokens for output in drafted)


def test_a_tree_holds_the_likeliest_paths_of_the_heads(tiny, tmp_path):
    def sharpen(head):  # sure enough of themselves to make a deep tree
        for level in range(3):
            head[f"heads.{level}.norm.weight"].data *= 8

    backend, objective, network = loaded(tiny, tmp_path, Design("clover2"), edit=sharpen)
    drafter = drafter_with(network)
    engine, requests = new_engine(backend, drafter, FixedBudget(1)), [request_for(backend, [5, 6, n]) for n in range(4)]
    engine.scheduler.submit(*requests)
    engine.step()
    depths = set()
    for request, tree in zip(requests, FixedBudget(10).draft(drafter, requests, False), strict=True):
        paths = [[]]
        for parent, token, reach in list(zip(tree.parents, tree.tokens, tree.reach, strict=True))[1:]:
            chance = probabilities_in_training(objective, backend, request.tokens, paths[parent])[token]
            assert reach == pytest.approx(tree.reach[parent] * chance, rel=0.01)
            paths.append([*paths[parent], token])
        depths |= set(map(len, paths))
        assert set(tree.sources[1:]) == {Source.HEADS}
    assert depths == {0, 1, 2, 3}


def test_heads_that_were_left_out_do_not_catch_up_on_everything(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.drafting.networks.head._BACKLOG", 64)
    backend, _, network = loaded(tiny, tmp_path, Design("clover"), "q8")
    drafter = drafter_with(network)
    engine, request = new_engine(backend, drafter, FixedBudget(1)), request_for(backend, [1, 2, 3], 200)
    engine.scheduler.submit(request)
    for _ in range(100):
        engine.step()
    assert len(FixedBudget(4).draft(drafter, [request], False)[0]) == 4
    assert drafter.snapshot(request).positions == list(range(38, 102))


def test_a_prompt_is_not_finished_for_heads_without_attention(tiny, tmp_path, monkeypatch):
    llm, results = LLM(tiny, heads=sprig_for(tiny, tmp_path / "heads")), []
    forward = llm._model.backend.forward
    monkeypatch.setattr(llm._model.backend, "forward", lambda work: results.append(forward(work)) or results[-1])
    llm.generate("x" * 200, 1)
    assert sum(len(result.states.values) for result in results) == 1


def test_heads_run_where_pytorch_cannot_be_imported(tiny, tmp_path):
    checkpoint = load(tiny, "q8", 1).checkpoint
    save_heads(tmp_path / "heads", checkpoint, random_heads(checkpoint, Design("clover2")))
    program = "import sys; sys.modules['torch'] = None; from forerun.cli import main; sys.exit(main())"

    def forerun(*arguments):
        return subprocess.run(
            [sys.executable, "-c", program, *arguments, "--model", tiny], capture_output=True, text=True
        )

    done = forerun("run", "hi", "--drafter", "clover2", "--heads", tmp_path / "heads", "--max-tokens", "9", "--explain")
    assert (done.returncode, "heads: " in done.stderr) == (0, True)
    done = forerun("train", "--prompts", tiny / "config.json", "--out", tmp_path / "out")
    assert done.stderr == "forerun: training needs torch: install Forerun's extra 'train'\n"


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "auto"])
def test_a_pass_that_fails_for_one_request_leaves_the_others_their_answers(tiny, tmp_path, monkeypatch, alone):
    backend, _, network = loaded(tiny, tmp_path, Design("clover2"), "q8")
    drafter = drafter_with(network, uses=Use.NOISE if alone else Use.ALL)
    prompts, forward = ([1, 2], [3] * 200, [4, 5]), backend.forward
    expected = run_all(new_engine(backend, None, FixedBudget(1)), [request_for(backend, p) for p in prompts])
    *sound, doomed = requests = [request_for(backend, prompt) for prompt in prompts]

    def failing(work):
        if doomed.answer and any(feed.sampler is doomed.sampler for feed in work.feeds):
            assert len(work.feeds) in (1, 3)  # a tree and a chunk of a prompt were beside it
            raise MemoryError
        return forward(work)

    monkeypatch.setattr(backend, "forward", failing)
    run_all(new_engine(backend, drafter, FixedBudget(4)), requests)
    assert type(doomed.error) is MemoryError
    assert [(request.tokens, request.error) for request in sound] == [(one.tokens, None) for one in expected[:2]]
