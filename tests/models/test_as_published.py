"""What models' files leave out or advise, as they are really published."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.families import reference, tiny_model
from support.gguf_models import byte_vocabulary, write_gguf
from support.models import edit_json, load, logits_of, write_model
from support.servers import CHAT, serving, user
from support.vocabularies import byte_tokenizer

from forerun import LLM, InputError, ModelError
from forerun.chat.request import ChatRequest

ADVICE = {"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.5}


def test_gemma_3_as_ollama_stores_it(tmp_path):
    shape = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
    model = tiny_model("gemma3_text", **shape, rope_scaling={"rope_type": "linear", "factor": 8.0})
    own = dict.fromkeys(
        ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    )
    own |= {"rope.local.freq_base": 1e4, "rope.global.freq_base": 1e6, "context_length": 131072}
    own |= {"vision.block_count": 27, "mm.tokens_per_image": 256}
    words = byte_vocabulary()
    header = {f"gemma3.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": None}
    header["tokenizer.ggml.tokens"] = [*words["tokens"], "<image_soft_token>"]
    header["tokenizer.ggml.token_type"] = [*words["token_type"], 3]
    eyes = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"), (np.ones((4, 4), "f4"), Type.F32))
    loaded = load(write_gguf(tmp_path / "sha256-01", model, header=header, edit=lambda tensors: tensors.update(eyes)))
    tokens = list(range(100))
    np.testing.assert_allclose(logits_of(loaded.backend, tokens), reference(model, tokens), atol=3e-4)
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    assert loaded.renderer.prompt(ChatRequest(turns)).text == (
        "<s><start_of_turn>user\ns\n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
        "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )
    assert loaded.renderer.prompt(ChatRequest(turns[1:2])).text.startswith("<s><start_of_turn>user\nu<end")


def test_the_end_of_a_turn_and_of_a_filled_in_middle_end_an_answer(tmp_path):
    folder, tokenizer = write_model(tmp_path / "model"), byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.add_tokens(["<|file_sep|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.content }}<|im_end|>\n{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    llm = LLM(folder)
    for token, reason in (258, "stop"), (259, "stop"), (256, "length"):
        assert llm.generate("a", 5, logit_bias={token: 100}).finish_reason == reason


@pytest.fixture
def advising(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(ADVICE | {"do_sample": True}))
    return folder


def test_advice_fills_what_a_call_leaves_unset_and_only_if_asked(advising):
    def tokens(llm, **options):
        return llm.generate("a", 30, seed=1, **options).token_ids

    fixed, advised = LLM(advising), LLM(advising, sampling="model")
    assert tokens(advised) == tokens(fixed, **ADVICE) != tokens(fixed) == tokens(fixed, temperature=0)
    assert tokens(advised, temperature=0) == tokens(fixed, repetition_penalty=1.5)
    edit_json(advising / "generation_config.json", temperature="hot")
    assert tokens(LLM(advising)) == tokens(fixed)
    with pytest.raises(ModelError, match="advice on sampling cannot be followed: temperature"):
        LLM(advising, sampling="model")


def test_the_terminal_tells_of_advice_and_takes_it(cli, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", header={"general.sampling.temp": 0.6, "general.sampling.top_k": 3})

    def run(*flags):
        return cli("run", "a", "--model", path, "--max-tokens", 30, "--seed", 1, *flags)[1:]

    (greedy, hint), (advised, notes) = run("--sampling", "fixed"), run()
    assert 'advises temperature 0.6, top_k 3; the sampling "model" takes that' in hint
    assert "advises temperature 0.6, top_k 3; these are the defaults" in notes
    assert advised == run("--sampling", "fixed", "--temperature", 0.6, "--top-k", 3)[0] != greedy
    assert run("--temperature", 0)[0] == greedy


def test_the_server_takes_advice(advising, tmp_path):
    with serving(tmp_path / "served", "--model", advising) as server:

        def text(**fields):
            body = server.ask(CHAT, {"messages": user("a"), "seed": 1, "max_tokens": 30} | fields)[1]
            return json.loads(body)["choices"][0]["message"]["content"]

        assert text() == text(top_k=None) == text(**ADVICE) != text(top_k=0)


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(InputError, match="a revision is for a model on the hub"):
        LLM(tiny, revision="main")


@pytest.mark.parametrize(
    ("name", "is_harmless"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", True),
        ("model.rotary_emb.inv_freq", True),
        ("vision_tower.patch.weight", True),
        ("model.audio_tower.norm.weight", True),
        ("model.layers.0.self_attn.o_proj.bias", False),
        ("model.layers.1.novel_norm.weight", False),
        ("lm_head.bias", False),
    ],
)
def test_a_further_tensor_refuses_a_folder_only_if_it_could_change_the_text(tmp_path, tiny, name, is_harmless):
    folder = write_model(tmp_path / "model", edit=lambda tensors: tensors.update({name: np.ones(6, "f4")}))
    if is_harmless:
        assert LLM(folder).generate("a", 9).token_ids == LLM(tiny).generate("a", 9).token_ids
    else:
        with pytest.raises(ModelError, match=name):
            LLM(folder, backend="native")
