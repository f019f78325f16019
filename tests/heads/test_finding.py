"""The drafter that a model gets with nothing to pass."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.blocks import Block
from support.eagle import Eagle
from support.fakes import new_request
from support.families import native, saved, tiny_model
from support.gguf_models import write_gguf
from support.heads import assert_ranks_paths, network_of
from support.mtp import WithMtp
from support.ollama_store import add_to_ollama

from forerun import LLM, InputError, ModelError
from forerun.checkpoint.companions import choose_companion
from forerun.checkpoint.files import ModelFiles
from forerun.heads.files import read_heads
from forerun.heads.published.finding import known_pair


@pytest.fixture(scope="module")
def target():
    return tiny_model("qwen3", num_hidden_layers=6, hidden_size=64)


def network_for(model, **options):
    with LLM(model, threads=1, **options) as llm:
        return llm.generate("a", 2).stats.drafters[-1]


@pytest.mark.parametrize(
    ("files", "model", "chosen"),
    [
        (["dspark-M-BF16.gguf", "dspark-M-Q8_0.gguf", "dspark-M-Q2_K.gguf"], "M-Q4_0.gguf", "dspark-M-Q8_0.gguf"),
        (["eagle3-M.gguf", "mtp-M.gguf", "DFlash-M.GGUF", "mmproj-M.gguf"], "M-Q4_0.gguf", "DFlash-M.GGUF"),
        (["mtp-any.gguf", "M-UD-Q8_K_XL.gguf"], "M-Q4_0.gguf", "mtp-any.gguf"),
        (["mtp-any.gguf", "Other-Q4_0.gguf"], "M-Q4_0.gguf", ""),
        (["dspark-Q3-4B.gguf", "mtp-Q3.5-4B.gguf", "Q3-4B.gguf"], "Q3.5-4B-Q4_K_M.gguf", "mtp-Q3.5-4B.gguf"),
        (["dspark-Big-1.gguf", "Big-1.gguf"], "Big-14B.gguf", ""),
        (["mtp-M.gguf", "Q8_0/dspark-M.gguf"], "Q4_0/M-Q4_0-00001-of-00002.gguf", "mtp-M.gguf"),
        (["dflash/config.json", "mtp-M.gguf", "config.json"], "", "dflash/"),
        (["../dspark-M.gguf", "dspark-M.gguf.part"], "M.gguf", ""),
    ],
)
def test_the_best_drafter_that_is_the_models_own_is_chosen(files, model, chosen):
    assert choose_companion([*files, model], model, local=False) == chosen


def test_one_beside_a_gguf_file_is_used_unless_told_otherwise(target, tmp_path, home):
    model = write_gguf(tmp_path / "M-F32.gguf", target)
    Block(target, "dspark", "deepspec").gguf(tmp_path / "dspark-M-Q8_0.gguf", "Q8_0")
    assert [network_for(one) for one in (model, tmp_path)] == ["DSpark drafter"] * 2
    assert network_for(model, drafter="dspark") == "DSpark drafter"
    assert network_for(model, heads=False) == "copying"
    assert network_for(model, heads=Eagle(target).gguf(tmp_path / "other.gguf")) == "EAGLE-3 heads"
    with pytest.raises(InputError, match="'dflash' needs heads"):
        LLM(model, drafter="dflash")


def test_one_in_a_folder_within_the_models_is_used(target, tmp_path):
    Block(target, "dflash").saved(saved(target, tmp_path / "model") / "dflash")
    assert network_for(tmp_path / "model") == "DFlash drafter"
    assert network_for(tmp_path / "model", backend="torch", device="cpu") == "copying"


def test_one_in_ollamas_manifest_is_used_and_listed(target, tmp_path, cli):
    model, draft = write_gguf(tmp_path / "m", target), Block(target, "dflash2").gguf(tmp_path / "d")
    add_to_ollama(
        tmp_path / "ollama", "registry.ollama.ai/library/m/4b", model=model.read_bytes(), draft=draft.read_bytes()
    )
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/m/bare", model=model.read_bytes())
    assert [network_for(name) for name in ("m:4b", "m:bare")] == ["DFlash2 drafter", "copying"]
    assert [line.split()[-1] for line in cli("list")[1].splitlines()] == ["DRAFTER", "dflash2", "-"]


@pytest.mark.parametrize("damage", ["another model's", "cut short", "no drafter"])
def test_a_found_one_that_cannot_run_is_named_and_the_model_runs(target, tmp_path, damage):
    model, drafter = write_gguf(tmp_path / "M.gguf", target), tmp_path / "dflash-M.gguf"
    Block(tiny_model("qwen3") if damage == "another model's" else target, "dflash", outputs=(0,)).gguf(drafter)
    if damage != "another model's":
        drafter.write_bytes(drafter.read_bytes()[:-999] if damage == "cut short" else model.read_bytes())
    with pytest.warns(UserWarning, match=r"drafter is not used: .*dflash-M\.gguf"):
        assert network_for(model) == "copying"


def test_neither_the_model_nor_its_drafter_is_read_whole_at_a_second_start(target, tmp_path, monkeypatch):
    model = write_gguf(tmp_path / "M.gguf", target)
    Block(target, "dflash").gguf(tmp_path / "dflash-M.gguf")
    network_for(model)
    monkeypatch.delattr("forerun.checkpoint.source_file.SourceFile.digest")
    assert network_for(model) == "DFlash drafter"


def _split_mtp(whole, folder, name="mtp-M.gguf"):
    """As llama.cpp's converter writes the two."""
    whole.gguf(folder / name, lambda name: not name.startswith("blk.") or name.startswith("blk.4."))
    return whole.gguf(folder / "M.gguf", lambda name: not name.startswith("blk.4."))


