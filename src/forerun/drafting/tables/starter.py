"""What a new table starts from. SmolLM2's tokenizer has a table of its own, and any other gets one made from text.

docs/architecture.md says where both files come from.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from forerun import _native, storage
from forerun.core.protocols import TopK
from forerun.drafting.auto import TABLE_SLOTS, Use
from forerun.drafting.tables.file import TableFile
from forerun.errors import ForerunError
from forerun.ownership import TABLE

SMOLLM2_TABLE, SMOLLM2_TOKENIZER = Path(__file__).with_name("smollm2.npz"), "6dae5ca0dff9573b"
ANSWERS = Path(__file__).with_name("answers.npz")

_LEAST_VOCABULARY = 4096  # a smaller one spells words out, and a table of three tokens says little about those
_WITHIN_A_PIECE = 0.9  # the probability of a token that goes on with what SmolLM2 wrote as one
_LOCK_SECONDS = 5


def starter_table(digest: str, tokenizer: Tokenizer | None) -> TableFile:
    """Its calibrator suits any model. Without a tokenizer, that is all that it holds."""
    if digest == SMOLLM2_TOKENIZER:
        return TableFile.read(SMOLLM2_TABLE)
    if not tokenizer or tokenizer.get_vocab_size() < _LEAST_VOCABULARY:
        return _calibrator()
    path = storage.home() / "tables" / f"starter-{sha256(ANSWERS.read_bytes()).hexdigest()[:12]}.{digest}.npz"
    with suppress(ForerunError, OSError):
        return replace(_calibrator(), slots=TableFile.read(path).slots)
    table = replace(_calibrator(), slots=_slots_from_answers(tokenizer))
    # It is only a cache, so even a full disk is no reason to stop.
    with (
        suppress(ForerunError, OSError),
        storage.locked(path, _LOCK_SECONDS),
        storage.replacing(path, TABLE, durable=False) as file,
    ):
        table.write(file)
    return table


@cache
def _calibrator() -> TableFile:
    table = TableFile.read(SMOLLM2_TABLE)
    return replace(table, slots=table.slots[:0].copy())


def _first_tokens(tokenizer: Tokenizer, pieces: list[str]) -> NDArray[np.int32]:
    """The token with which each piece begins in the middle of a text, or -1."""
    before = {text: tokenizer.encode(text, add_special_tokens=False).ids for text in ("\n", "a")}
    firsts = np.full(len(pieces), -1, np.int32)
    for index, piece in enumerate(pieces):
        known = before[text := "\n" if piece[:1].isalpha() else "a"]  # one that does not run into the piece
        tokens = tokenizer.encode(text + piece, add_special_tokens=False).ids
        if tokens[: len(known)] == known and len(tokens) > len(known):
            firsts[index] = tokens[len(known)]
    return firsts


def translated(tokenizer: Tokenizer, answers: Path) -> tuple[list[int], TopK]:
    """The answers in this tokenizer's tokens, and after each but the last, what the model that wrote them ranked."""
    with np.load(answers) as stored:
        pieces = stored["pieces"].tobytes().decode().split("\0")
        written, ranked, levels, ends = (stored[name] for name in ("written", "ranked", "levels", "ends"))
    starts = np.cumsum([0, *np.array(list(map(len, pieces)))[written]])  # of each piece, in characters
    text, tokens, token_ends = "".join(map(pieces.__getitem__, written.tolist())), [], []
    for start, end in zip(starts[[0, *ends]].tolist(), starts[ends].tolist(), strict=False):
        encoding = tokenizer.encode(text[start:end], add_special_tokens=False)
        tokens += encoding.ids
        token_ends += [start + stop for _, stop in encoding.offsets]

    following, boundaries = np.array(tokens[1:], np.int32), np.array(token_ends[:-1])
    places = np.searchsorted(starts[:-1], boundaries).clip(max=len(written) - 1)
    candidates = _first_tokens(tokenizer, pieces)[ranked[places]]
    # The piece that was written stands for whichever token covers it here.
    candidates = np.where(ranked[places] == written[places, None], following[:, None], candidates)
    probabilities = levels[places] / np.float32(255) * (candidates >= 0)
    within = starts[places] != boundaries
    candidates[within, 0], probabilities[within] = following[within], 0
    probabilities[within, 0] = _WITHIN_A_PIECE
    padding = (0, 0), (0, _native.RANKS - ranked.shape[1])
    return tokens, TopK(np.pad(candidates.clip(0), padding), np.pad(probabilities, padding))


def _slots_from_answers(tokenizer: Tokenizer) -> NDArray[np.uint8]:
    tokens, top = translated(tokenizer, ANSWERS)
    core = _native.Drafter(max(*tokens, int(top.tokens.max())) + 1, TABLE_SLOTS, Use.ALL)
    draft = _native.Draft(core, [], 0, 0)
    draft.extend(tokens)
    draft.observe_prompt(len(tokens) - 1, *top)
    return TableFile.of(core).slots
