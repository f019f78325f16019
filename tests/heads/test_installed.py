"""How a model finds its heads."""

import shutil

import pytest
from support.families import HYBRIDS
from support.heads import random_heads, save_heads, sprig_for
from support.models import edit_json, write_model
from support.mtp import WithMtp
from support.servers import until

from forerun import LLM, InputError
from forerun.heads import installed
from forerun.heads.design import Design
from forerun.heads.files import TrainedHeads
from forerun.models.checkpoint import Checkpoint


@pytest.fixture
def fingerprint(tiny):
    return Checkpoint(tiny).fingerprint


@pytest.fixture
def shipped(tiny, fingerprint, tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "SHIPPED", tmp_path / "shipped")
    return sprig_for(tiny, tmp_path / "shipped" / f"2x72-{fingerprint}")


def network_in(llm):
    return llm.generate("one", 2).stats.drafters[2:]


def install(model, folder, architecture):
    checkpoint = Checkpoint(model)
    save_heads(folder, checkpoint, random_heads(checkpoint, Design(architecture, width=32 * (architecture == "sprig"))))
    return installed.install(folder, checkpoint.fingerprint, None)


@pytest.mark.parametrize("architecture", ["sprig", "medusa", "clover2"])
def test_installed_heads_are_found_and_can_be_turned_off(tiny, tmp_path, cli, architecture):
    with pytest.raises(InputError, match="has none"):
        LLM(tiny, drafter=architecture)
    install(tiny, tmp_path / "heads", architecture)
    other, found = write_model(tmp_path / "other", hidden_size=96), (f"{architecture} heads",)
    llms = LLM(tiny), LLM(tiny, "q4"), LLM(tiny, backend="torch", device="cpu"), LLM(tiny, heads=False), LLM(other)
    assert list(map(network_in, llms)) == [found, found, found, (), ()]
    assert LLM(tiny, drafter=architecture).generate("one", 2).stats.drafters == found
    with pytest.raises(InputError, match="has none"):
        LLM(tiny, drafter="clover")
    assert f"{architecture} heads for" in cli("heads", "info", "-m", tiny)[1]
    assert f"; drafters: table, copying, {architecture} heads;" in cli("run", tiny, "hi", "--max-tokens", 3)[2]
    assert "needs heads" in cli("run", tiny, "hi", "--drafter", architecture, "--no-heads")[2]
    (tmp_path / "prompts.txt").write_text("one")
    bench = "bench", "-m", tiny, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 4
    assert [f"auto+{architecture}" in cli(*bench, *more)[1] for more in ([], ["--no-heads"])] == [True, False]
    cli("heads", "clear")
    assert not network_in(LLM(tiny))


def test_shipped_heads_draft_until_others_are_installed(tiny, shipped, tmp_path, cli):
    assert (network_in(LLM(tiny)), network_in(LLM(tiny, heads=False))) == (("sprig heads",), ())
    assert "come with Forerun" in cli("heads", "info", "-m", tiny)[1]
    folder = install(tiny, tmp_path / "heads", "medusa")
    assert network_in(LLM(tiny)) == ("medusa heads",)
    (folder / "heads.safetensors").write_bytes(b"x" * 99)
    with pytest.warns(UserWarning, match="installed heads are not used"):
        assert network_in(LLM(tiny)) == ("sprig heads",)
    cli("heads", "clear")
    assert (shipped / "heads.safetensors").exists()


def test_a_fine_tune_of_the_same_size_does_not_get_shipped_heads(shipped, tmp_path):
    other = write_model(tmp_path / "other", edit=lambda tensors: tensors["model.norm.weight"].fill(1))
    assert not network_in(LLM(other))


def test_no_fingerprint_is_computed_where_no_heads_could_fit(tiny, monkeypatch):
    monkeypatch.setattr("forerun.models.checkpoint.fingerprint_of", lambda *_: pytest.fail("it was computed"))
    assert not network_in(LLM(tiny))


def test_heads_that_learned_from_records_draft_for_their_owner_alone(tiny, fingerprint):
    def owners():
        found = [installed.find_heads(Checkpoint(tiny).identity, tenant) for tenant in (None, "ann", "bob")]
        return [heads and heads.name.partition(".key-")[2] for heads in found]

    shared = sprig_for(tiny, installed.installed_folder(fingerprint, None))
    sprig_for(tiny, installed.installed_folder(fingerprint, "ann"))
    assert owners() == ["", "ann", ""]
    edit_json(shared / "heads.json", private=True)
    assert owners() == ["", "ann", None]


def test_tenants_with_the_same_heads_share_them(tiny, fingerprint):
    for tenant in None, "cy":
        sprig_for(tiny, installed.installed_folder(fingerprint, tenant))
    llm = LLM(tiny)
    own, ann, bob, cy = (llm._runner._tenants.preload(name).sources.rounds for name in (None, "ann", "bob", "cy"))
    assert own is ann is bob is not cy


@pytest.mark.parametrize("with_mtp", [False, True], ids=["plain", "MTP"])
def test_heads_come_change_and_go_in_the_middle_of_an_answer(tmp_path, monkeypatch, with_mtp):
    monkeypatch.setattr("forerun.runtime.tenants.FOLLOW_SECONDS", 0)
    settings, model = {"max_position_embeddings": 10**5}, tmp_path / "long"
    WithMtp(next(iter(HYBRIDS)), **settings).saved(model) if with_mtp else write_model(model, **settings)
    llm, options = LLM(model, tree_nodes=4), {"temperature": 0.2, "seed": 1, "ignore_eos": True}
    stream = llm.stream("one", None, **options)
    assert next(stream)
    [request] = llm._runner._live
    sources = llm._runner._tenants.sources_of(request)

    def has_drafted(name):
        network = (rounds := sources.rounds) and rounds.network
        return network and network.name == name and (context := network._contexts.get(request)) and context.carried

    for architecture in "sprig", "clover2":
        folder = install(model, tmp_path / architecture, architecture)
        until(lambda architecture=architecture: has_drafted(f"{architecture} heads"))
    shutil.rmtree(folder)
    until(lambda: has_drafted("MTP layer") if with_mtp else not sources.rounds)
    answer = request.answer
    stream.close()
    assert LLM(model, drafter="none").generate("one", len(answer), **options).token_ids == answer


def test_damaged_installed_heads_cost_one_warning(tiny, fingerprint):
    expected = LLM(tiny).generate("one").text
    (sprig_for(tiny, installed.installed_folder(fingerprint, None)) / "heads.safetensors").write_bytes(b"x" * 99)
    with pytest.warns(UserWarning, match="installed heads are not used") as caught:
        assert LLM(tiny).generate("one").text == expected
    assert len(caught) == 1


@pytest.mark.parametrize(("name", "shape"), [("SmolLM2-1.7B-Instruct", "24x2048"), ("SmolLM3-3B", "36x2048")])
def test_the_heads_that_ship_are_small_and_hold_nobodys_text(name, shape):
    [folder] = installed.SHIPPED.glob(f"{shape}-*")
    heads = TrainedHeads(folder)
    assert (heads.model_name, heads.private, len(list(installed.SHIPPED.iterdir()))) == (
        f"HuggingFaceTB/{name}",
        False,
        2,
    )
    assert folder.name == f"{shape}-{heads.config['model']['fingerprint']}"
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 16e6
