import random
from types import SimpleNamespace

import pytest
from support.vocabularies import TokenizerFile, byte_tokenizer

from forerun import InputError
from forerun.config import GenerationConfig
from forerun.text.answer import AnswerText


def streamed(core, tokens, stops=(), follows=()):
    """The text, and how many tokens it took. Checks that nothing released is ever taken back."""
    text, taken, released = AnswerText(SimpleNamespace(core=core), stops, follows), 0, []
    for token in tokens:
        taken += 1
        stopped = text.push(token)
        assert text.pieces[: len(released)] == released
        released = list(text.pieces)
        if stopped:
            break
    text.finish()
    assert len(text.pieces) == taken
    return "".join(text.pieces), taken


@pytest.fixture(scope="module")
def words():
    """Tokens of several characters, and SentencePiece's habit of dropping a text's first space."""
    vocabulary = ["a", "b", "ab", "▁a", "▁ba", "bab", "▁"]
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return TokenizerFile(vocabulary, decoder=decoder).core()


def test_the_text_ends_before_the_first_stop_string(words):
    rng = random.Random(0)
    for _ in range(500):
        tokens = [0, *rng.choices(range(7), k=12)]
        stops = ["".join(rng.choices("ab ", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 3))]
        texts = [words.decode(tokens[:count]) for count in range(14)]
        count = next((count for count, text in enumerate(texts) if any(stop in text for stop in stops)), 13)
        end = min((texts[count].index(stop) for stop in stops if stop in texts[count]), default=None)
        assert streamed(words, tokens, stops) == (texts[count][:end], count)


def test_a_continuation_keeps_its_first_space(words):
    assert streamed(words, [4, 0], follows=[0])[0] == " baa"
    assert streamed(words, [4, 0])[0] == "baa"


def test_characters_of_several_tokens_arrive_whole():
    core = byte_tokenizer().core()
    tokens = core.encode("a😀日本語é").ids
    for count in range(len(tokens) + 1):
        assert streamed(core, tokens[:count])[0] == core.decode(tokens[:count])
    assert streamed(core, tokens, ["本"]) == ("a😀日", 11)


def test_any_bytes_stream_to_the_whole_text():
    core, rng = byte_tokenizer().core(), random.Random(1)
    for _ in range(300):
        tokens = rng.choices(range(261), k=10)
        follows = core.encode(rng.choice(["", "x", "日本語", "\ufffd"])).ids
        assert streamed(core, tokens, follows=follows)[0] == core.decode(tokens)


def test_a_stray_byte_from_a_sentencepiece_model_is_one_bad_character():
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    core = TokenizerFile(["<0x0A>", "<0xE2>", "a"], decoder=decoder).core()
    assert streamed(core, [2, 0, 1, 2, 2])[0] == "a\n\ufffdaa"


@pytest.mark.parametrize("stop", ["", [""], [1], 5, ["x"] * 257, "x" * 1025], ids=lambda stop: str(stop)[:9])
def test_bad_stop_strings(stop):
    with pytest.raises(InputError, match="stop"):
        GenerationConfig(stop=stop)
