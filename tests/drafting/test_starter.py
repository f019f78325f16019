"""The table that any tokenizer starts with."""

import numpy as np
import pytest
from support.fakes import new_request
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from forerun.drafting.auto import AutoDrafter
from forerun.drafting.tables import starter
from forerun.drafting.tables.starter import ANSWERS, starter_table, translated
from forerun.drafting.tables.store import stored_tables

DIGEST = "0123456789abcdef"
UNSEEN = (
    "There are several ways to keep a small garden healthy. First, make sure that the soil is not too dry. "
    "It is also important to note that some plants need more light than others. For example, if you have a lot of "
    "shade, you can use a variety of ferns. On the other hand, tomatoes are known for their love of the sun."
)


@pytest.fixture(scope="module")
def few_answers(tmp_path_factory):
    """The first of those that ship, and their text."""
    with np.load(ANSWERS) as stored:
        arrays = {name: stored[name][: stored["ends"][299]] for name in ("written", "ranked", "levels")}
        arrays |= {"pieces": stored["pieces"], "ends": stored["ends"][:300]}
    np.savez(path := tmp_path_factory.mktemp("answers") / "answers.npz", **arrays)
    pieces = arrays["pieces"].tobytes().decode().split("\0")
    return path, "".join(pieces[index] for index in arrays["written"])


@pytest.fixture(scope="module", params=["bytes", "trimmed offsets", "SentencePiece"])
def tokenizer(request, few_answers):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if request.param == "trimmed offsets":
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    if request.param == "SentencePiece":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.normalizer = normalizers.NFKC()
    tokenizer.train_from_iterator([few_answers[1]], trainers.BpeTrainer(vocab_size=4500, show_progress=False))
    return tokenizer


@pytest.fixture(autouse=True)
def from_few_answers(few_answers, monkeypatch):
    monkeypatch.setattr(starter, "ANSWERS", few_answers[0])


def right_drafts(tokenizer, table):
    """Of the first, along a text."""
    drafter, tokens = AutoDrafter(tokenizer.get_vocab_size()), tokenizer.encode(UNSEEN).ids
    table.add_to(drafter.core)
    request, right = new_request(tokens[:1]), 0
    for token in tokens[1:]:
        right += drafter.propose([request], 2, 0)[0].tokens[1:] == [token]
        request.tokens.append(token)
    return right / len(tokens)


def test_it_drafts_new_text_far_better_than_an_empty_table(tokenizer):
    assert right_drafts(tokenizer, starter_table(DIGEST, tokenizer)) > 0.1 + right_drafts(
        tokenizer, starter_table("", None)
    )


def test_each_ranking_belongs_to_the_place_of_its_token(tokenizer, few_answers):
    tokens, top = translated(tokenizer, few_answers[0])
    assert (top.tokens[:, 0] == tokens[1:]).mean() > 0.75  # a third of the answers are greedy, and the rest nearly
    assert top.probabilities.sum(1).max() < 1.05


def test_it_is_built_once_and_again_if_it_is_damaged(tokenizer, monkeypatch):
    built = []
    monkeypatch.setattr(starter, "translated", lambda *given: built.append(1) or translated(*given))
    first = starter_table(DIGEST, tokenizer).slots
    assert (np.array_equal(starter_table(DIGEST, tokenizer).slots, first), len(built)) == (True, 1)
    [path] = stored_tables()
    path.write_bytes(path.read_bytes()[:-99])
    for _ in range(2):
        assert (np.array_equal(starter_table(DIGEST, tokenizer).slots, first), len(built)) == (True, 2)


def test_a_home_that_cannot_be_written_still_gets_one(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "file" / "home"))
    assert len(starter_table(DIGEST, tokenizer).slots) > 10_000
