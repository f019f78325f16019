"""Downloads, against a mock of a mirror."""

import os
import socket

import gguf
import numpy as np
import pytest
from support.disks import full_disk
from support.families import tiny_model
from support.gguf_models import WIDE, write_gguf
from support.heads import random_heads, save_heads
from support.hub_mirror import mirror, use_mirror
from support.models import LLAMA3_ROPE, forerun, write_model

from forerun import ModelError
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint

_URL = "/{repo_id}/resolve/{revision}/{filename}"


@pytest.fixture
def use_endpoint(tmp_path, monkeypatch):
    return lambda port: use_mirror(monkeypatch, tmp_path / "hub", port)


@pytest.fixture
def requested(tmp_path, use_endpoint):
    folder, paths = write_model(tmp_path / "served", shards=2), []

    def respond(path, headers):
        paths.append(path)
        repository, _, name = path.partition("/resolve/main/")
        if repository != "/owner/tiny":
            return 403
        return folder / name if (folder / name).is_file() else 503 if (folder / f"{name}.busy").exists() else 404

    with mirror(respond) as port:
        use_endpoint(port)
        yield paths


def ask(model, *flags):
    return forerun("run", "hi", "--model", model, "--max-tokens", 8, *flags)


def test_a_sharded_model_downloads_once(requested, tiny):
    first = ask("owner/tiny")
    assert first[:2] == ask(tiny)[:2]
    assert first[0] == 0
    requested.clear()
    assert ask("owner/tiny")[:2] == first[:2]
    assert not requested


def test_a_split_gguf_file_downloads_once(requested, tmp_path):
    (tmp_path / "served" / "F32").mkdir()
    write_gguf(tmp_path / "served" / "F32" / "m.gguf", split_max_tensors=12)
    name = "owner/tiny/F32/m-00001-of-00002.gguf"
    first = ask(name)
    assert first[:2] == (0, ask(write_gguf(tmp_path / "whole.gguf"))[1])
    requested.clear()
    assert (ask(name)[:2], requested) == (first[:2], [])
    assert "the hub repository owner/tiny has no other.gguf" in ask("owner/tiny/other.gguf")[2]


def test_heads_download_once(requested, tiny, tmp_path):
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 8, "--heads", "owner/tiny"
    assert "unknown heads owner/tiny" in forerun(*arguments)[2]
    save_heads(tmp_path / "served", Checkpoint(tiny), random_heads(Checkpoint(tiny), Design("clover")))
    assert forerun(*arguments)[0] == 0
    requested.clear()
    assert (forerun(*arguments)[0], requested) == (0, [])


def test_a_model_that_another_program_downloaded_runs_offline(requested, tmp_path, monkeypatch):
    first = ask("owner/tiny")
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "fresh"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert ask("owner/tiny")[:2] == (0, first[1])


def test_a_file_that_the_hub_fails_on_is_not_taken_for_absent(requested, tmp_path):
    (tmp_path / "served" / "generation_config.json.busy").touch()
    status, _, errors = ask("owner/tiny")
    assert status == 1
    assert "generation_config.json of owner/tiny: the hub answered 503" in errors


def test_a_download_to_a_full_disk_names_the_folder_and_leaves_no_part(requested, tmp_path):
    with full_disk(50_000):
        status, _, errors = ask("owner/tiny")
    assert status == 1
    assert f"safetensors of owner/tiny to {tmp_path / 'hub'}" in errors.splitlines()[-1]
    assert not list((tmp_path / "hub").rglob("*.incomplete"))


def test_a_home_that_cannot_be_made_costs_one_warning(requested, tiny, tmp_path, monkeypatch):
    expected = ask(tiny)[1]
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "file" / "home"))
    status, answer, errors = forerun("run", "hi", "--model", "owner/tiny", "--max-tokens", 8, "--drafter", "none")
    assert (status, answer, errors.count("forerun: warning: ")) == (0, expected, 1)
    assert "nothing is stored" in errors


def test_an_unknown_model_gets_one_line(requested):
    status, _, errors = ask("owner/other")
    assert (status, errors.count("\n")) == (1, 1)
    assert "owner/other: the hub answered 403; the model is unknown" in errors


def test_no_network_gets_one_line(use_endpoint):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_endpoint(deaf.getsockname()[1])
        status, _, errors = ask("owner/tiny")
    assert (status, errors.count("\n")) == (1, 1)
    assert "no network" in errors


def test_a_file_is_refused_from_its_header_and_a_good_one_comes_once(tmp_path, use_endpoint):
    model, sent = tiny_model(**WIDE, num_hidden_layers=8, rope_scaling=dict(LLAMA3_ROPE)), []
    odd = {"blk.7.ffn_up.weight": (np.zeros((512, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)}
    write_gguf(tmp_path / "odd.gguf", model, edit=lambda tensors: tensors.update(odd))
    good = write_gguf(tmp_path / "good.gguf", model)
    with mirror(lambda path, headers: tmp_path / path.rpartition("/")[2], sent) as port:
        use_endpoint(port)
        assert "stored as Q8_K" in ask("owner/tiny/odd.gguf")[2]
        assert sum(sent) < good.stat().st_size / 4
        assert ask("owner/tiny/good.gguf")[:2] == ask(good)[:2]
        assert sent.count(good.stat().st_size) == 1


@pytest.mark.parametrize("moves_after", [1, 2, 5])
def test_all_files_come_from_one_revision_and_it_can_be_chosen(tmp_path, use_endpoint, moves_after):
    old, new = write_model(tmp_path / ("a" * 40), shards=2), write_model(tmp_path / ("b" * 40), hidden_size=96)
    asked = []

    def respond(path, headers):
        revision, name = path.split("/")[-2:]
        asked.extend([name] * ("/resolve/" in path))
        folder = {"main": old if len(asked) <= moves_after else new, "v1": old}.get(revision, tmp_path / revision)
        return folder / name

    with mirror(respond) as port:
        use_endpoint(port)
        assert ask("owner/tiny")[:2] == ask(old)[:2] != ask(new)[:2]
        for revision, folder in (new.name, new), ("v1", old):
            assert ask("owner/tiny", "--revision", revision)[:2] == ask(folder)[:2]


def test_a_download_that_the_disk_cannot_hold_is_not_begun(requested, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", os.environ["HF_ENDPOINT"] + _URL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.environ["HF_HOME"])
    monkeypatch.setattr("forerun.storage.free_bytes", lambda path: 0)
    with pytest.raises(ModelError, match=r"owner/tiny needs .* GB in .*, which has 0\.0 GB free"):
        Checkpoint("owner/tiny")
    assert len(requested) == 1
