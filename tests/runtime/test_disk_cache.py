"""Prefixes on the disk. Each LLM here stands for a new process: it starts with none in its memory."""

import json
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.disks import full_disk
from support.families import saved, tiny_model
from support.knowing import copying_block, counting
from support.models import edit_json, load, write_model
from support.runners import answers, jobs_for, runner_for
from support.servers import Endpoint, serving

from forerun import LLM, InputError
from forerun.runtime.disk_cache.folder import root

PROMPT = random.Random(0).choices(range(256), k=280)
OPTIONS = {"max_tokens": 12, "logprobs": 3, "logit_bias": {257: -100}}


def ask(model, prompt=PROMPT, gb=1, **settings):
    with LLM(model, disk_cache_gb=gb, threads=1, **settings) as llm:
        return llm.generate(prompt, **OPTIONS)


def reused(model, prompt=PROMPT, gb=1, **settings):
    """The tokens that came from the disk. The answer must have the bits of one without."""
    output = ask(model, prompt, gb, **settings)
    assert output.logprobs == ask(model, prompt, None, **settings).logprobs
    return output.stats.cached_tokens


def stored(pattern="*.p*"):
    return sorted(path for path in root().rglob(pattern) if path.is_file())


def stored_bytes():
    return sum(path.stat().st_size for path in stored("*"))


@pytest.mark.parametrize("cache_type", [None, "q8"])
def test_a_prompt_comes_back_and_so_does_the_start_of_one(tiny, cache_type):
    prompts = PROMPT, PROMPT, PROMPT[:200] + [7] * 50, [7, *PROMPT]
    assert [reused(tiny, prompt, cache_type=cache_type) for prompt in prompts] == [0, 279, 199, 0]


def test_nothing_is_stored_by_default_and_not_learning_forbids_it(tiny):
    ask(tiny, gb=None)
    assert not root().exists()
    with pytest.raises(InputError, match="stores this text"):
        LLM(tiny, disk_cache_gb=1, learn=False)


