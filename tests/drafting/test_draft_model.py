"""A draft model as a source of `auto`."""

import json
import random

import pytest
from support.fakes import FakeBackend, new_request
from support.gguf_models import write_gguf
from support.models import load, write_model
from support.runners import answers, jobs_for, runner_for
from support.vocabularies import byte_tokenizer

from forerun import LLM, InputError, ModelError
from forerun.core.tree import Source
from forerun.drafting.network import Query
from forerun.drafting.networks.draft_model import DraftModel

PROMPTS = ["x", "abc" * 60, "Once upon a time"]


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """A model that is sure of its tokens, and so can draft for itself."""

    def sharpen(tensors):
        tensors["lm_head.weight"] *= 6

    return write_model(tmp_path_factory.mktemp("sharp"), edit=sharpen, max_position_embeddings=4000)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 2}], ids=["greedy", "seeded"])
def test_tokens_are_plain_decoding_s_and_come_in_fewer_steps(sharp, backend, options):
    def outputs(**settings):
        llm = LLM(sharp, backend=backend, device="cpu", learn=False, **settings)
        return [output for _ in "ab" for output in llm.generate_batch(PROMPTS, 40, ignore_eos=True, **options)]

    plain, alone, drafted = outputs(drafter="none"), outputs(tree_nodes=8), outputs(tree_nodes=8, draft_model=sharp)
    for others in drafted, outputs(draft_model=sharp):
        assert [output.token_ids for output in others] == [output.token_ids for output in plain]
    assert sum(output.stats.steps for output in drafted[:3]) < 0.7 * sum(output.stats.steps for output in alone[:3])
    assert drafted[4].stats.cached_tokens > 150


def test_it_drafts_under_a_schema(sharp):
    model, schema = load(sharp), {"type": "string", "minLength": 40, "maxLength": 40}
    [job], plain = (jobs_for(model, "a", schema=schema) for _ in "ab")
    [output] = answers(runner_for(model, tree_nodes=8, draft_model=sharp), [job])
    assert output.token_ids == answers(runner_for(model, drafter="none"), plain)[0].token_ids
    assert (len(json.loads(output.text)), Source.DRAFT_MODEL in job.request.sources) == (40, True)


@pytest.mark.parametrize(("size", "draft_size"), [(261, 300), (300, 261), (261, "GGUF")])
def test_padding_and_formats_may_differ(tmp_path, size, draft_size):
    model = write_model(tmp_path / "model", vocab_size=size)
    if draft_size == "GGUF":
        model, draft = write_gguf(tmp_path / "model.gguf"), write_gguf(tmp_path / "draft.gguf")
    else:
        draft = write_model(tmp_path / "draft", vocab_size=draft_size)
    options = {"max_tokens": 250, "ignore_eos": True, "temperature": 5, "seed": 1}
    tokens = LLM(model, tree_nodes=6, draft_model=draft).generate("a", **options).token_ids
    assert tokens == LLM(model, drafter="none").generate("a", **options).token_ids
    assert size == 261 or max(tokens) >= 261


def test_a_draft_model_that_cannot_serve_is_refused(tiny, tmp_path):
    other = byte_tokenizer()
    other.add_tokens(["more"])
    other.save(str(write_model(tmp_path / "other") / "tokenizer.json"))
    with pytest.raises(ModelError, match="other tokens"):
        LLM(tiny, draft_model=tmp_path / "other")
    with pytest.raises(ModelError, match="context of 100"):
        LLM(tiny, draft_model=write_model(tmp_path / "short", max_position_embeddings=100))
    with pytest.raises(InputError, match="'auto' only"):
        LLM(tiny, drafter="lookup", draft_model=tiny)


@pytest.mark.parametrize("seed", range(5))
def test_each_ranking_is_that_of_its_path_and_nothing_is_computed_twice(seed):
    rng, backend, request, rows = random.Random(seed), FakeBackend(), new_request([1, 2, 3]), []
    network, forward = DraftModel(backend, 12), backend.forward
    backend.forward = lambda work: rows.extend(len(one.tokens) - one.computed for one in work.feeds) or forward(work)
    for _ in range(30):
        paths = []
        while rng.random() < 0.4:
            network.catch_up(request)
            assert network.unread(request) == 0
            request.tokens += [rng.randrange(12)] * rng.randrange(2)  # the gate may still refuse the round
        rows.clear()
        unread = network.unread(request)
        for round in range(rng.randint(1, 3)):
            start, parents = len(paths), []
            for _ in range(rng.randint(1, 3)):
                parents.append(rng.randrange(len(paths)) if paths else -1)
                unused = [[*paths[parents[-1]], token] for token in range(12)] if paths else [[]]
                paths.append(rng.choice([path for path in unused if path not in paths]))
            top = network.rank([Query(request, parents, [(request.tokens + path)[-1] for path in paths[start:]])])
            assert top.tokens[:, 0].tolist() == [
                backend.logits(request.tokens + path).argmax() for path in paths[start:]
            ]
            assert sum(rows) == len(paths) + unread, round
        request.tokens += [*rng.choice(paths), rng.randrange(12)]


def test_it_reads_a_long_text_in_part_and_its_cache_stays_small():
    backend, request = FakeBackend(), new_request([1] * 5000, max_context=9000)
    network = DraftModel(backend, 12)
    for gap in [1, 3, 500] * 20:
        unread, before = network.unread(request), len(backend.passes)
        network.rank([Query(request, [-1], request.tokens[-1:])])  # the back end refuses more than 400 tokens
        assert sum(map(sum, backend.passes[before:])) <= 256 >= unread
        request.tokens += [2] * gap


def test_bench_says_whether_it_pays(cli, sharp):
    status, output, _ = cli(
        "bench", "--model", sharp, "--draft-model", sharp, "--max-tokens", 8, "--per-task", 1, "--raw"
    )
    assert (status, "auto+draft" in output, "The draft model" in output) == (0, True, True)
    assert cli("bench", "--model", sharp, "--drafters", "auto+draft")[0] == 2
