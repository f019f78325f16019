import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from support.families import saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.heads import random_heads, save_heads
from support.models import load, logits_of

from forerun import LLM, InputError, ModelError
from forerun.chat.request import ChatRequest
from forerun.checkpoint.files import ModelFiles
from forerun.config import DRAFTERS, HEAD_ARCHITECTURES, PUBLISHED_DRAFTERS
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def refusal(path):
    with pytest.raises(ModelError) as caught:
        load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1}], ids=["greedy", "seeded"])
def test_every_drafter_gives_the_same_tokens(path, tmp_path, options):
    """The heads are made for the safetensors from which the file was quantised."""
    model = tiny_model("qwen3", **WIDE | {"head_dim": 64})
    original = Checkpoint(saved(model, tmp_path / "original"))
    write_gguf(path, model, mixed)
    answers = []
    drafters = [name for name in DRAFTERS if name not in PUBLISHED_DRAFTERS]
    for drafter in drafters:
        heads = tmp_path / drafter if drafter in HEAD_ARCHITECTURES else None
        if heads:
            save_heads(heads, original, random_heads(original, Design(drafter, width=32 * (drafter == "sprig"))))
        llm = LLM(path, drafter=drafter, heads=heads, tree_nodes=None if drafter == "none" else 8)
        answers.append(llm.generate("abab abab", max_tokens=40, **options).token_ids)
    assert len(answers[0]) > 10
    assert answers == [answers[0]] * len(drafters)


def test_a_file_runs_without_torch_or_the_hub(path):
    blocked = "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None)"
    program = f"{blocked}; from forerun.cli import main; sys.exit(main())"
    arguments = "run", "hi", "--model", write_gguf(path, tiny_model(**WIDE), mixed), "--max-tokens", "4"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "weights as stored (F16, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0)" in done.stderr


def test_the_template_and_end_tokens_come_from_the_file(path):
    model = load(write_gguf(path, header={"tokenizer.ggml.eot_token_id": 7}))
    assert model.end_ids == {7, 257}
    assert model.tokenizer._in_order == list(map(model.tokenizer.core.id_to_token, range(259)))  # for its digest
    assert (
        model.renderer.prompt(ChatRequest([{"role": "user", "content": "hi"}])).text == "<s>user: hi</s><s>assistant: "
    )


@pytest.mark.parametrize("name", ["MODEL.GGUF", "sha256-0123", "a model é.gguf"])
def test_a_file_may_have_any_name(path, name):
    expected = logits_of(load(write_gguf(path)).backend, [1, 2])
    np.testing.assert_array_equal(logits_of(load(path.rename(path.with_name(name))).backend, [1, 2]), expected)