@pytest.mark.parametrize("cache_type", [None, "q8"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gpt_oss", "mistral", "gemma4_text"])
def test_a_conversation_resumes_with_recurrent_state_and_windows(tmp_path, family, cache_type):
    model = saved(tiny_model(family, max_position_embeddings=4096), tmp_path / "model")
    (model / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    first = [{"role": "system", "content": "Be brief. " * 50}, {"role": "user", "content": "ab " * 200}]
    second = [*first, {"role": "assistant", "content": "Less."}, {"role": "user", "content": "Why?"}]
    other = [first[0], {"role": "user", "content": "Something else altogether"}]
    found = [reused(model, messages, cache_type=cache_type) for messages in (first, first, second, other)]
    assert [tokens // 100 for tokens in found] == [0, 11, 11, 5]


def test_the_turns_of_a_conversation_share_their_pages(tiny):
    text = PROMPT[:200] + ask(tiny, PROMPT[:200]).token_ids
    first = stored_bytes()
    ask(tiny, text + PROMPT[:20])
    assert (len(stored("*.prefix")), stored_bytes() < 1.1 * first) == (1, True)


def test_a_drafter_goes_on_where_it_was(tmp_path):
    model = saved(target := counting(), tmp_path / "model")
    drafter = copying_block(target, "dspark").saved(tmp_path / "drafter")
    settings = {"heads": drafter, "drafter": "dspark", "tree_nodes": 8}
    ask(model, list(range(10, 150)), **settings)
    again = ask(model, list(range(10, 152)), **settings)  # its first block reads the states of the stored part
    assert (again.stats.cached_tokens, again.stats.steps, again.token_ids) == (141, 2, list(range(152, 164)))
    assert reused(model, list(range(10, 152))) == 141  # the model's part serves without that drafter


def test_heads_that_attend_draft_as_they_would_have(tiny, request):
    settings = {"heads": request.config.rootpath / "tests/released/heads-1", "drafter": "clover2", "tree_nodes": 4}

    def drafts(gb):
        with LLM(tiny, disk_cache_gb=gb, **settings) as llm:
            network, ranked = llm._runner._tenants.usual_network.network, []
            rank = network.rank
            network.rank = lambda queries: ranked.append(rank(queries)) or ranked[-1]
            return llm.generate(PROMPT, 3).stats.cached_tokens, ranked[0].probabilities

    (_, expected), (cached, found) = drafts(1), drafts(1)
    assert cached == 279
    np.testing.assert_array_equal(found, expected)


def fine_tune(tensors):
    tensors["model.layers.0.self_attn.v_proj.weight"][5, 5] += 1


def test_whatever_changes_a_bit_gets_prefixes_of_its_own(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model")
    assert [reused(model), reused(model, quant="q4"), reused(model, cache_type="q8")] == [0, 0, 0]
    edit_json(model / "config.json", rope_theta=6000.0)
    assert reused(model) == 0
    assert reused(write_model(model, edit=fine_tune)) == 0
    assert reused(write_model(model)) == 279
    monkeypatch.setattr("forerun._native.KERNELS_DIGEST", "later")
    assert reused(model) == 0


def test_one_api_key_never_gets_anothers_and_the_files_are_private(tiny):
    def cached(tenant):
        runner = runner_for(model, disk_cache_gb=1)
        [output] = answers(runner, jobs_for(model, PROMPT, tenant=tenant, max_tokens=2))
        runner.close()
        return output.stats.cached_tokens

    model = load(tiny)
    assert [cached(tenant) for tenant in ("secret-a", "secret-b", None, "secret-a")] == [0, 0, 0, 279]
    paths = [root(), *(path for path in root().rglob("*") if path.suffix != ".lock")]
    assert not any(path.stat().st_mode & 0o077 or "secret" in path.name for path in paths)


def test_damage_costs_only_time_and_is_mended(tiny):
    rng = random.Random(0)
    damages = [
        lambda data: data[: rng.randrange(len(data))],
        lambda data: data[: (at := rng.randrange(len(data)))] + bytes([data[at] ^ 1]) + data[at + 1 :],
        lambda data: bytes(len(data)),
        lambda data: rng.choice(stored()).read_bytes()[:-1] + b"x",
        lambda data: next(other for path in stored() if (other := path.read_bytes()) != data),
    ]
    ask(tiny)
    for damage in damages:
        for path in rng.choice(stored("*.piece")), *stored("*.prefix"):
            path.write_bytes(damage(path.read_bytes()))
            assert [reused(tiny) < 279, reused(tiny)] == [True, 279]


WRITES_FOREVER = """
import itertools, json, sys
from forerun import LLM
llm, prompt = LLM(sys.argv[1], disk_cache_gb=3e-4, threads=1), json.loads(sys.argv[2])
for turn in itertools.count():
    llm.generate(prompt[: 70 + turn * 37 % 200] + [turn % 256] * 10, 2)
    print(flush=True)
    llm._runner._disk.writer.flush()
"""


def test_twenty_kills_cost_only_time(tiny):
    rng, found = random.Random(0), []
    for _ in range(20):
        arguments = sys.executable, "-c", WRITES_FOREVER, tiny, json.dumps(PROMPT)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            writer.kill()
        assert (writer.returncode, stored_bytes() <= 3e5) == (-signal.SIGKILL, True)
        found.append(reused(tiny, gb=3e-4))
    assert (max(found), stored("*.partial")) == (279, [])


def test_the_least_recently_used_make_room(tiny):
    ask(tiny)
    gb, second, third = 2.5 * stored_bytes() / 1e9, [1, *PROMPT], [2, *PROMPT]
    for prompt in second, PROMPT, third:
        ask(tiny, prompt, gb)
        assert stored_bytes() <= 1e9 * gb
    assert [reused(tiny, prompt, gb) for prompt in (PROMPT, third, second)] == [279, 280, 0]


@pytest.mark.filterwarnings("ignore:a prompt's cache is larger")
def test_of_one_that_is_too_large_the_start_is_kept(tiny):
    with pytest.warns(UserWarning, match="larger than --disk-cache-gb"):
        ask(tiny, gb=5e-5)
    assert (stored_bytes() <= 5e4, reused(tiny, gb=5e-5)) == (True, 128)


def test_a_full_disk_costs_no_answer(tiny):
    expected = ask(tiny, gb=None)
    with full_disk(8000), pytest.warns(UserWarning, match="not s") as warned:
        assert ask(tiny).token_ids == expected.token_ids
    assert any("a prefix is not stored" in str(warning.message) for warning in warned)
    assert [reused(tiny), reused(tiny)] == [0, 279]


def test_requests_of_a_batch_read_a_shared_prefix_once(tiny):
    ask(tiny)
    prompts = [PROMPT[:250] + [number] * 5 for number in range(4)]
    with LLM(tiny, disk_cache_gb=1) as llm:
        outputs = llm.generate_batch(prompts, **OPTIONS)
    assert min(output.stats.cached_tokens for output in outputs) >= 248
    assert [output.logprobs for output in outputs] == [ask(tiny, prompt, None).logprobs for prompt in prompts]


def test_one_command_shows_and_wipes_them_and_leaves_other_files(tiny, cli):
    assert "No prefixes" in cli("prefixes", "info")[1]
    assert cli("run", "-m", tiny, "--disk-cache-gb", 1, "--max-tokens", 2, "Tell me more. " * 10)[0] == 0
    assert "1 prefixes, the longest of 1" in cli("prefixes", "info", "-m", tiny)[1]
    (foreign := stored("*.piece")[0].with_name("0" * 32 + ".piece")).write_text("mine")
    assert (cli("prefixes", "clear")[0], stored()) == (0, [foreign])


def test_removing_a_model_removes_its_prefixes(tiny, cli):
    ask(tiny)
    assert (cli("rm", tiny)[0], stored()) == (0, [])


def test_a_server_that_restarts_has_each_keys_prefixes(tiny, tmp_path):
    def cached(*keys):
        options = "-m", tiny, "--disk-cache-gb", 1, "--api-key", "ann", "--api-key", "bob", "--threads", 1
        with serving(tmp_path / "server", *options) as server:
            replies = [Endpoint(server.port, key).chat("Tell me more. " * 15, max_tokens=4) for key in keys]
        return [reply.usage.prompt_tokens_details.cached_tokens // 100 for reply in replies]

    assert (cached("ann"), cached("bob", "ann")) == ([0], [0, 2])
