import subprocess
import sys

import numpy as np
import pytest
from support.fakes import new_engine, run_all
from support.heads import DESIGNS, label, probabilities_of, random_student, save_student
from support.models import load

from forerun import LLM
from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget
from forerun.core.request import Request
from forerun.core.sampling import Sampler
from forerun.core.tree import Source
from forerun.drafters.heads import HeadsDrafter
from forerun.heads.design import Design


def request_for(backend, prompt, max_tokens=40):
    return Request(
        prompt,
        Sampler(SamplingParams(), prompt, backend.vocab_size),
        max_context=backend.max_context,
        max_tokens=max_tokens,
    )


class Watched(HeadsDrafter):
    """Notes what the first head said at each step. Its trees are right for a while, so steps differ in length."""

    def __init__(self, backend, heads, script):
        super().__init__(backend.vocab_size, heads, alone=True)
        self.script, self.said = script, []

    def _start(self, requests):
        top = super()._start(requests)
        self.said += [(list(request.tokens), top.probabilities[row]) for row, request in enumerate(requests)]
        return top

    def refine(self, requests, nodes, floor, token_seconds=0):
        trees = super().refine(requests, nodes, floor)
        for request, tree in zip(requests, trees, strict=True):
            parent, known = 0, len(request.tokens)
            for token in self.script[tuple(request.tokens[: request.prompt_length])][known : known + known % 4]:
                tree.add(token, parent, 0.01, Source.COPIED)
                parent = len(tree) - 1
        return trees


@pytest.mark.parametrize("architecture", ["clover", "clover2"])
def test_decoding_aligns_positions_as_training_does(tiny, tmp_path, architecture):
    """Through chunked prompts, accepted and rejected guesses, a batch, and a reused prefix."""
    model = load(tiny, "none", 1)
    backend, student = model.backend, random_student(model.checkpoint, Design(architecture))
    heads = backend.load_heads(save_student(tmp_path / "heads", model.checkpoint, student))
    prompts = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (200, 1, 97)]

    def plainly(prompt):
        return run_all(new_engine(backend, None, FixedBudget(1)), [request_for(backend, prompt)])[0].tokens

    later = [[*plainly(prompts[0]), 1, 2], [*prompts[2][:70], 3]]
    script = {tuple(prompt): plainly(prompt) for prompt in prompts + later}
    drafter = Watched(backend, heads, script)
    engine = new_engine(backend, drafter, FixedBudget(5), prefix_tokens=1000)
    requests = [r for wave in (prompts, later) for r in run_all(engine, [request_for(backend, p) for p in wave])]

    assert [request.tokens for request in requests] == list(script.values())
    assert [request.stats.cached_tokens for request in requests] == [0, 0, 0, 238, 69]
    assert all(1.3 < request.stats.tokens_per_step < 4 for request in requests)
    for tokens, said in drafter.said:
        np.testing.assert_allclose(said, np.sort(probabilities_of(student, backend, tokens)[0, -1])[:-9:-1], rtol=3e-3)


@pytest.mark.parametrize("design", DESIGNS, ids=label)
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "auto"])
def test_tokens_are_those_of_plain_decoding(tiny, tmp_path, design, alone):
    checkpoint = load(tiny, "q8", 1).checkpoint
    save_student(tmp_path / "heads", checkpoint, random_student(checkpoint, design))
    prompts = ["abcabcabc" * 12, "x", "Once upon a time"]
    for nodes, options in (None, {}), (9, {"temperature": 0.8, "seed": 3}), (2, {}):
        llm = LLM(tiny, "q8", design.architecture if alone else "auto", nodes, 1, heads=tmp_path / "heads")
        drafted = llm.generate_batch(prompts, max_tokens=40, **options)
        plain = LLM(tiny, drafter="none", threads=1).generate_batch(prompts, max_tokens=40, **options)
        assert [output.token_ids for output in drafted] == [output.token_ids for output in plain]
        assert nodes is None or all(output.stats.drafted_tokens for output in drafted)


def test_a_tree_holds_the_likeliest_paths_of_the_heads(tiny, tmp_path):
    model = load(tiny, "none", 1)
    backend, student = model.backend, random_student(model.checkpoint, Design("clover2"))
    for head in student.network.heads:
        head.norm.weight.data *= 8  # sure enough of themselves to make a deep tree
    drafter = HeadsDrafter(261, backend.load_heads(save_student(tmp_path / "h", model.checkpoint, student)), alone=True)
    engine, requests = new_engine(backend, drafter, FixedBudget(1)), [request_for(backend, [5, 6, n]) for n in range(4)]
    engine.scheduler.submit(*requests)
    engine.step()
    depths = set()
    for request, tree in zip(requests, drafter.propose(requests, 10, 0), strict=True):
        paths = [[]]
        for node in range(1, len(tree)):
            paths.append([*paths[tree.parents[node]], tree.tokens[node]])
            level = len(paths[-1]) - 1
            chance = probabilities_of(student, backend, request.tokens + paths[-1])[level, 2, tree.tokens[node]]
            assert tree.reach[node] == pytest.approx(tree.reach[tree.parents[node]] * chance, rel=0.01)
            depths.add(level + 1)
        assert set(tree.sources[1:]) == {Source.HEADS}
    assert depths == {1, 2, 3}


def test_heads_that_rest_do_not_catch_up_on_everything(tiny, tmp_path):
    model = load(tiny, "q8", 1)
    backend, student = model.backend, random_student(model.checkpoint, Design("clover"))
    drafter = HeadsDrafter(261, backend.load_heads(save_student(tmp_path / "h", model.checkpoint, student)), alone=True)
    engine, request = new_engine(backend, drafter, FixedBudget(1)), request_for(backend, [1, 2, 3], 200)
    engine.scheduler.submit(request)
    for _ in range(100):
        engine.step()
    assert len(drafter.propose([request], 4, 0)[0]) == 4
    assert drafter.snapshot(request).positions == [0, 1, *range(78, 102)]


def test_heads_run_where_pytorch_cannot_be_imported(tiny, tmp_path):
    checkpoint = load(tiny, "q8", 1).checkpoint
    save_student(tmp_path / "heads", checkpoint, random_student(checkpoint, Design("clover2")))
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
    model = load(tiny, "q8", 1)
    backend, student = model.backend, random_student(model.checkpoint, Design("clover2"))
    drafter = HeadsDrafter(
        261, backend.load_heads(save_student(tmp_path / "h", model.checkpoint, student)), alone=alone
    )
    prompts, forward = ([1, 2], [3] * 200, [4, 5]), backend.forward
    expected = run_all(new_engine(backend, None, FixedBudget(1)), [request_for(backend, p) for p in prompts])
    *sound, doomed = requests = [request_for(backend, prompt) for prompt in prompts]

    def failing(feeds):
        if doomed.answer and any(feed.sampler is doomed.sampler for feed in feeds):
            assert len(feeds) in (1, 3)  # a tree and a chunk of a prompt were beside it
            raise MemoryError
        return forward(feeds)

    monkeypatch.setattr(backend, "forward", failing)
    run_all(new_engine(backend, drafter, FixedBudget(4)), requests)
    assert type(doomed.error) is MemoryError
    assert [(request.tokens, request.error) for request in sound] == [(one.tokens, None) for one in expected[:2]]