def test_any_part_of_a_split_file_stands_for_all(path, tmp_path):
    expected = logits_of(load(write_gguf(path)).backend, [1, 2])
    write_gguf(tmp_path / "split.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) == 3
    for part in parts:
        np.testing.assert_array_equal(logits_of(load(part).backend, [1, 2]), expected)
    assert "named like" in refusal(parts[1].rename(path))
    assert "has no split-00002-of-00003.gguf" in refusal(parts[0])


def test_a_folder_stands_for_its_one_file_and_lists_several(path):
    write_gguf(path)
    assert load(path.parent).public_name == path.name
    assert f"{path.name}, {write_gguf(path.with_name('other.gguf')).name}" in refusal(path.parent)


def test_quantised_weights_are_not_rounded_again(path):
    with pytest.raises(InputError, match="already quantised"):
        load(write_gguf(path, tiny_model(**WIDE), "Q8_0"), "q4")
    with pytest.raises(InputError, match="a GGUF file does not go with the torch back end"):
        load(path, backend="torch")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported"),
        ({"general.type": "adapter"}, "general.type"),
        ({"llama.expert_count": 8}, "llama.expert_count is not supported"),
        ({"llama.rope.scaling.type": "dynamic"}, "dynamic"),
        ({"llama.attention.causal": False}, "causal"),
        ({"llama.attention.head_count_kv": [2, 4]}, "head_count_kv"),
        ({"llama.block_count": 2**31 - 1}, "block_count"),
        ({"llama.block_count": 1}, "blk.1."),
        ({"llama.feed_forward_length": 2**20}, "shape"),
        ({"tokenizer.ggml.model": "bert"}, "bert"),
        ({"tokenizer.ggml.pre": "novel"}, "novel"),
        ({"tokenizer.ggml.merges": ["a c"]}, "'a c'"),
        ({"tokenizer.ggml.eos_token_id": 261}, "eos_token_id"),
        ({"tokenizer.ggml.tokens": [*map(str, range(262))], "tokenizer.ggml.token_type": None}, "at most 261"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(path, header, cause):
    assert cause in refusal(write_gguf(path, header=header))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.0.ffn_up.weight", (np.zeros((512, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K), "stored as Q8_K"),
        ("blk.0.ffn_up.weight", (np.full((512, 144), 255, np.uint8), gguf.GGMLQuantizationType.Q4_K), "not finite"),
        ("blk.0.ffn_up.bias", (np.zeros(512, np.float32), None), "does not account for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_cannot_be_run_is_named(path, name, tensor, cause):
    message = refusal(write_gguf(path, tiny_model(**WIDE), edit=lambda tensors: tensors.update({name: tensor})))
    assert name in message
    assert cause in message


@pytest.mark.parametrize("kept", [0, 3, 10, 24, 1000, 5000, -100])
def test_a_truncated_file_is_named(path, kept):
    path.write_bytes(write_gguf(path).read_bytes()[:kept])
    assert f"{path} is {'not a GGUF file' if 0 <= kept < 4 else 'truncated'}" in refusal(path)


def test_the_header_reads_as_in_the_packages_own_reader(path):
    writer = gguf.GGUFWriter(path, "any")
    writer.add_custom_alignment(256)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = "é中" if kind.name == "STRING" else -3 if kind.name.startswith(("INT", "FLOAT")) else 1
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 999, gguf.GGUFValueType.ARRAY, kind)
    writer.add_tensor("t", values := np.arange(15, dtype=np.float16).reshape(3, 5))
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    file, fields = ModelFiles(path).gguf, gguf.GGUFReader(path).fields
    assert file.settings.values == {key: field.contents() for key, field in fields.items() if "GGUF." not in key}
    np.testing.assert_array_equal(file.tensors.floats("t"), values)


def start(tensors, settings):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, settings)


KEY = struct.pack("<Q", 1) + b"k"
ALIGNMENT = struct.pack("<Q", 17) + b"general.alignment"


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (start(0, 2) + 2 * (KEY + struct.pack("<IB", 0, 1)), "comes twice"),
        (start(0, 1) + ALIGNMENT + struct.pack("<II", 4, 0), "not a power of two"),
        (start(0, 1) + ALIGNMENT + struct.pack("<If", 6, 32), "wrong type"),
        (start(1, 0) + KEY + struct.pack("<IQIQ", 1, 1, 999, 0), "unknown type 999"),
        (start(2, 0) + b"".join(key + struct.pack("<IQIQ", 1, 1, 0, 0) for key in (KEY, ALIGNMENT)), "overlaps"),
        (start(2**62, 0), "more than 16384"),
        (start(0, 2**64 - 1), "more than 16384"),
        (start(0, 1) + struct.pack("<Q", 2**63), "past its end"),
        (start(0, 1) + struct.pack("<Q", 2**28), "longer than 64 MiB"),
        (start(0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**40), "more than 4000000 items"),
        (start(0, 1) + KEY + struct.pack("<IIQ", 9, 9, 1), "nested"),
        (start(0, 1) + KEY + struct.pack("<IIQQ", 9, 8, 1, 2**64 - 1), "past its end"),
        (start(1, 0) + KEY + struct.pack("<I", 2**32 - 1), "past its end"),
        (start(1, 0) + KEY + struct.pack("<IQQIQ", 2, 2**32, 2**32, 0, 0), "ends at byte"),
        (start(1, 0) + KEY + struct.pack("<IQIQ", 1, 1, 0, 2**64 - 1), "ends at byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_and_its_claims_cost_no_memory(path, header, cause):
    with path.open("wb") as file:
        file.write(header)
        file.truncate(2**30)  # a hole, which takes no disk
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
