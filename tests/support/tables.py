"""A short answer that leaves a draft table, and what a table holds."""

from forerun import LLM
from forerun.drafting.tables.file import SLOT, TableFile
from forerun.drafting.tables.store import stored_tables


def ask(model, prompt="one", **settings):
    with LLM(model, tree_nodes=6, **{"learn": True} | settings) as llm:
        return llm.generate(prompt, max_tokens=60, logit_bias={257: -100})


def keys_in(path):
    return set(TableFile.read(path).slots.view(SLOT)["key"].ravel().tolist())


def stored_keys():
    [path] = stored_tables()
    return keys_in(path)