def test_an_mtp_layer_in_a_gguf_file_of_its_own_ranks_as_within_the_model(tmp_path):
    backend = native(model := _split_mtp(whole := WithMtp("qwen3_5_text"), tmp_path))
    network = network_of(backend, read_heads(tmp_path / "mtp-M.gguf"))
    assert_ranks_paths(backend, network, new_request(list(range(40))), whole.probabilities)
    assert [network_for(model, mtp=mtp) for mtp in (True, False)] == ["MTP layer", "copying"]
    shutil.move(tmp_path / "mtp-M.gguf", tmp_path / "elsewhere")
    assert [network_for(model), network_for(model, draft_model=tmp_path / "elsewhere")] == ["copying", "MTP layer"]
    with pytest.raises(ModelError, match="is for a qwen35 of 4 layers"):
        LLM(saved(tiny_model("qwen3"), tmp_path / "other"), heads=tmp_path / "elsewhere")


def test_an_mtp_layer_in_safetensors_of_its_own_is_used(tmp_path):
    tensors = load_file(path := WithMtp("qwen3_5_text").saved(tmp_path / "model") / "model.safetensors")
    for file, is_mtp in (path, False), (path.with_name("mtp.safetensors"), True):
        save_file({name: values.clone() for name, values in tensors.items() if name.startswith("mtp.") == is_mtp}, file)
    assert network_for(path.parent) == "MTP layer"


@pytest.mark.parametrize(
    ("name", "stated", "pair"),
    [
        ("Qwen3-4B-Q4_K_M.gguf", "", "dspark_qwen3_4b"),
        ("Qwen_Qwen3-8B-UD-IQ4_XS.gguf", "", "dspark_qwen3_8b"),
        ("gemma-4-E2B-it-BF16.gguf", "", "gemma-4-E2B-it-assistant"),
        ("gpt-oss-20b-mxfp4.gguf", "", "gpt-oss-20b-DFlash"),
        ("model.gguf", "Qwen3 14B", "dspark_qwen3_14b"),
        ("Qwen3-4B-Instruct-2507-Q4_K_M.gguf", "Qwen3 4B", None),
        ("Qwen3-4B-Base.gguf", "", None),
    ],
)
def test_a_pair_is_known_by_the_models_own_name(tmp_path, name, stated, pair):
    found = known_pair(ModelFiles(write_gguf(tmp_path / name, header={"general.name": stated or None})))
    assert found is None if pair is None else pair in found


@pytest.mark.parametrize("name", ["Qwen/Qwen3-4B", "hf.co/unsloth/Qwen3-4B-GGUF:Q4_K_M", "o/r/Qwen3-4B-Q8_0.gguf"])
def test_a_pair_is_known_by_any_spelling_on_the_hub(tiny, name):
    assert known_pair(ModelFiles(tiny), name) == "deepseek-ai/dspark_qwen3_4b_block7"
