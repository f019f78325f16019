"""A model runs as its maker runs it, or is refused."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from support.families import reference, tiny_model
from support.gguf_models import byte_vocabulary, write_gguf
from support.models import TEMPLATE, edit_json, load, logits_of, write_model
from support.ollama_store import add_to_ollama
from support.servers import user

from forerun import LLM, ModelError

TOKENS = list(range(60))
BOS = 256


def logits(model, **options):
    return logits_of(load(model, "none", **options).backend, TOKENS)


def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_ties_them(tmp_path):
    def with_one_row_trained(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["lm_head.weight"][-1] *= 2

    folder = write_model(tmp_path / "model", edit=with_one_row_trained)
    untied = logits(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(logits(folder), untied)
    np.testing.assert_allclose(logits(folder, backend="torch"), untied, atol=1e-4)


@pytest.mark.parametrize("also_saved", [True, False], ids=["both", "the head alone"])
def test_a_tied_head_is_held_once_however_it_was_saved(tmp_path, also_saved):
    def edit(tensors):
        tensors["lm_head.weight"] = (tensors.get if also_saved else tensors.pop)("model.embed_tokens.weight").copy()

    plain, other = (
        write_model(tmp_path / str(at), edit=one, tie_word_embeddings=True) for at, one in enumerate([None, edit])
    )
    expected, found = load(plain).backend, load(other).backend
    np.testing.assert_array_equal(logits_of(found, TOKENS), logits_of(expected, TOKENS))
    assert len(found.weights.bytes) == len(expected.weights.bytes)


@pytest.mark.parametrize("template", [TEMPLATE.replace("<s>", ""), "{{ bos_token }}" + TEMPLATE.replace("<s>", "")])
def test_a_prompt_has_exactly_one_bos_if_the_file_adds_that(tmp_path, template):
    header = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": template}
    llm = LLM(write_gguf(tmp_path / "m.gguf", header=header))
    for prompt in user("hi"), "hi", "<s>hi":
        assert [at for at, token in enumerate(llm.tokenize(prompt)) if token == BOS] == [0]


def test_a_file_that_adds_no_bos_gets_none(tmp_path):
    header = {"tokenizer.ggml.add_bos_token": False, "tokenizer.chat_template": TEMPLATE.replace("<s>", "")}
    assert BOS not in LLM(write_gguf(tmp_path / "m.gguf", header=header)).tokenize(user("hi"))


@pytest.mark.parametrize("kind", ["safetensors", "torch", "gguf"])
def test_suppressed_tokens_never_come(tmp_path, kind):
    suppressed = list(range(200))
    if kind == "gguf":
        model = write_gguf(tmp_path / "m.gguf", header={"tokenizer.ggml.suppress_tokens": suppressed})
    else:
        model = write_model(tmp_path / "model")
        (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*suppressed, 10**6]}))
    llm = LLM(model, tree_nodes=6, backend="torch" if kind == "torch" else "native")
    for options in {}, {"temperature": 2, "seed": 1}, {"logit_bias": {5: 100}}:
        assert min(llm.generate("a", 40, ignore_eos=True, **options).token_ids) >= 200


def test_tokens_suppressed_at_the_beginning_may_come_later(tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text('{"begin_suppress_tokens": [5]}')
    first, *rest = LLM(tmp_path).generate("a", 3, logit_bias={5: 100}).token_ids
    assert (first != 5, rest) == (True, [5, 5])


def test_an_adapter_beside_the_weights_is_not_ignored(tmp_path):
    (write_model(tmp_path / "model") / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert LLM(tmp_path / "model").generate("a", 2).token_ids  # as a merge leaves it
    (tmp_path / "model" / "adapter_model.safetensors").write_bytes(b"")
    for backend in "native", "torch":
        with pytest.raises(ModelError, match="adapter_model"):
            LLM(tmp_path / "model", backend=backend)


@pytest.mark.parametrize("fixed_inode", [False, True])
def test_weights_of_the_same_size_and_date_are_not_taken_for_the_old(tmp_path, monkeypatch, fixed_inode):
    def edit(tensors):  # in an image with fixed inodes, only a change to a whole matrix is sure to show
        tensors["lm_head.weight"][slice(None) if fixed_inode else 77] *= 2

    old, new = write_model(tmp_path / "old"), write_model(tmp_path / "new", edit=edit)
    path, stat = old / "model.safetensors", Path.stat
    before = path.stat()
    if fixed_inode:
        monkeypatch.setattr(Path, "stat", lambda one, **how: before if one == path else stat(one, **how))
    first = logits(old)
    path.write_bytes((new / "model.safetensors").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(logits(old), logits(new))
    assert not np.array_equal(first, logits(new))


def test_weights_that_were_only_touched_are_not_converted_again(tmp_path):
    converted = load(write_model(tmp_path / "model")).backend.weights.path
    before = converted.stat().st_ino
    os.utime(tmp_path / "model" / "model.safetensors", (1, 1))
    assert load(tmp_path / "model").backend.weights.path.stat().st_ino == before


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
CANCELLING = 1 / (1 + 0.1 * math.log(4))  # DeepSeek-R1-0528-Qwen3-8B's attn_factor


@pytest.mark.parametrize(("stated", "gain"), [(CANCELLING, 1.0), (1.0, 1 / CANCELLING), (1.25, 1.25)])
def test_yarn_s_factor_in_a_gguf_file(tmp_path, stated, gain):
    model = tiny_model("llama", rope_scaling=YARN | {"attention_factor": gain})
    path = write_gguf(tmp_path / "m.gguf", model, header={"llama.rope.scaling.yarn_attn_factor": stated})
    np.testing.assert_allclose(logits(path), reference(model, TOKENS), atol=3e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_yarn_s_factor_in_a_config(tmp_path, backend):
    stated = write_model(tmp_path / "stated", rope_scaling=YARN | {"attn_factor": CANCELLING})
    meant = write_model(tmp_path / "meant", rope_scaling=YARN | {"attention_factor": 1.0})
    np.testing.assert_allclose(logits(stated, backend=backend), logits(meant), atol=1e-4)


def test_ollama_s_gemma_3_has_no_cap_whatever_its_header_says(tmp_path):
    model = tiny_model("gemma3_text", num_hidden_layers=6, layer_types=None, query_pre_attn_scalar=16)
    own = {"rope.freq_base": None, "rope.local.freq_base": 1e4, "rope.global.freq_base": 1e6}
    header = {f"gemma3.{key}": value for key, value in (own | {"final_logit_softcapping": 30.0}).items()}
    np.testing.assert_allclose(
        logits(write_gguf(tmp_path / "m", model, header=header)), reference(model, TOKENS), atol=3e-4
    )


@pytest.mark.parametrize("pre", ["default", None])
def test_llama_3_is_cut_into_its_own_words_if_the_file_names_no_way(tmp_path, pre):
    words = byte_vocabulary()
    vocabulary = {
        "tokens": [*words["tokens"][:258], "(a", "<|start_header_id|>", "<|eot_id|>"],
        "token_type": [*words["token_type"][:258], 1, 3, 3],
        "merges": ["( a"],
        "pre": pre,
    }
    path = write_gguf(tmp_path / "m", header={f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    assert LLM(path).tokenize("(a") == [BOS, 258]


def test_an_ollama_model_s_system_message_examples_and_stop_strings_are_applied(tmp_path, cli):
    file = write_gguf(tmp_path / "m.gguf")
    system, examples = (
        [{"role": "system", "content": "Be Mario"}],
        [*user("Who?"), {"role": "assistant", "content": "Me"}],
    )
    plain = LLM(file)
    whole = plain.generate([*system, *examples, *user("hi")], 40).text
    stop = next(letter for letter in whole[5:] if letter.isascii() and letter not in whole[:5])
    layers = {"system": b"Be Mario", "params": json.dumps({"stop": [stop]}).encode()}
    layers |= {"model": file.read_bytes(), "messages": json.dumps(examples).encode()}
    add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/mario/1b", **layers)
    assert cli("run", "mario:1b", "hi", "--no-stdin", "--max-tokens", 40)[1] == whole.partition(stop)[0] + "\n"
    mario, other = LLM("mario:1b"), [{"role": "system", "content": "Be Luigi"}]
    assert mario.generate(user("hi"), 40, stop="never").text == whole
    assert mario.tokenize([*other, *user("hi")]) == plain.tokenize([*other, *examples, *user("hi")])
