"""The short cuts by which a large vocabulary starts sooner change no token."""

import itertools
import json
import random

import pytest
from llguidance import LLTokenizer
from support.models import REAL_MODEL, write_model
from support.vocabularies import TokenizerFile, byte_tokenizer

from forerun import InputError
from forerun.chat.grammar import Vocabulary
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.text.core import build_core, encode
from forerun.text.gguf_vocabulary import GgufVocabulary
from forerun.text.kept import compact, stored_tokenizers
from forerun.text.special import with_aliases
from forerun.text.tokenizer import Tokenizer

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
DECODER = {"type": "Sequence", "decoders": [SPACE, {"type": "ByteFallback"}, {"type": "Fuse"}]}
PREPEND = {"type": "Prepend", "prepend": "▁"}
FIRST_SPACES = {
    "normalizer": {"type": "Sequence", "normalizers": [PREPEND, SPACE | {"pattern": {"String": " "}, "content": "▁"}]},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
}


def every_cut(seed=0, letters="ab▁é", **parts):
    """As Gemma's: each way to cut a token in two is a merge. Here they come in any order, and some twice."""
    rng = random.Random(seed)
    words = ["".join(word) for size in range(1, 5) for word in itertools.product(letters, repeat=size)]
    tokens = [word for word in words if len(word) == 1 or rng.random() < 0.7]
    merges = [[token[:at], token[at:]] for token in tokens for at in range(len(token))]
    merges = [pair for pair in merges if set(tokens) >= set(pair)] + [["a", "<0x7A>"]]
    made = TokenizerFile([*BYTES, *tokens, "a<0x7A>"], rng.sample(merges, len(merges)) + merges[:9], **parts)
    made.settings["model"]["byte_fallback"] = True
    made.add_special_tokens(["<s>", "</s>"])
    return made


def texts(letters="aaabbb▁éz "):
    return ["".join(random.Random(seed).choices(letters, k=1 + seed % 40)) for seed in range(300)]


@pytest.fixture
def all_are_large(monkeypatch):
    for name in "kept.LARGE", "gguf_vocabulary.LARGE", "tokenizer._LARGE_BYTES":
        monkeypatch.setattr(f"forerun.text.{name}", 0)


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize(("seed", "letters"), [(0, "ab▁é"), (1, "ab▁é"), (2, "ab é")])
def test_merges_that_are_never_made_are_left_out(seed, letters):
    original = every_cut(seed, letters)
    compacted, whole = compact(original.settings), original.core()
    assert len(json.loads(compacted)["model"]["merges"]) < 0.6 * len(original.merges)
    core = build_core(compacted)
    assert [encode(core, text, False) for text in texts()] == [encode(whole, text, False) for text in texts()]


@pytest.mark.usefixtures("all_are_large")
def test_it_is_kept_until_its_source_changes_and_damage_costs_only_time(tmp_path, monkeypatch, cli):
    def tokens():
        return Tokenizer(ModelFiles(folder)).encode("abbaéab")

    folder, built = write_model(tmp_path / "model"), []
    monkeypatch.setattr("forerun.text.tokenizer.compact", lambda spec: built.append(1) or compact(spec))
    for seed in 0, 1:
        (made := every_cut(seed)).save(folder / "tokenizer.json")
        assert [tokens(), tokens()] == [encode(made.core(), "abbaéab", False)] * 2
    [path], expected = stored_tokenizers("*"), tokens()
    path.write_bytes(path.read_bytes().replace(b'"a":', b'"c":'))
    assert (tokens(), tokens(), len(built)) == (expected, expected, 3)
    assert (cli("rm", folder)[0], stored_tokenizers("*")) == (0, [])


@pytest.mark.usefixtures("all_are_large")
def test_a_gguf_files_is_kept_for_its_own_settings():
    def made(label, seed=0, **changes):
        source = every_cut(seed)
        lists = {"model": "gemma4", "tokens": list(source.vocab), "merges": list(map(" ".join, source.merges))}
        header = Metadata({f"tokenizer.ggml.{key}": value for key, value in (lists | changes).items()}, "")
        return encode(GgufVocabulary(header, label).core, "ab baéab", True)

    cases = [{}, {}, {"add_space_prefix": True}, {"bos_token_id": 1}, {"merges": []}, {"seed": 1}]
    assert [made("model-0123456789ab", **case) for case in cases] == [made(None, **case) for case in cases]
    assert len(stored_tokenizers("*")) == 1


def tokenizer_of(kind, folder):
    if "/" in kind:
        return Tokenizer(ModelFiles(kind))
    made = byte_tokenizer(["ab"]) if kind == "bytes" else every_cut(decoder=DECODER, **{kind: FIRST_SPACES[kind]})
    made.add_tokens(["<think>", "[TOOL]", "\n\n", "é é"], normalized=False)
    made.add_tokens(["decoder"])
    made.save(write_model(folder) / "tokenizer.json")
    return Tokenizer(ModelFiles(folder))


@pytest.mark.parametrize("kind", [REAL_MODEL, "bytes", *FIRST_SPACES])
def test_grammars_see_the_tokens_that_llguidance_would_read_from_the_json(kind, tmp_path):
    tokenizer = tokenizer_of(kind, tmp_path / "model")
    size = tokenizer.core.get_vocab_size() + 3
    ours = Vocabulary(tokenizer, size, [1])._core
    theirs = LLTokenizer(with_aliases(tokenizer._json, tokenizer.special, {}), size, [1])

    def seen(core):
        tokens = [(core.decode_bytes([token]), core.is_special_token(token)) for token in range(size)]
        return tokens, list(map(core.tokenize_str, texts([*"aab é\n", "</s>", "<|im_end|>", "[TOOL]", "<think>"])))

    assert seen(ours) == seen(theirs)


def test_a_tokenizer_that_does_not_spell_bytes_takes_no_grammar(tmp_path):
    every_cut().save(write_model(tmp_path / "model") / "tokenizer.json")
    with pytest.raises(InputError, match="not supported with this tokenizer"):
        Vocabulary(Tokenizer(ModelFiles(tmp_path / "model")), 600, [1])
