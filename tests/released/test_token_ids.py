"""token-ids-1.json holds release 0.1.0's answers on the native back end, for models whose weights NumPy draws.
token-ids-2.json replaces those of the K formats, whose activations now have one scale for 256 (docs/models.md).

The answers survived random shifts of the logits by 1e-4, so the last bit of a logarithm decides none.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from released.common import load
from support.families import tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import CONFIG, random_tensors

FROZEN = json.loads(Path(__file__).with_name("token-ids-1.json").read_text())
FROZEN["ids"] |= json.loads(Path(__file__).with_name("token-ids-2.json").read_text())
GGUF_TYPES = {"gguf mixed": mixed, "gguf Q4_0": "Q4_0"}


def write_drawn_gguf(path, types):
    model = tiny_model(**WIDE)
    drawn = random_tensors(CONFIG | WIDE | {"num_attention_heads": 4})
    model.load_state_dict({name: torch.tensor(values) for name, values in drawn.items()})
    return write_gguf(path, model, types)


def test_numpy_still_draws_the_same_weights():
    """If this fails, the models have changed, and the failures below are not the engine's."""
    drawn = b"".join(values.astype(np.float16).tobytes() for values in random_tensors(CONFIG).values())
    assert hashlib.sha256(drawn).hexdigest()[:16] == FROZEN["weights"]


@pytest.mark.parametrize("name", FROZEN["ids"])
@pytest.mark.parametrize("drafting", [{"drafter": "none"}, {"tree_nodes": 6}], ids=["plain", "auto"])
def test_token_ids_are_the_release_s(tiny, tmp_path, name, drafting):
    if name in GGUF_TYPES:
        llm = load(write_drawn_gguf(tmp_path / "model.gguf", GGUF_TYPES[name]), **drafting)
    else:
        llm = load(tiny, quant=name, backend="native", **drafting)
    for case, expected in zip(FROZEN["cases"], FROZEN["ids"][name], strict=True):
        bias = dict(case.get("logit_bias", ()))
        assert llm.generate(**case | {"logit_bias": bias}, max_tokens=24).token_ids == expected, case
