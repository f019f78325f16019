"""Packs a model's answers as the text that starts every tokenizer's table: pack_answers.py MODEL FEATURES

FEATURES is a folder that `forerun train --features` has kept. docs/architecture.md says which prompts it was made from.
"""

import sys
from pathlib import Path

import numpy as np

from forerun.checkpoint.files import ModelFiles
from forerun.drafting.tables.starter import ANSWERS
from forerun.text.tokenizer import Tokenizer
from forerun.train.features import PassageShard, Use

RANKS = 4
FAINTEST = 0.04


def answers_in(folder):
    """Each answer's tokens, and what the model ranked in each one's place."""
    for path in sorted(Path(folder).glob("training-*.safetensors")):
        nodes = PassageShard(path).nodes()
        for number in np.unique(nodes.texts):
            rows = np.flatnonzero((nodes.texts == number) & (nodes.uses == Use.ANSWER))
            yield nodes.tokens[rows], nodes.top_tokens[rows - 1, :RANKS], nodes.top_probabilities[rows - 1, :RANKS]


def main(model, folder):
    core = Tokenizer(ModelFiles(model)).core
    pieces = [core.decode([token]) for token in range(core.get_vocab_size())]
    is_text = np.array([bool(piece) and not {"\0", "\ufffd"} & set(piece) for piece in pieces])  # not half a character
    answers = [answer for answer in answers_in(folder) if len(answer[0]) and is_text[answer[0]].all()]
    written, ranked, probabilities = map(np.concatenate, zip(*answers, strict=True))
    kept = (probabilities >= FAINTEST) & is_text[ranked]
    used, places = np.unique([written, *np.where(kept, ranked, written[:, None]).T], return_inverse=True)
    places = places.reshape(1 + RANKS, -1).astype(np.uint16)
    np.savez_compressed(
        ANSWERS,
        pieces=np.frombuffer("\0".join(pieces[token] for token in used).encode(), np.uint8),
        written=places[0],
        ranked=np.where(kept, places[1:].T, 0).astype(np.uint16, order="F"),  # columns of like values pack better
        levels=(kept * np.round(probabilities.astype(np.float32) * 51) * 5).astype(np.uint8, order="F"),
        ends=np.cumsum([len(answer[0]) for answer in answers]),
    )
    print(f"{len(answers):,} answers, {len(written):,} tokens, {ANSWERS.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
