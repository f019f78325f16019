"""Files as Ollama's converter writes them: each gives what the same model gives in llama.cpp's layout."""

import json
import random

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.families import native, tiny_model
from support.gguf_models import write_gguf
from support.models import load, logits_of
from support.mtp import WithMtp
from support.ollama_store import add_to_ollama, in_ollamas_layout
from support.vocabularies import SPELLING

from forerun import LLM, ModelError
from forerun.models.checkpoint import Checkpoint

TOKENS = random.Random(0).choices(range(261), k=100)
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
MODELS = {
    "qwen3.5": ("qwen3_5_text", {}, "qwen35"),
    "qwen3.5 with experts": ("qwen3_5_moe_text", {}, "qwen35"),
    "qwen3-next": ("qwen3_next", {}, "qwen2"),
    "gemma4": ("gemma4_text", {}, None),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS, None),
    "gpt-oss": ("gpt_oss", {"max_position_embeddings": 131072}, "gpt-4o"),
    "ministral-3": ("ministral3", {}, "tekken"),
    "lfm2": ("lfm2", {}, "lfm2"),
    "lfm2 with experts": ("lfm2_moe", {}, "lfm2"),
    "llama with wider heads": ("llama", {"head_dim": 16}, "llama-bpe"),
}
SIGNS = {"tekken": "[INST] [SYSTEM_PROMPT]", "llama-bpe": "<|start_header_id|> </s>"}  # by which a vocabulary is known
TEXT = "a11 abc"  # each way to cut or to merge it gives other tokens


def vocabulary(pre):
    if pre:
        tokens = [*SPELLING.values(), *SIGNS.get(pre, "<|im_start|> </s>").split(), "11", "Ġa", "'L"]
        own = {"pre": pre, "merges": ["1 1", "Ġ a", "' L"], "token_type": [1] * 256 + [3, 3, 1, 1, 1]}
    else:  # by the scores, which only count, "bc" would come first
        tokens = [*(f"<0x{byte:02X}>" for byte in range(3, 256)), "a", "b", "c", "<s>", "</s>", "▁", "ab", "bc"]
        own = {"model": "gemma4", "merges": ["a b", "b c"], "token_type": [6] * 253 + [1, 1, 1, 3, 3, 1, 1, 1]}
        own["token_type"][0] = 2
    return {f"tokenizer.ggml.{key}": value for key, value in (own | {"tokens": tokens}).items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_the_prompts_tokens_are_the_same(tmp_path, name):
    family, changes, pre = MODELS[name]
    usual = write_gguf(tmp_path / "usual.gguf", tiny_model(family, **changes), header=vocabulary(pre))
    blob = in_ollamas_layout(usual, tmp_path / "blob")
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/m/1b", model=blob.read_bytes())
    ours, theirs = load(usual), load("m:1b")
    np.testing.assert_array_equal(logits_of(theirs.backend, TOKENS), logits_of(ours.backend, TOKENS))
    for text in TEXT, "I'LL abc":
        assert theirs.tokenizer.encode_prompt(text) == ours.tokenizer.encode_prompt(text)
    assert "Hello" in theirs.template.render([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_mtp_layer_comes_too(tmp_path, family):
    usual = WithMtp(family).gguf(tmp_path / "usual.gguf")
    blob = in_ollamas_layout(usual, tmp_path / "blob", keeps_vocabulary=True)
    ours, theirs = (Checkpoint(path).mtp_tensors for path in (usual, blob))
    assert theirs.by_name.keys() == ours.by_name.keys() != set()
    for name in ours.by_name:
        np.testing.assert_allclose(theirs.floats(name), ours.floats(name), atol=1e-6)
    expected = LLM(usual, drafter="none").generate("ab ab", 20).token_ids
    assert LLM(blob, drafter="mtp", tree_nodes=4).generate("ab ab", 20).token_ids == expected


def test_qwen3_next_under_its_successors_name_and_gpt_oss_with_fused_experts(tmp_path):
    def fused(tensors):
        for name in [name for name in tensors if "ffn_gate_exps" in name]:
            gate, up = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            both = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
            tensors[name.replace("gate", "gate_up")] = both

    for family, options in ("qwen3_next", {"architecture": "qwen35moe"}), ("gpt_oss", {"edit": fused}):
        usual = write_gguf(tmp_path / f"{family}.gguf", tiny_model(family))
        blob = in_ollamas_layout(usual, tmp_path / family, keeps_vocabulary=True, **options)
        np.testing.assert_array_equal(logits_of(native(blob), TOKENS), logits_of(native(usual), TOKENS))


def test_a_manifest_may_tell_which_template_a_file_needs(tmp_path):
    usual = write_gguf(tmp_path / "m.gguf", tiny_model("qwen3_moe"), header=vocabulary("qwen2"))
    blob, store = in_ollamas_layout(usual, tmp_path / "blob").read_bytes(), tmp_path / "ollama"
    add_to_ollama(store, "registry.ollama.ai/library/m/plain", model=blob, template=b"{{ .Prompt }}")
    add_to_ollama(store, "registry.ollama.ai/library/m/tuned", model=blob, template=b"### User: {{ .Prompt }}")
    coder = json.dumps({"renderer": "qwen3-coder"}).encode()
    add_to_ollama(store, "registry.ollama.ai/library/m/coder", model=blob, config=coder)
    assert ["<function=" in load(f"m:{tag}").template.source for tag in ("plain", "coder")] == [False, True]
    with pytest.warns(UserWarning, match="no built-in one fits"):
        assert load("m:tuned").template.source is None


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text", "lfm2"])
def test_only_what_could_change_the_arithmetic_refuses_a_file(tmp_path, family):
    def written(keys={}, tensor=None):  # noqa: B006
        header = {f"{architecture}.{key}": value for key, value in keys.items()}
        more = {tensor: (np.ones(48, "f4"), Type.F32)} if tensor else {}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return write_gguf(path, model, header=header, edit=lambda tensors: tensors.update(more))

    model, architecture = tiny_model(family), family.removesuffix("_text").replace("_", "")
    harmless = {"vision.novel": 3, "audio.novel": 1.5, "video_token_id": 7, "pooling_type": 0, "switched_off": False}
    expected = logits_of(native(written()), TOKENS)
    np.testing.assert_array_equal(logits_of(native(written(harmless, "a.novel.weight")), TOKENS), expected)
    for key in "attention.novel_scale", "attn_logit_softcapping", "rope.scaling.alpha":
        with pytest.raises(ModelError, match=key):
            native(written({key: 2.0}))
    for tensor in "blk.0.novel_norm.weight", "blk.1.ffn_down.bias", "novel.weight":
        with pytest.raises(ModelError, match=tensor):
            native(written(tensor=tensor))
