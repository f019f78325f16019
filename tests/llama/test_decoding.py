"""The engine and its drafters on llama.cpp's library."""

import json
import multiprocessing
import random
import subprocess
import sys

import pytest
from support.families import reference, tiny_model
from support.gguf_models import byte_vocabulary, write_gguf
from support.heads import sprig_for
from support.knowing import copying_block, counting, counting_assistant
from support.library import EXACT, as_the_library_has, on_llama, write_gpt2
from support.models import logits_of
from support.mtp import WithMtp
from support.servers import COMPLETE, serving

from forerun import LLM, InputError, ModelError
from forerun.backends.llama.sequences import Sequences
from forerun.drafting.networks.head import HeadNetwork

PROMPT = list(range(10, 30))
LONG = {"max_tokens": 100, "ignore_eos": True}


@pytest.fixture
def computed_again(monkeypatch):
    """The lengths of the caches that have lost their place in the library."""
    lengths, restore = [], Sequences._restore

    def noting(sequences, cache, in_use):
        lengths.extend([cache.length] * (cache.saved is None and cache.length > 0))
        restore(sequences, cache, in_use)

    monkeypatch.setattr(Sequences, "_restore", noting)
    return lengths


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "qwen3_5_text", "qwen3_next"])
def test_batches_that_share_prefixes_and_outgrow_the_cache_give_plain_decodings_answers(
    tmp_path, family, computed_again
):
    path, rng = write_gguf(tmp_path / "m.gguf", tiny_model(family, **as_the_library_has(family))), random.Random(0)
    openings, plain = [rng.choices(range(250), k=120) for _ in range(2)], on_llama(path)
    prompts = [rng.choice(openings) + rng.choices(range(250), k=rng.randrange(1, 30)) for _ in range(12)] * 3
    llm = LLM(path, tree_nodes=None if family == "qwen3_next" else 6, cache_gb=4e-4, **EXACT)
    for _ in range(2):
        outputs = llm.generate_batch(prompts, 70, ignore_eos=True)
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = logits_of(plain, prompt + output.token_ids)[len(prompt) - 1 : -1]
            assert (logits.max(1) - logits[range(70), output.token_ids]).max() < 0.05  # but for ties
    assert max(one.stats.cached_tokens for one in outputs) > 100
    assert max(one.stats.tokens_per_step for one in outputs) > 2 or family == "qwen3_next"
    assert computed_again == []


def test_the_prefixes_of_many_conversations_are_never_computed_behind_the_schedulers_back(tmp_path, computed_again):
    llm = LLM(write_gguf(tmp_path / "m.gguf"), tree_nodes=40, **EXACT)
    prompts = [[start] * 20 for start in range(170)]
    cached = [llm.generate(prompt, 3).stats.cached_tokens for prompt in prompts + prompts[::-1]]
    assert (sum(map(bool, cached)) >= 20, computed_again) == (True, [])


@pytest.mark.parametrize(("kind", "family"), [("dflash", "qwen3"), ("dspark", "qwen3_5_text"), ("dflash2", "qwen2")])
def test_a_published_drafter_reads_its_states(tmp_path, kind, family):
    drafter = copying_block(target := counting(family, **as_the_library_has(family)), kind).saved(tmp_path / "drafter")
    path = write_gguf(tmp_path / "m.gguf", target)
    alone, output = (
        LLM(path, tree_nodes=8, heads=heads, **EXACT).generate(PROMPT, **LONG) for heads in (False, drafter)
    )
    assert output.token_ids == alone.token_ids == list(range(30, 130))
    assert (output.stats.tokens_per_step >= 6, alone.stats.tokens_per_step < 1.5) == (True, True)


def test_a_draft_model_drafts_and_gemmas_assistant_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", counting())
    output = LLM(path, tree_nodes=8, draft_model=path, **EXACT).generate(PROMPT, **LONG)
    assert (output.token_ids, output.stats.tokens_per_step > 3) == (list(range(30, 130)), True)
    assistant = counting_assistant(target := counting("gemma4_text")).saved(tmp_path / "assistant")
    words = byte_vocabulary()
    header = {"tokenizer.ggml.tokens": words["tokens"] + [f"[PAD{at}]" for at in range(261, 288)]}
    header["tokenizer.ggml.token_type"] = words["token_type"] + [5] * 27
    with pytest.raises(ModelError, match="only the native core shares"):
        LLM(write_gguf(tmp_path / "gemma.gguf", target, header=header), heads=assistant, **EXACT)


