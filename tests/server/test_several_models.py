"""Several models on one port."""

import asyncio
import json
import random
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from support.gguf_models import write_gguf
from support.models import command, write_model
from support.ollama_store import add_to_ollama
from support.servers import CHAT, COMPLETE, serving, until, user

from forerun import LLM
from forerun.runtime.turns import Turns
from forerun.server.errors import ApiError
from forerun.server.names import spellings, wish_in
from forerun.server.residents import Residents

ENDLESS = {"prompt": "a", "max_tokens": 150_000, "ignore_eos": True}
LOOKING = threading.Lock()
ONLY_ONE = "--memory-gb", 0.15


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {"first": 72, "second": 96}
    return [write_model(root / name, hidden_size=size, max_position_embeddings=200_000) for name, size in sizes.items()]


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, folders):
    with serving(tmp_path_factory.mktemp("cramped"), *folders, *ONLY_ONE, "--threads", 2) as server:
        yield server


def loaded(server):
    return [model.name for model in server.ollama.ps().models]


def test_every_list_shows_them_and_each_loads_when_it_is_first_asked_for(tmp_path, folders):
    with serving(tmp_path, *folders, "--threads", 2, "--alias", "Chat") as server:
        assert [model.id for model in server.client.models.list()] == ["Chat", "second"]
        assert [model.id for model in server.anthropic.models.list()] == ["Chat", "second"]
        assert [model.model for model in server.ollama.list().models] == ["Chat", "second"]
        assert (server.client.models.retrieve("second").id, bool(server.ollama.show("second").template)) == (
            "second",
            True,
        )
        assert loaded(server) == []
        assert server.ollama.generate("SECOND:latest", "a", options={"num_predict": 2}).model == "second"
        assert loaded(server) == ["second"]
        assert server.exchange(COMPLETE, {"model": "first", "prompt": "a"})[2]["model"] == "Chat"
        assert loaded(server) == ["Chat", "second"]
        assert {sample.labels["model"] for sample in server.samples("forerun_answers_total")} == {"Chat", "second"}
        assert server.exchange("/props?model=second")[2]["model_alias"] == "second"
        assert server.ollama.generate("Chat", keep_alive=0).done_reason == "unload"
        assert loaded(server) == ["second"]
        server.ollama.chat("second", user("a"), keep_alive="300ms", options={"num_predict": 2})
        until(lambda: not loaded(server))
        until(lambda: "weights" not in "".join(one.path for one in maps_of(server)))
        assert re.search(r"second is loaded, after .*\n.* second: length: ", server.log.read_text())


def maps_of(server):
    """Of one moment. The list is read piece by piece, and a swap is quicker than that."""
    process = psutil.Process(server.process.pid)
    with LOOKING:
        process.suspend()
        try:
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            return process.memory_maps()
        finally:
            process.resume()


def test_under_mixed_load_with_memory_for_one_each_answer_is_that_model_s_alone(cramped, folders):
    alone, rng, most = {folder.name: LLM(folder, drafter="none") for folder in folders}, random.Random(0), set()
    asked = [(rng.choice(list(alone)), f"text {rng.randrange(20)}", rng.randrange(9)) for _ in range(120)]

    def ask(one):
        name, prompt, seed = one
        reply = cramped.exchange(COMPLETE, {"model": name, "prompt": prompt, "seed": seed, "max_tokens": 20})[2]
        most.add(len({one.path for one in maps_of(cramped) if "weights" in one.path}))
        return reply["model"], reply["choices"][0]["text"]

    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(ask, asked))
    assert answers == [(name, alone[name].generate(prompt, 20, 1, seed).text) for name, prompt, seed in asked]
    assert max(most) == 1
    assert "to make room for" in cramped.log.read_text()


def test_a_stream_of_requests_for_one_does_not_starve_the_other(cramped):
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            cramped.ask(COMPLETE, ENDLESS | {"model": "first", "max_tokens": 300})

    with ThreadPoolExecutor(4) as clients:
        for _ in range(4):
            clients.submit(keep_busy)
        try:
            until(lambda: loaded(cramped) == ["first"])
            assert cramped.ask(COMPLETE, {"model": "second", "prompt": "a"})[0] == 200
        finally:
            stop.set()


def test_a_client_that_leaves_or_stops_reading_keeps_no_model_in_memory(cramped):
    with closing(cramped.send(COMPLETE, ENDLESS | {"model": "first", "stream": True})) as first:
        first.getresponse().readline()
        cramped.send(COMPLETE, ENDLESS | {"model": "second"}).close()
    long = ENDLESS | {"model": "first", "stream": True, "max_tokens": 3000, "logprobs": 200}
    with closing(cramped.send(COMPLETE, long)) as unread:
        unread.getresponse().readline()
        assert cramped.ask(COMPLETE, {"model": "second", "prompt": "a"})[0] == 200


