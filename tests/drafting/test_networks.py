"""What every draft network must bear."""

import random

import pytest
from support.assistant import Assistant, gemma4
from support.blocks import Block
from support.eagle import Eagle
from support.families import HYBRIDS, saved, tiny_model
from support.heads import SPRIG, random_heads, save_heads
from support.mtp import WithMtp

from forerun import LLM
from forerun.core.gate import Gate
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint

PROMPTS = ["x", "abc" * 50, "Once upon a time, " * 5]
DESIGNS = {"sprig heads": SPRIG, "medusa heads": Design("medusa"), "clover2 heads": Design("clover2")}


def model_with(network, folder):
    """A model's folder, and the options that give it this network."""
    if network == "MTP layer":
        return WithMtp(next(iter(HYBRIDS))).saved(folder / "model"), {}
    if network == "Gemma 4 assistant":
        return saved(target := gemma4(), folder / "model"), {"heads": Assistant(target).saved(folder / "heads")}
    model = saved(target := tiny_model(num_hidden_layers=6), folder / "model")
    if network == "draft model":
        return model, {"draft_model": model}
    if network == "EAGLE-3 heads":
        return model, {"heads": Eagle(target).saved(folder / "heads")}
    if network == "DSpark drafter":
        return model, {"heads": Block(target, "dspark", "deepspec").saved(folder / "heads")}
    checkpoint = Checkpoint(model)
    return model, {"heads": save_heads(folder / "heads", checkpoint, random_heads(checkpoint, DESIGNS[network])).name}


@pytest.mark.parametrize(
    "network", [*DESIGNS, "EAGLE-3 heads", "MTP layer", "draft model", "DSpark drafter", "Gemma 4 assistant"]
)
def test_any_work_may_be_refused_at_any_time(tmp_path, monkeypatch, network):
    """Drafting, the reading of states, catching up and each round, in a batch and on reused prefixes."""
    (model, settings), rng, ranked = model_with(network, tmp_path), random.Random(0), []
    options = {"max_tokens": 90, "ignore_eos": True, "temperature": 0.7, "seed": 1}
    expected = [output.token_ids for output in LLM(model, drafter="none", threads=1).generate_batch(PROMPTS, **options)]
    llm = LLM(model, tree_nodes=6, threads=1, **settings)
    drafting = llm._runner._tenants.usual_network.network
    monkeypatch.setattr(drafting, "rank", lambda queries, rank=drafting.rank: ranked.append(1) or rank(queries))
    for chance in 0.3, 0.6, 0.9:
        monkeypatch.setattr(Gate, "admits", lambda *_, chance=chance, **__: rng.random() < chance)
        outputs = llm.generate_batch(PROMPTS, **options)
        assert [output.token_ids for output in outputs] == expected
    assert (len(ranked) > 50, outputs[0].stats.drafters[-1]) == (True, network)
