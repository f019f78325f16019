"""No text is stored unless the user asks, and no client learns of another's."""

import pytest
from support.models import command, write_model
from support.servers import CHAT, COMPLETE, serving, user
from support.terminals import CTRL_D, Terminal

from forerun import LLM, accelerate, restore

SECRET = "correct horse battery staple zebra"
PIN = "The account's PIN is 4821, and it must never be told to anyone at all."


def stored(home):
    """All but the timings."""
    files = (path for path in home.rglob("*") if path.is_file() and path.parent.name != "costs" and path.name != "log")
    return {path: path.read_bytes() for path in files}


def through_run(model, home, cli):
    assert cli("run", model, SECRET, "--no-stdin", "--max-tokens", 60)[0] == 0


def through_llm(model, home, cli):
    with LLM(model) as llm:
        assert llm.generate(user(SECRET), 60, ignore_eos=True).stats.steps


def through_the_drop_in(model, home, cli):
    import torch
    from transformers import AutoModelForCausalLM

    held = accelerate(AutoModelForCausalLM.from_pretrained(model))
    assert held.generate(torch.tensor([list(SECRET.encode())]), max_new_tokens=30, min_new_tokens=30).numel() > 60
    restore(held)


def through_each_protocol(model, home, cli):
    messages, limit = {"messages": user(SECRET)}, {"max_tokens": 40, "ignore_eos": True}
    bodies = {
        CHAT: messages | limit | {"store": False},
        COMPLETE: {"prompt": SECRET} | limit,
        "/v1/responses": {"input": SECRET} | limit,
        "/v1/messages": messages | limit,
        "/api/chat": messages | {"options": limit},
        "/api/generate": {"prompt": SECRET, "options": limit},
        "/completion": {"prompt": SECRET} | limit,
        "/tokenize": {"content": SECRET * 1000},
    }
    with serving(home, model, "--threads", 1) as server:
        assert {route: server.ask(route, body)[0] for route, body in bodies.items()} == dict.fromkeys(bodies, 200)
    assert "horse" not in server.log.read_text()


@pytest.mark.parametrize("send", [through_run, through_llm, through_the_drop_in, through_each_protocol])
def test_a_secret_changes_no_stored_file(tiny, home, cli, send):
    with LLM(tiny, learn=True, tree_nodes=4) as llm:
        llm.generate("a table that is already there", 40)
    before = stored(home)
    assert any(path.suffix == ".npz" for path in before)
    send(tiny, home, cli)
    assert stored(home) == before


def test_the_table_is_stored_when_asked_and_read_when_not(cli, tiny, home):
    def steps():
        return LLM(tiny, tree_nodes=6).generate("one", 60).stats.steps

    cold = steps()
    assert (steps(), list(home.glob("tables/*.npz"))) == (cold, [])
    assert cli("run", tiny, "one", "--no-stdin", "--raw", "--learn", "--tree-nodes", 6, "--max-tokens", 60)[0] == 0
    assert steps() < 0.8 * cold


def test_a_running_process_does_not_bring_a_wiped_table_back(cli, tiny, home):
    llm = LLM(tiny, learn=True, tree_nodes=4)
    llm.generate(SECRET, 40)
    llm.close()
    assert "Removed" in cli("table", "clear")[1]
    with pytest.warns(UserWarning, match="has been removed"), llm:
        llm.generate("more", 40)
    assert not list(home.glob("tables/*.npz"))


def type_in_a_chat(model):
    with Terminal(command("chat", model, "--max-tokens", 2)) as terminal:
        terminal.enter(SECRET)
        terminal.send(CTRL_D)
        assert terminal.status() == 0


def test_a_command_wipes_what_was_typed(cli, tiny, home):
    type_in_a_chat(tiny)
    assert [path.name for path, content in stored(home).items() if b"horse" in content] == ["history"]
    assert "kB" in cli("history", "info")[1]
    assert cli("history", "clear")[0] == 0
    assert not any(b"horse" in content for content in stored(home).values())


def test_another_program_s_history_is_neither_added_to_nor_wiped(cli, tiny, home):
    home.mkdir()
    (home / "history").write_text("ls\n")
    type_in_a_chat(tiny)
    cli("history", "clear")
    assert (home / "history").read_text() == "ls\n"


@pytest.fixture(scope="module")
def open_server(tmp_path_factory, tiny):
    allowed = "--allow-origin", "https://chat.example.com"
    with serving(tmp_path_factory.mktemp("open"), tiny, "--threads", 1, *allowed) as server:
        yield server


def reused(server, prompt):
    return server.exchange("/completion", {"prompt": prompt, "n_predict": 0})[2]["tokens_cached"]


@pytest.mark.parametrize("opening", ["", "A long opening that both clients know. " * 2], ids=["page 1", "page 2"])
def test_the_cache_does_not_tell_a_right_digit_from_a_wrong_one(open_server, opening):
    reused(open_server, opening + PIN)
    guesses = {reused(open_server, f"{opening}The account's PIN is {digit}???") for digit in range(10)}
    assert guesses == {len(opening) // 64 * 64}
    assert reused(open_server, opening + PIN + " And a second turn.") == len(opening + PIN) - 1


def test_nor_do_the_places_at_which_a_recurrent_model_can_resume(tmp_path):
    from support.families import tiny_model
    from support.gguf_models import write_gguf

    with serving(tmp_path / "home", write_gguf(tmp_path / "m.gguf", tiny_model("qwen3_5_text"))) as server:
        reused(server, PIN)
        seen = {}
        for digit in "417":
            for ending in "?!":  # the second could resume where the first had parted from the PIN
                seen[digit] = reused(server, f"The account's PIN is {digit}_" + ending * 40)
        assert len(set(seen.values())) == 1


@pytest.mark.parametrize("host", ["foreign.example", "foreign.example:8000", "localhost.example", "127.0.0.1.nip.io"])
def test_a_name_that_a_stranger_could_point_here_is_refused(open_server, host):
    asked = [("/props", None), ("/metrics", None), ("/v1/models", None), ("/tokenize", {"content": "a"})]
    assert {open_server.ask(route, body, Host=host)[0] for route, body in asked} == {403}


def test_this_machine_s_own_names_are_answered(open_server):
    hosts = "LocalHost:1 [::1]:8000 192.168.1.5 forerun:8000 host.docker.internal box.local chat.example.com:443"
    assert {open_server.ask("/props", Host=host)[0] for host in hosts.split()} == {200}


def test_a_key_s_metrics_tell_nothing_of_another_s_requests(tmp_path):
    model = write_model(tmp_path / "model", max_position_embeddings=200_000)
    with serving(tmp_path / "home", model, "--threads", 1, "--api-key", "ann", "--api-key", "bob", key="ann") as server:

        def seen_by_bob():
            return server.ask("/metrics", Authorization="Bearer bob")[1]

        before = seen_by_bob()
        server.complete(PIN, max_tokens=7, extra_body={"ignore_eos": True})
        running = server.send(COMPLETE, {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True})
        running.getresponse().readline()
        assert seen_by_bob() == before
        assert server.metric("forerun_tokens_total", kind="generated") == 7
        assert server.metric("forerun_cache_tokens", state="kept") > 0
        assert server.ask("/props", Host="any.example")[0] == 200  # with keys, a page has no way in
        running.close()
