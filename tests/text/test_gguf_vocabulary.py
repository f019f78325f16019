"""Tokenizers made from GGUF's lists, against those that the lists came from."""

import io
import json
import random

import pytest
import sentencepiece
from gguf import TokenType
from support.models import REAL_MODEL
from support.vocabularies import SPELLING

from forerun import ModelError
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.prompts import built_in, read_prompts
from forerun.text.core import added_tokens
from forerun.text.gguf_vocabulary import GgufVocabulary
from forerun.text.tokenizer import Tokenizer

PROSE = [prompt.text for prompt in read_prompts(built_in("warm"))]
PIECES = [*"aet   \n\t\r019.,'é中😀", "the", "'LL", "ing", "e\u0301"]
TEXTS = PROSE + ["".join(random.Random(seed).choices(PIECES, k=1 + seed % 30)) for seed in range(300)]


def vocabulary(architecture=None, **lists):
    header = {f"tokenizer.ggml.{key}": value for key, value in lists.items()}
    return GgufVocabulary(Metadata(header | {"general.architecture": architecture}, ""))


def test_byte_level_bpe_equals_the_real_tokenizer():
    original = Tokenizer(ModelFiles(REAL_MODEL)).core
    tokens, added = list(map(original.id_to_token, range(49152))), added_tokens(original)
    made = vocabulary(
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[TokenType.CONTROL if at in added else TokenType.NORMAL for at in range(len(tokens))],
        merges=json.loads(ModelFiles(REAL_MODEL).require("tokenizer.json").read_bytes())["model"]["merges"],
    )
    assert made.end_ids == {0, 2}
    for text in [*TEXTS, "<|im_start|>user\nhi<|im_end|>\n"]:
        ids = original.encode(text).ids
        assert made.core.encode(text).ids == ids
        assert made.core.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "LL", " payNow", " 12345", "!", "\n"]),
        ("llama-bpe", ["I", "'LL", " payNow", " ", "123", "45", "!\n"]),
        ("qwen2", ["I", "'LL", " payNow", " ", *"12345", "!\n"]),
        ("qwen35", ["I", "'LL", " कमाल", " ", *"12", "!\n"]),
        ("minicpm5", ["I", "'LL", " payNow", " ", "123", "45", "!\n"]),
        ("tekken", ["I", "'LL", " pay", "Now", " ", *"12345", "!\n"]),
        ("default", ["I", "'", "LL", " payNow", " ", "123", "45", "!", "\n"]),
        ("deepseek-coder", ["I", "'", "LL", " payNow", " ", *"12345", "!", "\n"]),
        ("deepseek-llm", ["I", "'", "LL", " payNow", " ", "12345", "!", "\n"]),
        ("gpt-4o", ["I'LL", " pay", "Now", " ", "123", "45", "!\n"]),
    ],
)
def test_each_family_cuts_words_its_own_way(pre, words):
    """In a vocabulary where any stretch of the text merges into one token, only the cuts keep tokens apart."""
    text = "".join(map(SPELLING.get, "".join(words).encode()))
    tokens = sorted(
        {text[start:end] for end in range(len(text) + 1) for start in range(end)}, key=lambda t: (len(t), t)
    )
    merges = [f"{token[:at]} {token[at:]}" for token in tokens for at in range(1, len(token))]
    core = vocabulary(model="gpt2", pre=pre, tokens=tokens, merges=merges).core
    assert [core.decode([token]) for token in core.encode("".join(words)).ids] == words


@pytest.mark.parametrize("spaced", [True, False], ids=["as Llama 2", "as Gemma"])
def test_sentence_piece_equals_its_library(spaced):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=trained,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        add_dummy_prefix=spaced,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    made = vocabulary(
        model="llama",
        tokens=original.id_to_piece(list(range(900))),
        scores=original.get_score(list(range(900))),
        token_type=[TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 641,
        bos_token_id=1,
        add_space_prefix=spaced,
    )
    for text in TEXTS:
        ids = original.encode(text, add_bos=True)
        assert made.core.encode(text).ids == ids
        assert made.core.decode(ids) == text


@pytest.mark.parametrize(("architecture", "ids"), [("llama", [1, 3, 4, 2, 3]), ("phi3", [1, 3, 4, 2])])
def test_a_family_decides_which_tags_swallow_the_space_after_them(architecture, ids):
    made = vocabulary(
        architecture,
        model="llama",
        tokens=["<unk>", "<s>", "<|end|>", "▁", "a"],
        scores=[0] * 5,
        token_type=[TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.NORMAL] * 2,
        add_space_prefix=False,
    )
    assert made.core.encode("<s> a<|end|> ").ids == ids


def test_gemma_4_merges_as_its_list_says_and_always_starts_a_text():
    tokens = ["<bos>", "<turn|>", "▁", "a", "b", "ab", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [TokenType.CONTROL] * 2 + [TokenType.NORMAL] * 5 + [TokenType.BYTE] * 256
    lists = {"tokens": tokens, "token_type": kinds, "merges": ["▁ a", "a b"]}
    made = vocabulary(model="gemma4", bos_token_id=0, add_bos_token=False, **lists)
    assert made.core.encode("ab ab!").ids == [0, 5, 6, 4, 7 + ord("!")]
    assert made.end_ids == {1}


def test_qwens_text_is_composed_first_as_in_its_own_tokenizer():
    tokens = [*SPELLING.values(), "ab"]
    for pre, composes in ("qwen35", True), ("qwen2", True), ("llama-bpe", False):
        core = vocabulary(model="gpt2", pre=pre, tokens=tokens, merges=["a b"]).core
        assert (core.encode("e\u0301").ids == core.encode("é").ids) == composes


def test_smollm3_takes_a_word_whole_though_its_file_does_not_say_so():
    lists = {"model": "gpt2", "pre": "smaug-bpe", "tokens": ["a", "b", "c", "ab", "abc"], "merges": ["a b"]}
    assert [vocabulary(name, **lists).core.encode("abc").ids for name in ("smollm3", "llama")] == [[4], [3, 2]]


def test_the_end_of_a_thought_does_not_end_gpt_osss_answer():
    assert vocabulary(model="gpt2", pre="gpt-4o", tokens=["<|end|>", "<|return|>", "<|call|>"], merges=[]).end_ids == {
        1,
        2,
    }


def test_a_file_that_does_not_say_how_it_cuts_words_is_refused():
    with pytest.raises(ModelError, match="pre is missing"):
        vocabulary(model="gpt2", tokens=["a"], merges=[])


def test_a_merge_that_is_longer_than_any_token_is_named(capfd):
    with pytest.raises(ModelError, match="'éé éé', which is no token"):
        vocabulary(model="gpt2", pre="gpt-2", tokens=["éé", "abcde"], merges=["éé éé"])
    assert not capfd.readouterr().err
