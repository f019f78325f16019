"""Forerun deletes and overwrites only what it can prove that it wrote."""

import io
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hub_mirror import mirror, use_mirror
from support.models import forerun, write_model
from support.servers import serving

from forerun import LLM

RELEASED = Path(__file__).parents[1] / "released"
CLEARED = ("table", "weights", "heads", "records", "history")
HISTORY = "\n# 2026-01-02 03:04:05.678901\n+my secret\n"
OLD, NEW = "a" * 40, "b" * 40


def strew(files):
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def surviving(files):
    return {path: path.read_bytes() for path in files if path.is_file()}


def everything_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def fill_home(tiny, home):
    """With a file of each kind that a `clear` removes."""
    with LLM(tiny, learn=True, progress=False, tree_nodes=2) as llm:
        llm.generate("one", 20)
    shutil.copytree(RELEASED / "records-1", home / "records", dirs_exist_ok=True)
    [records] = (RELEASED / "records-1").iterdir()
    shutil.copytree(RELEASED / "heads-2", home / "heads" / records.name, dirs_exist_ok=True)
    (home / "history").write_text(HISTORY)


def test_clear_removes_all_of_its_own_and_nothing_else(cli, tiny, home):
    fill_home(tiny, home)
    names = "records/2025-taxes/a.pdf heads/my-experiment/heads.json weights/pytorch_model-00001-of-00002.bin"
    strew(theirs := {home / name: b"theirs" for name in [*names.split(), "tables/results.v2.npz"]})
    statuses = [cli(command, "clear")[0] for command in CLEARED]
    assert surviving(theirs) == theirs
    assert statuses == [0] * len(CLEARED)
    assert {path for path in everything_in(home) if path.suffix != ".findings"} == theirs.keys()


def test_a_link_in_the_home_leads_to_no_deletion(cli, tiny, home, tmp_path):
    fill_home(tiny, home)
    for path in [*home.glob("heads/*"), *home.glob("records/*"), *home.glob("tables/*.npz")]:
        path.symlink_to(shutil.move(path, tmp_path / f"backup-{path.parent.name}"))
    kept = surviving(tmp_path / path for path in everything_in(tmp_path) - everything_in(home))
    assert [cli(command, "clear")[0] for command in CLEARED] == [0] * len(CLEARED)
    assert surviving(kept) == kept != {}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its branch is at the commit `state.main`, and it serves a commit by name if `state.knows_commits`."""
    served = {commit: write_model(tmp_path / "served" / commit) for commit in (OLD, NEW)}
    (served[OLD] / "merges.txt").write_text("for other programs")
    write_model(served[NEW], dtype="float16")
    state = SimpleNamespace(main=OLD, knows_commits=True, cache=tmp_path / "hf" / "hub")

    def respond(path, headers):
        found = re.match(f"/owner/tiny/resolve/(main{'|[ab]{40}' * state.knows_commits})/(.*)", path)
        return served[state.main if found[1] == "main" else found[1]] / found[2] if found else 404

    with mirror(respond) as port:
        use_mirror(monkeypatch, tmp_path / "hf", port)
        yield state


def other_program(*, offline):
    """The bytes of the files that it gets."""
    download = f"print(hub.hf_hub_download('owner/tiny', name, local_files_only={offline}))"
    code = f"import huggingface_hub as hub\nfor name in 'config.json', 'model.safetensors', 'merges.txt': {download}"
    paths = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return [Path(path).read_bytes() for path in paths]


@pytest.mark.parametrize("knows_commits", [True, False])
def test_another_program_s_model_still_loads_after_pull_and_rm(hub, knows_commits):
    theirs = other_program(offline=False)
    before, hub.main, hub.knows_commits = everything_in(hub.cache), NEW, knows_commits
    assert forerun("pull", "owner/tiny")[0] == 0
    assert list(hub.cache.glob(f"*/snapshots/{NEW}/model.safetensors"))
    assert forerun("rm", "owner/tiny")[0] == 0
    assert other_program(offline=True) == theirs
    assert everything_in(hub.cache) == before


def test_rm_leaves_a_download_that_the_user_has_edited(hub):
    assert forerun("pull", "owner/tiny")[0] == 0
    [config] = hub.cache.glob("*/snapshots/*/config.json")
    config.write_text(edited := config.read_text().replace("320", "640"))
    assert forerun("rm", "owner/tiny")[0] == 0
    assert config.read_text() == edited


def lookalikes(rng, roots):
    """Foreign files in every folder, under names that are Forerun's or nearly so, some with its very content."""
    own = sorted(path for root in roots for path in root.rglob("*") if path.is_file() and path.suffix != ".lock")
    folders = sorted({*roots, *(path.parent for path in own)})
    files = {}
    for model in own:
        name, foreign = model.name, rng.choice([rng.randbytes(50), b'{"version": 1}', b"PK\x03\x04", b"[x]", b"text"])
        other_digest = re.sub("[0-9]", lambda _: str(rng.randrange(10)), name)
        copy = rng.choice([f"{model.stem} (copy){model.suffix}", f"{name}.bak", f"backup/{name}"])
        files[model.parent / copy] = model.read_bytes()
        files[model.with_name(other_digest + rng.choice(["", ".partial"]))] = foreign
        files[rng.choice(folders) / name] = foreign
    for folder in folders:
        files[folder / rng.choice(["notes.txt", "a.b.npz", "a-q8.bin", "0.safetensors", "x.json", "empty"])] = b""
        files[folder / rng.choice(["training.json", "curves.png", "unfinished-training/journal.json"])] = b"mine"
    return {path: content for path, content in files.items() if not path.exists()}


