"""The native heads against the PyTorch ones."""

import numpy as np
import pytest
from support.families import saved, tiny_model
from support.gguf_models import write_gguf
from support.heads import DESIGNS, label, probabilities_of, random_student, save_student, states_of
from support.models import load

from forerun.core.protocols import Feed
from forerun.heads.design import Design


def loaded(tiny, tmp_path, design, quant="none", threads=1):
    model = load(tiny, quant, threads)
    student = random_student(model.checkpoint, design)
    return model.backend, student, model.backend.load_heads(save_student(tmp_path / "heads", model.checkpoint, student))


def text(length, seed):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def assert_ranks(top, row, expected):
    np.testing.assert_allclose(top.probabilities[row], np.sort(expected)[:-9:-1], rtol=2e-3)
    np.testing.assert_allclose(top.probabilities[row], expected[top.tokens[row]], rtol=2e-3)


@pytest.mark.parametrize("design", DESIGNS, ids=label)
def test_every_level_of_a_batch_equals_pytorch(tiny, tmp_path, design):
    backend, student, heads = loaded(tiny, tmp_path, design, threads=2)
    texts, roots = [text(90, 0), text(20, 1)], [70, 9]
    states = [states_of(backend, tokens) for tokens in texts]
    caches = [heads.open(), heads.open()]
    assert len(heads.start([Feed.chain(caches[0], texts[0][1:61], 0)], states[0][:60]).tokens) == 0
    runs = [Feed.chain(caches[0], texts[0][61:72], 1), Feed.chain(caches[1], texts[1][1:11], 1)]
    top = heads.start(runs, np.concatenate([states[0][60:71], states[1][:10]]))

    expected = [probabilities_of(student, backend, tokens) for tokens in texts]
    rows = [0, 1]
    for level in range(design.depth):
        if level:  # the texts change places, with a decoy between them
            tokens = [texts[1][roots[1] + level + 1], 7, texts[0][roots[0] + level + 1]]
            top, rows = heads.descend([rows[1], rows[0], rows[0]], tokens), [2, 0]
        for index, row in enumerate(rows):
            assert_ranks(top, row, expected[index][level, roots[index]])
    with pytest.raises(ValueError, match="no further head"):
        heads.descend([0], [1])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("write", [saved, lambda model, path: write_gguf(path, model)], ids=["safetensors", "GGUF"])
def test_heads_on_other_families_equal_pytorch(tmp_path, family, write):
    model = tiny_model(family, partial_rotary_factor=0.5) if family == "phi3" else tiny_model(family)
    backend, student, heads = loaded(write(model, tmp_path / "model"), tmp_path, Design("clover2"))
    tokens = text(40, 3)
    top = heads.start([Feed.chain(heads.open(), tokens[1:], 1)], states_of(backend, tokens[:-1]))
    assert_ranks(top, 0, probabilities_of(student, backend, tokens)[0, -1])


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_quantised_heads_stay_close(tiny, tmp_path, quant):
    backend, student, heads = loaded(tiny, tmp_path, Design("clover2"), quant)
    tokens = text(100, 2)
    top = heads.start([Feed.chain(heads.open(), tokens[1:], 99)], states_of(backend, tokens[:-1]))
    best = probabilities_of(student, backend, tokens)[0].argmax(1)
    assert (top.tokens[:, 0] == best).mean() > 0.5
    assert (top.tokens == best[:, None]).any(1).mean() > 0.95


def test_a_callers_mistakes_are_errors(tiny, tmp_path):
    backend, _, heads = loaded(tiny, tmp_path, Design("clover"))
    states = states_of(backend, [1, 2])
    with pytest.raises(ValueError, match="not a row of the last level"):
        heads.descend([0], [1])
    with pytest.raises(ValueError, match="one hidden state"):
        heads.start([Feed.chain(heads.open(), [1], 1)], states)
    with pytest.raises(ValueError, match="another model"):
        heads.start([Feed.chain(backend.open(), [1, 2], 1)], states)
    heads.start([Feed.chain(heads.open(), [1, 2], 1)], states)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        heads.descend([0], [backend.vocab_size])