@pytest.mark.parametrize("network", ["sprig", "mtp"])
def test_a_head_ranks_as_it_does_on_the_native_core(tmp_path, monkeypatch, network):
    path = WithMtp("qwen3_5_text", **as_the_library_has("qwen3_5")).gguf(tmp_path / "m.gguf")
    heads, rank, firsts = sprig_for(path, tmp_path / "heads") if network == "sprig" else None, HeadNetwork.rank, []

    def noting(network, queries):
        firsts.append((top := rank(network, queries)).tokens[0, :3].tolist())
        return top

    monkeypatch.setattr(HeadNetwork, "rank", noting)
    found = []
    for backend in "native", "llama":
        LLM(path, drafter=network, heads=heads, tree_nodes=4, **EXACT | {"backend": backend}).generate(PROMPT, 3)
        found.append(firsts[0])
        firsts.clear()
    assert found[0] == found[1]


def test_a_family_that_the_native_core_lacks_runs_with_nothing_set(tmp_path, cli):
    path = write_gpt2(tmp_path / "gpt2.gguf", model := tiny_model("gpt2"))
    llm = LLM(path, tree_nodes=8, cache_type="f32", progress=False)
    first, again = (llm.generate(PROMPT, 40, ignore_eos=True) for _ in range(2))
    logits = reference(model, PROMPT + first.token_ids)[len(PROMPT) - 1 : -1]
    assert (logits.max(1) - logits[range(40), first.token_ids]).max() < 0.05
    assert (llm.backend, again.token_ids, again.stats.tokens_per_step > 2) == ("llama", first.token_ids, True)
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    answer = llm.generate([{"role": "user", "content": "hi"}], response_format=schema | {"additionalProperties": False})
    assert json.loads(answer.text).keys() == {"sure"}
    status, _, said = cli("run", "--model", path, "--no-stdin", "--max-tokens", 2, "hi")
    first_line = said.splitlines()[0]
    assert (status, first_line.startswith("llama back end: ")) == (0, True)
    assert first_line.endswith(
        "lacks its family; with other drafts or batches, tokens are the same only up to rounding"
    )


def test_it_is_one_of_several_models_and_is_planned_anew_if_its_file_is_replaced(tmp_path, tiny):
    path = write_gpt2(tmp_path / "gpt2.gguf", tiny_model("gpt2"))
    with serving(tmp_path / "home", tiny, path, "--threads", 1) as server:
        assert server.client.models.retrieve("gpt2.gguf").max_model_len == 320
        for _ in range(2):
            status, _, reply = server.exchange(COMPLETE, {"model": "gpt2.gguf", "prompt": "a", "ignore_eos": True})
            assert (status, reply["usage"]["completion_tokens"]) == (200, 16)
            assert server.ollama.generate("gpt2.gguf", keep_alive=0).done_reason == "unload"
        write_gpt2(path, tiny_model("gpt2", hidden_size=64))
        assert server.exchange(COMPLETE, {"model": "gpt2.gguf", "prompt": "a"})[0] == 500  # it kept its tokenizer
        assert "changed while it was being read" in server.log.read_text()


def test_its_file_may_be_overwritten_while_it_runs(tmp_path):
    llm = LLM(path := write_gguf(tmp_path / "m.gguf"), **EXACT)
    expected = llm.generate(PROMPT, 9).token_ids
    path.write_bytes(b"")
    assert llm.generate(PROMPT, 9).token_ids == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_an_error_and_not_a_hang(tmp_path):
    llm = LLM(write_gguf(tmp_path / "m.gguf"), **EXACT | {"threads": 2})
    expected = llm.generate(PROMPT, 3).token_ids

    def generate():
        with pytest.raises(ModelError, match="forked process"):
            llm.generate(PROMPT, 3)

    (child := multiprocessing.get_context("fork").Process(target=generate)).start()
    child.join(60)
    assert (child.exitcode, llm.generate(PROMPT, 3).token_ids) == (0, expected)


def test_a_process_ends_cleanly_with_an_answer_under_way(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    code = f"import forerun; next(s := forerun.LLM({str(path)!r}, backend='llama').stream('a', 300, ignore_eos=True))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr


def test_its_limits_are_told(tmp_path):
    with pytest.raises(InputError, match=r"tree_nodes.* from 1 to 97"):
        LLM(path := write_gguf(tmp_path / "m.gguf"), tree_nodes=98, **EXACT)
    with pytest.warns(UserWarning, match="max_batch is lowered to 136"):
        llm = LLM(path, max_batch=256, **EXACT)
    assert len(llm.generate_batch(["a"] * 150, 4)) == 150