@pytest.mark.parametrize("seed", range(3))
def test_foreign_files_survive_every_command_that_removes_or_writes(hub, cli, tiny, home, tmp_path, seed):
    rng = random.Random(seed)
    assert forerun("pull", "owner/tiny")[0] == 0
    fill_home(tiny, home)
    strew(theirs := lookalikes(rng, [home, hub.cache]))
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"{at} apples" for at in range(12)))
    short = "-m", tiny, "--threads", 1, "--max-tokens", 20
    commands = [
        ("run", "hi", "--no-stdin", "--learn", "--record", "--record-gb", 0.00001, *short),
        ("run", "hi", "--no-stdin", "--quant", "q4", *short),
        ("warm", "--prompts", prompts, *short),
        ("train", "--prompts", prompts, "--tokens", 200, "--epochs", 0.1, "--fresh", "--width", 16, *short),
        ("train", "--prompts", prompts, "--tokens", 200, "--epochs", 0.1, "--api-key", "ann", *short),
        ("rm", tiny),
        *((command, "clear") for command in CLEARED),
        *((command, "clear", "-m", tiny) for command in CLEARED[:4]),
    ]
    for command in rng.sample(commands, len(commands)):
        status, _, errors = cli(*command)
        assert surviving(theirs) == theirs, command
        assert status == 0 or (command[0] == "train" and str(home) in errors), errors  # a file is in its way
    for command in "pull", "rm":
        assert forerun(command, "owner/tiny")[0] == 0
        assert surviving(theirs) == theirs


@pytest.fixture
def chat(cli, tiny, monkeypatch):
    def typed(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli("chat", tiny, "--max-tokens", 3)

    return typed


@pytest.mark.parametrize(
    "theirs",
    [
        {"project": "billing", "customers": [1], "messages": []},
        {"version": 1, "messages": [], "customers": [1]},
        {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function"}]},
        [{"role": "user", "content": "hi"}],
        {"version": 2, "messages": []},
    ],
)
def test_save_overwrites_no_file_that_only_looks_like_a_chat(chat, tmp_path, theirs):
    (path := tmp_path / "theirs.json").write_text(json.dumps(theirs))
    status, _, errors = chat(f"hi\n/save {path}\n")
    assert (status, "is not a saved conversation" in errors, json.loads(path.read_text())) == (2, True, theirs)


def test_save_writes_through_a_link_and_spares_its_neighbours(chat, tmp_path):
    (link := tmp_path / "link.json").symlink_to(target := tmp_path / "target.json")
    strew(theirs := {tmp_path / f"{name}.json.partial": b"theirs" for name in ("link", "target")})
    assert chat(f"/save {link}\nhi\n/save {link}\n")[0] == 0
    assert (link.is_symlink(), len(json.loads(target.read_text())["messages"])) == (True, 2)
    assert surviving(theirs) == theirs


@pytest.mark.parametrize(("flag", "name"), [("--json", "out.json"), ("--plot", "out.png"), ("--plot", "out.pdf")])
def test_bench_overwrites_only_its_own_results(cli, tiny, tmp_path, flag, name):
    (prompts := tmp_path / "prompts.txt").write_text("hi")
    command = "bench", "-m", tiny, "--prompts", prompts, "--max-tokens", 4, flag, (path := tmp_path / name)
    path.write_text('{"results": []}')
    assert (cli(*command)[:2], path.read_text()) == ((2, ""), '{"results": []}')
    path.unlink()
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]


def test_an_item_s_id_does_not_name_its_response(tiny, tmp_path):
    with serving(tmp_path / "served", tiny, "--threads", 1) as server:
        made = server.exchange("/v1/responses", {"input": "one", "max_output_tokens": 4})[2]
        for name in made["output"][0]["id"], made["id"] + "_0", made["id"].replace("resp", "msg"):
            assert [server.ask(f"/v1/responses/{name}", method=one)[0] for one in ("DELETE", "GET")] == [404, 404]
        assert server.exchange(f"/v1/responses/{made['id']}")[2]["output"] == made["output"]
