"""Naming, pulling, listing and removing models, through the real command and a mock of the hub."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.gguf_models import write_gguf
from support.hub_mirror import listing, mirror, use_mirror
from support.models import forerun, write_model
from support.ollama_store import add_to_ollama


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_model(folder / "tiny")
    (folder / "tiny" / "merges.txt").write_text("for other programs")
    (folder / "M-GGUF").mkdir()
    shutil.copy(folder / "tiny" / "config.json", folder / "M-GGUF")  # as many such repositories have
    for tag, types in ("Q4_K_M", "F32"), ("F16", "F16"):
        write_gguf(folder / "M-GGUF" / f"M-{tag}.gguf", types=types, header={"general.name": tag})
    return folder


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    state = SimpleNamespace(asked=[], lists=True, cache=tmp_path / "hub")

    def respond(path, headers):
        state.asked.append(path)
        if found := re.match("/api/models/owner/([^/]+)/tree/main", path):
            return listing(files / found[1], tmp_path / "listing") if state.lists else 403
        found = re.match("/owner/([^/]+)/resolve/main/(.*)", path)
        return files / found[1] / found[2] if found else 404

    with mirror(respond) as port:
        use_mirror(monkeypatch, state.cache, port)
        yield state


def answer(*words, **options):
    status, output, errors = forerun("run", *words, "--max-tokens", 8, **options)
    assert status == 0, errors
    return output


def downloaded(hub):
    return sorted(path.name for path in hub.cache.glob("hub/*/snapshots/*/*"))


def test_every_spelling_shares_one_download_and_one_conversion(hub, files, home):
    expected = answer("-m", "owner/M-GGUF", "hi")
    url = "https://huggingface.co/owner/M-GGUF/blob/main/M-Q4_K_M.gguf"
    assert [answer(name, "hi") for name in ("hf.co/owner/M-GGUF:q4_k_m", url)] == [expected] * 2
    assert (downloaded(hub), len(list(home.glob("weights/*.bin")))) == (["M-Q4_K_M.gguf", "config.json"], 1)
    hub.asked.clear()
    assert (answer("owner/M-GGUF:Q4_K_M", stdin=b"hi"), answer("owner/M-GGUF", "hi"), hub.asked) == (
        expected,
        expected,
        [],
    )
    assert answer(files / "M-GGUF", "hi") == expected
    assert "Removed" in forerun("weights", "clear", "-m", "owner/M-GGUF:Q4_K_M")[1]


@pytest.mark.parametrize("name", ["owner/M-GGUF:Q2_K", "owner/M-GGUF/M.gguf"])
def test_a_miss_lists_what_is_there(hub, name):
    status, _, errors = forerun("run", name, "hi")
    assert (status, errors.count("\n"), downloaded(hub)) == (1, 1, [])
    assert "it has M-F16.gguf, M-Q4_K_M.gguf" in errors


def test_a_tag_works_on_a_mirror_that_lists_nothing_and_without_a_network(hub, tmp_path, monkeypatch):
    hub.lists = False
    expected = answer("owner/M-GGUF:f16", "hi")
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "fresh"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert answer("owner/M-GGUF:F16", "hi") == expected
    status, _, errors = forerun("pull", "owner/M-GGUF:F16")
    assert (status, "may have a newer revision" in errors) == (1, True)


def test_pull_list_and_rm(hub, home):
    for name in "owner/tiny", "owner/M-GGUF:F16", "owner/M-GGUF":
        status, output, errors = forerun("pull", name)
        assert (status, output, "\r" in errors) == (0, f"{name} is ready\n", False)
    hub.asked.clear()
    answer("owner/tiny", "hi")
    rows = [re.split(" {2,}", line) for line in forerun("list")[1].splitlines()[1:]]
    names = ["owner/M-GGUF/M-F16.gguf", "owner/M-GGUF/M-Q4_K_M.gguf", "owner/tiny"]
    assert [(row[0], row[2]) for row in rows] == [(name, "Forerun") for name in names]
    assert forerun("rm", "owner/M-GGUF", "owner/tiny")[0] == 0
    assert (downloaded(hub), len(list(hub.cache.glob("hub/*/blobs/*"))), hub.asked) == (["M-F16.gguf"], 1, [])
    assert all("F16" in path.name for path in home.glob("*/*") if path.suffix != ".lock")
    status, _, errors = forerun("rm", "owner/tiny")
    assert (status, f"this machine has {names[0]}" in errors) == (1, True)


@pytest.mark.parametrize("other_program", ["before", "after"])
def test_rm_leaves_a_download_that_another_program_made_or_uses(hub, home, other_program):
    name = "model.safetensors" if other_program == "before" else "merges.txt"
    other = [sys.executable, "-c", f"import huggingface_hub as hub; hub.hf_hub_download('owner/tiny', {name!r})"]
    steps = [lambda: subprocess.check_call(other), lambda: forerun("pull", "owner/tiny")]
    for step in steps if other_program == "before" else reversed(steps):
        step()
    before = downloaded(hub)
    assert "another program" in forerun("list")[1]
    assert "its download stays" in forerun("rm", "owner/tiny")[1]
    assert (downloaded(hub), list(home.glob("weights/*.bin"))) == (before, [])


def test_ollama_s_models_run_and_are_never_touched(files, home, monkeypatch):
    store, file = Path(os.environ["OLLAMA_MODELS"]), files / "M-GGUF" / "M-F16.gguf"
    layers = {
        "model": file.read_bytes(),
        "params": b'{"temperature": 0.6, "repeat_penalty": 1.5}',
        "system": b"Be Mario",
    }
    add_to_ollama(store, "registry.ollama.ai/library/llama3.2/3b", **layers)
    before, expected = sorted(store.rglob("*")), answer(file, "hi", "--system", "Be Mario")
    monkeypatch.setenv("FORERUN_MODEL", "llama3.2:3b")
    _, output, errors = forerun("run", "hi", "--max-tokens", 8, "--sampling", "fixed")
    assert output == expected
    assert re.search("advises temperature 0.6, top_k 40, .* repetition_penalty 1.5", errors)
    assert re.search(r"\nllama3.2:3b +\S+ MB +Ollama", forerun("list")[1])
    output = forerun("rm", "llama3.2:3b", file)[1]
    assert ("ollama rm llama3.2:3b" in output, f"{file} stays" in output) == (True, True)
    assert (sorted(store.rglob("*")), file.exists(), list(home.glob("weights/*.bin"))) == (before, True, [])


def test_a_file_of_ollama_s_without_a_template_says_how_to_give_one(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", header={"tokenizer.chat_template": " "})
    add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/m/1b", model=file.read_bytes())
    status, _, errors = forerun("run", "m:1b", "hi")
    assert (status, "--chat-template FILE" in errors) == (2, True)
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    assert answer("m:1b", "hi", "--chat-template", tmp_path / "t.jinja")