def test_a_name_is_never_a_path_and_one_that_no_model_has_gets_the_first(cramped, tiny):
    for name in "gpt-4o", str(tiny), "owner/name", "x" * 300_000:
        status, headers, reply = cramped.exchange(CHAT, {"model": name, "messages": user("a"), "max_tokens": 1})
        assert (status, reply["model"], headers["X-Forerun-Unused"]) == (200, "first", "model")
    assert "X-Forerun-Unused" not in cramped.exchange(COMPLETE, {"prompt": "a", "keep_alive": -1})[1]


@pytest.fixture
def store(tmp_path):
    files = {
        name: write_gguf(tmp_path / "a.gguf", header={"general.name": name}).read_bytes()
        for name in ("one/latest", "two/3b")
    }
    for name, data in (files | {"broken/latest": b"GGUF and no more"}).items():
        add_to_ollama(tmp_path / "ollama", f"registry.ollama.ai/library/{name}", model=data)


def test_a_model_that_is_here_and_not_served_gets_a_404_unless_it_is_an_alias(tmp_path, store, tiny):
    with serving(tmp_path / "home", tiny, "--alias", "one", "--strict") as server:
        status, _, reply = server.exchange(COMPLETE, {"model": "Two:3B", "prompt": "a"})
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
        assert "`forerun serve two:3b`" in reply["error"]["message"]
        assert [server.ask(COMPLETE, {"model": name, "prompt": "a"})[0] for name in ("one:latest", "any")] == [200, 404]
        assert server.ask("/api/show", {"model": "two:3b"})[0] == server.ask("/v1/models/two:3b")[0] == 404


def test_all_serves_what_the_machine_has_and_outlives_a_model_that_cannot_load(tmp_path, store):
    with serving(tmp_path / "home", "--all") as server:
        assert [model.id for model in server.client.models.list()] == ["one:latest", "two:3b"]
        assert "broken:latest is not served" in server.log.read_text()
        assert (bool(server.ollama.show("two:3b").template), loaded(server)) == (True, [])
        (blobs := tmp_path / "ollama/blobs").rename(moved := tmp_path / "moved")
        status, text = server.ask(COMPLETE, {"model": "two:3b", "prompt": "a"})
        assert (status, "cannot be loaded" in text, str(tmp_path) in text) == (500, True, False)
        moved.rename(blobs)
        assert [server.ask(COMPLETE, {"model": name, "prompt": "a"})[0] for name in ("two:3b", "one")] == [200, 200]


def test_what_cannot_be_served_is_refused_at_the_start(folders, tmp_path):
    twin = write_model(tmp_path / "first")
    for arguments, cause in [
        ((folders[0], twin), "--alias"),
        ((*folders, "--memory-gb", 0.01), "--memory-gb"),
        ((folders[0], tmp_path / "none.gguf"), "there is no file"),
        (("--all",), "no models yet"),
    ]:
        assert cause in refusal_of(*arguments)


def refusal_of(*arguments):
    return subprocess.run(command("serve", "--port", 0, *arguments), capture_output=True, text=True, timeout=100).stderr


def test_keep_alive_is_read_as_ollama_reads_it():
    def seconds(value):
        return wish_in(json.dumps({"keep_alive": value}).encode()).seconds

    assert list(map(seconds, ["1h30m", "1.5s", "0", "20", 7, None])) == [5400, 1.5, 0, 20, 7, None]
    assert seconds(-1) == seconds("-1m") == float("inf")
    for value in "soon", "5 m", [1]:
        with pytest.raises(ApiError, match="keep_alive"):
            seconds(value)
    assert "owner/name-gguf:q4_k_m" in spellings("Owner/Name-GGUF/name-Q4_K_M.gguf")


def test_engines_take_turns_and_get_equal_time(monkeypatch):
    turns, clock, order = Turns(), [0.0], []
    monkeypatch.setattr("forerun.runtime.turns.perf_counter", lambda: clock[0])
    together = threading.Barrier(2)

    def run(name, seconds, steps):
        with turns.taken_by(name):
            pass
        together.wait()
        for _ in range(steps):
            with turns.taken_by(name):
                order.append(name)
                time.sleep(0.001)
                clock[0] += seconds
        turns.leave(name)

    with ThreadPoolExecutor(2) as engines:
        list(engines.map(run, "ab", (10, 1), (5, 50)))
    assert (order[:22].count("a"), len(order), clock) == (2, 55, [100])


def test_models_that_do_not_fit_the_gpu_together_take_turns():
    class OnGpu(SimpleNamespace):
        __hash__, __eq__, bytes_unloaded = object.__hash__, object.__eq__, 0

        def bytes_loaded(self, busy):
            return 1

        def load(self):
            here.add(self.about.name)
            return SimpleNamespace(is_alive=True)

        def unload(self):
            here.remove(self.about.name)

    async def use_in_turn():
        residents = Residents(models, 100, 1000)
        for model in [*models, models[0]]:
            async with residents.using(model):
                seen.append("".join(sorted(here)))
        residents.close()

    here, seen, shares = set(), [], {"a": 0.6, "b": 0, "c": 0.3, "d": 0.5}
    models = [OnGpu(about=SimpleNamespace(name=name), gpu_share=share) for name, share in shares.items()]
    asyncio.run(use_in_turn())
    assert seen == ["a", "ab", "abc", "bcd", "ab"]
