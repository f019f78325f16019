"""Published drafters on the hub, through the real command and a mock of the hub."""

import re
from types import SimpleNamespace

import pytest
from support.blocks import Block
from support.families import saved, tiny_model
from support.gguf_models import write_gguf
from support.hub_mirror import listing, mirror, use_mirror
from support.models import forerun

PAIR = "deepseek-ai/dspark_qwen3_4b_block7"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("served"), tiny_model("qwen3", num_hidden_layers=4, hidden_size=64)
    saved(target, folder / "Qwen/Qwen3-4B")
    (block := Block(target, "dspark", "deepspec")).saved(folder / PAIR)
    block.saved(saved(target, folder / "owner/with-folder") / "dspark")
    (folder / "owner/M-GGUF").mkdir()
    write_gguf(folder / "owner/M-GGUF/M-Q4_K_M.gguf", target)
    for kind in "F16", "Q8_0":
        block.gguf(folder / f"owner/M-GGUF/dspark-M-{kind}.gguf", kind)
    return folder


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    state = SimpleNamespace(asked=[], cache=tmp_path / "hub")

    def respond(path, headers):
        state.asked.append(path)
        if found := re.match("/api/models/([^/]+/[^/]+)/tree/main", path):
            return listing(files / found[1], tmp_path / "listing")
        found = re.match("/([^/]+/[^/]+)/resolve/main/(.*)", path)
        return files / found[1] / found[2] if found else 404

    with mirror(respond) as port:
        use_mirror(monkeypatch, state.cache, port)
        yield state


def succeeding(*words):
    status, output, errors = forerun(*words)
    assert status == 0, errors
    return output + errors


def run(model, *words):
    return succeeding("run", model, "hi", "--max-tokens", 8, *words)


def weights(hub):
    return sorted(
        path.name for path in hub.cache.glob("hub/*/snapshots/**/*") if path.suffix in (".gguf", ".safetensors")
    )


@pytest.mark.parametrize(
    ("model", "fetched"),
    [("owner/M-GGUF", ["M-Q4_K_M.gguf", "dspark-M-Q8_0.gguf"]), ("owner/with-folder", ["model.safetensors"] * 2)],
)
def test_one_in_the_models_repository_comes_and_goes_with_it(hub, home, model, fetched):
    run(model, "--drafter", "none")
    assert weights(hub) == fetched[:1]
    assert ("DSpark drafter" in run(model), weights(hub)) == (True, fetched)
    hub.asked.clear()
    assert "DSpark drafter" in run(model)
    [_, row] = succeeding("list").splitlines()
    assert (row.startswith(model), row.split()[-1], hub.asked) == (True, "dspark", [])
    succeeding("rm", model)
    assert (weights(hub), [path for path in home.rglob("*") if path.is_file() and path.suffix != ".lock"]) == ([], [])


def test_a_known_pair_is_named_and_downloaded_only_when_asked_and_from_then_on_found(hub):
    advice = f"`forerun pull Qwen/Qwen3-4B --with-drafter` downloads {PAIR}"
    assert (run("Qwen/Qwen3-4B").count(advice), succeeding("pull", "Qwen/Qwen3-4B").count(advice)) == (1, 1)
    assert f"--with-drafter pulls {PAIR}" in succeeding("list")
    assert not any("deepseek" in path for path in hub.asked)
    assert f"its DSpark drafter is ready: {PAIR}" in succeeding("pull", "Qwen/Qwen3-4B", "--with-drafter")
    hub.asked.clear()
    told = run("Qwen/Qwen3-4B")
    assert ("DSpark drafter" in told, advice in told) == (True, False)
    assert (succeeding("list").splitlines()[-1].split()[-1], hub.asked) == (PAIR, [])
    succeeding("rm", PAIR)
    assert advice in run("Qwen/Qwen3-4B")


def test_pull_says_when_it_knows_none(tiny, cli):
    status, _, errors = cli("pull", tiny, "--with-drafter")
    assert (status, "no published drafter is known" in errors) == (1, True)


def test_bench_races_the_models_own_drafter_and_says_what_it_gains(files, cli, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("hi\n")
    status, output, _ = cli("bench", "-m", files / "owner/with-folder", "--prompts", prompts, "--max-tokens", 8)
    assert (status, "auto+dspark" in output) == (0, True)
    assert re.search(r"The drafter dspark (pays|does not pay) here: with it, auto ran at [\d.]+x", output)
