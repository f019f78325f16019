"""The server on a GGUF file with a SentencePiece vocabulary, and with trained heads."""

import json
import string

import jsonschema
import pytest
from gguf import TokenType
from support.gguf_models import write_gguf
from support.heads import random_heads, save_heads
from support.servers import serving, user

from forerun import LLM
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint

WORDS = ["▁", "a", "▁a"]
PIECES = {
    "model": "llama",
    "tokens": [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", *WORDS],
    "token_type": [TokenType.BYTE] * 256 + [TokenType.CONTROL] * 2 + [TokenType.NORMAL] * 3,
    "scores": [0.0] * 261,
    "merges": None,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    header = {f"tokenizer.ggml.{key}": value for key, value in PIECES.items()}
    return write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", header=header)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    home, checkpoint = tmp_path_factory.mktemp("heads"), Checkpoint(model)
    save_heads(home / "heads", checkpoint, random_heads(checkpoint, Design("clover2")))
    with serving(home, "--model", model, "--heads", home / "heads", "--tree-nodes", 6) as server:
        yield server


def test_turns_reuse_their_prefix_and_equal_plain_decoding(server, model):
    plain, messages, seen = LLM(model, drafter="none"), user(string.ascii_letters), 0
    for _ in range(3):
        reply = server.chat(messages, max_tokens=12)
        assert reply.choices[0].message.content == plain.generate(messages, 12).text
        assert reply.usage.prompt_tokens_details.cached_tokens >= seen - 2
        assert reply.timings["draft_n"] > 0
        messages, seen = [*messages, {"role": "assistant", "content": "!"}, *user("more")], reply.usage.prompt_tokens


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_holds_on_sentence_pieces(server, seed):
    schema = {"type": "array", "items": {"enum": [" a a", "é中"]}, "minItems": 2, "maxItems": 3}
    wanted = {"type": "json_schema", "json_schema": {"name": "words", "schema": schema}}
    reply = server.chat("hi", response_format=wanted, temperature=2, seed=seed)
    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)
