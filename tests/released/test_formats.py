"""The files beside this one were stored by a release, for the tiny model. They are never written again."""

import shutil
from pathlib import Path

from forerun import LLM
from forerun.drafters.table_file import SLOT, TableFile
from forerun.drafters.table_store import stored_tables

HERE = Path(__file__).parent


def steps_for_60_tokens(model, prompt, **settings):
    with LLM(model, tree_nodes=6, **settings) as llm:
        return llm.generate(prompt, max_tokens=60, logit_bias={257: -100}).stats.steps


def keys_in(path):
    return set(TableFile.read(path).slots.view(SLOT)["key"].ravel().tolist())


def test_a_table_of_format_1_still_knows_its_answer_and_stays_whole(tiny):
    cold = steps_for_60_tokens(tiny, "one")
    [path] = stored_tables()
    shutil.copy(HERE / "table-1.npz", path)
    assert steps_for_60_tokens(tiny, "one") < 0.7 * cold
    steps_for_60_tokens(tiny, "two")
    assert keys_in(path) > keys_in(HERE / "table-1.npz")


def test_heads_of_format_1_still_guess_well(tiny):
    chat = [{"role": "user", "content": "one"}]
    assert steps_for_60_tokens(tiny, chat, drafter="clover2", heads=HERE / "heads-1") < 42
