"""`forerun chat`, in a pseudo-terminal."""

import json
import os
import re
import shlex
import stat
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from support.chats import write_family
from support.models import command, write_model
from support.ollama_store import add_to_ollama
from support.scripted import say, scripted_command
from support.terminals import CTRL_C, CTRL_D, UP, Terminal

FIVE = ["def f():", "\treturn 1", "", "/* c */", "end"]
MARKDOWN = (
    "# Title\n\nSome **bold** words, List<String> and &#27; and ![a](http://b/c).\nA verse \x1b[2J\n\n"
    "1. one\n2. two\n\n"
    "| a | b |\n|---|---|\n| 1 | 2 |\n\n```python\n" + "".join(f"x{line} = 0\n" for line in range(40)) + "```\n\nDone."
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture
def chat(qwen):
    with Terminal(scripted_command("chat", qwen, "--drafter", "lookup")) as terminal:
        yield terminal


def saved(terminal, folder):
    terminal.enter(f"/save {folder / 'chat.json'}")
    return [message["content"] for message in json.loads((folder / "chat.json").read_text())["messages"]]


def test_a_pasted_block_is_one_turn(chat, tmp_path):
    chat.enter("\x1b[200~" + "\r".join(FIVE) + "\x1b[201~")
    for newline in "\r", "\n", "\r\n":  # from a terminal that does not mark a paste
        chat.enter(newline.join(FIVE), newline)
    chat.enter("\x1b\r".join(FIVE))
    chat.wait_for_prompt()
    chat.send('"""def f():\r')
    chat.wait(lambda: chat.screen.cursor.x == 2 and '"""def' in chat.text)
    with pytest.raises(AssertionError):
        chat.wait(lambda: chat.text.count("tokens/step") > 5, seconds=0.3)
    chat.send("\r".join(FIVE[1:]) + '"""\r')
    chat.wait(lambda: chat.text.count("tokens/step") > 5)
    assert saved(chat, tmp_path) == ["\n".join(FIVE), "Hi"] * 6


def test_editing_and_a_private_history(chat, qwen, home, tmp_path):
    chat.enter("cond\x01se")
    chat.send("/cl\t")
    chat.wait(lambda: "/clear" in chat.text)
    chat.send("\r")
    chat.wait_for_prompt()
    chat.send(CTRL_D)
    assert chat.status() == 0
    assert stat.S_IMODE((home / "history").stat().st_mode) == 0o600
    with Terminal(scripted_command("chat", qwen)) as later:
        later.wait_for_prompt()
        later.send(UP)
        later.wait(lambda: "> /clear" in later.text)
        later.send(UP + "\r")
        later.wait(lambda: "tokens/s" in later.text)
        assert saved(later, tmp_path) == ["second", "Hi"]


def test_no_learn_stores_no_text(qwen, home):
    with Terminal(scripted_command("chat", qwen, "--no-learn")) as chat:
        chat.enter("a secret")
        chat.send("/bye\r")
        assert chat.status() == 0
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_ctrl_c_ends_the_answer_and_not_the_chat(tmp_path):
    folder = write_model(tmp_path / "long", max_position_embeddings=10**6, eos_token_id=None)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[-1].content }}"}))
    with Terminal(command("run", folder, "--max-tokens", 10**6, "--temperature", 1)) as chat:
        start = len(chat.wait_for_prompt())
        chat.send("hi\r")
        chat.wait(lambda: len(chat.text) > start + 200)
        chat.send(CTRL_C)
        chat.wait(lambda: "Stopped." in chat.text)
        assert "Ctrl-D" in chat.enter("half a line", CTRL_C)
        chat.enter("/set max_tokens 3")
        assert "3 tokens" in chat.enter("more")
        asked, part, again, _ = saved(chat, tmp_path)
        assert (asked, len(part) > 20, again, chat.screen.cursor.hidden) == ("hi", True, "more", False)


@pytest.mark.parametrize("frame_seconds", [0, 100], ids=["every token", "at once"])
def test_markdown_is_drawn_once_and_loses_nothing(qwen, frame_seconds):
    script = (
        f"import sys; sys.path[:0] = [{str(Path(__file__).parents[1])!r}]; from support.scripted import *\n"
        f"from forerun.cli import markdown as m; m._FRAME_SECONDS, m._DRAWING_SHARE = {frame_seconds}, 1e9\n"
        f"with scripted(): main(['chat', {str(qwen)!r}, '--system', {say(MARKDOWN)!r}])"
    )
    with Terminal([sys.executable, "-c", script]) as chat:
        shown = takewhile(lambda line: "tokens/step" not in line, chat.enter("go").splitlines()[1:])
        lines = [" ".join(line.split()) for line in shown if re.search(r"\w", line)]
        opening = ["Title", "Some bold words, List<String> and &#27; and !a (http://b/c).", r"A verse \x1b[2J"]
        assert lines == [*opening, "1 one", "2 two", "a b", "1 2", *(f"x{line} = 0" for line in range(40)), "Done."]
        [row] = (row for row in chat.rows if "".join(cell.data for cell in row).startswith("Some"))
        assert "".join(cell.data for cell in row if cell.bold) == "bold"
        chat.enter("/set markdown off")
        assert "**bold**" in chat.enter("again")


def test_thoughts_are_dimmed_and_can_be_turned_off(chat, tmp_path):
    chat.enter(say("<think>\nhm\n</think>\n\nYes"))
    assert re.search(r"\x1b\[2mh\x1b\[0m\x1b\[2mm\x1b\[0m.*Yes", chat.raw, re.DOTALL)
    chat.enter("/clear")
    lengths = [int(re.search(r"prompt of (\d+)", chat.enter("a"))[1])]
    chat.enter("/clear")
    assert "Thinking is off" in chat.enter("/think off")
    assert int(re.search(r"prompt of (\d+)", chat.enter("a"))[1]) > lengths[0]  # by an empty thought


def test_commands_and_their_mistakes(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    shown = chat.enter("/help")
    assert all(name in shown for name in ("/system", "/set", "/think", "/save", "/load", "/clear", "/exit"))
    for line, reply in [
        ("/system Be brief", "System message: Be brief"),
        ("/set parameter Temperature 0.5", "temperature 0.5"),
        ("/set temperature hot", "temperature must be a number"),
        ("/set", "temperature 0.5"),
        ("/set temperature default", "temperature default"),
        ("/set heat 1", "unknown option 'heat'"),
        ("/think maybe", "on or off"),
        ("/sav", "unknown command /sav"),
        ("/save", "name a file"),
        (f"/save {tmp_path / 'notes.txt'}", "is not a saved conversation"),
        (f"/load {tmp_path / 'missing'}", "cannot read"),
        ("/etc/hosts is what?", "Hi"),
        (" /help", "Hi"),
    ]:
        assert reply.replace(" ", "") in "".join(chat.enter(line).partition("\n")[2].split()), line
    turns = ["Be brief", "/etc/hosts is what?", "Hi", "/help", "Hi"]
    assert saved(chat, tmp_path) == turns
    chat.enter("/clear")
    chat.enter("/system off")
    (tmp_path / "chat.json").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "chat.json").read_bytes())
    assert "Loaded 5" in chat.enter(f"/load {tmp_path / 'chat.json'}")
    chat.enter("more")
    assert (saved(chat, tmp_path), (tmp_path / "notes.txt").read_text()) == ([*turns, "more", "Hi"], "mine")


def test_a_pipe_gets_plain_text(qwen, tmp_path):
    line = shlex.join(scripted_command("chat", qwen, "--system", say("**Yes**"))) + f" > {tmp_path / 'out'}"
    with Terminal(["sh", "-c", line]) as chat:
        chat.enter("go")
        chat.send(CTRL_D)
        assert chat.status() == 0
    assert (tmp_path / "out").read_text() == "**Yes**\n"


def test_a_terminal_gets_a_bar(tiny):
    with Terminal(command("pull", tiny)) as terminal:
        assert terminal.status() == 0
        assert re.search(r"\rConverting weights: +0%", terminal.raw)


def test_bash_completes_commands_flags_and_models(tmp_path, tiny):
    (tmp_path / "forerun").write_text(f'#!/bin/sh\nexec {shlex.join(command())} "$@"\n')
    (tmp_path / "forerun").chmod(0o755)
    add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/mistral/7b", model=b"a")
    with Terminal(["bash", "--norc"], PATH=f"{tmp_path}:{os.environ['PATH']}", HISTFILE="/dev/null") as shell:
        shell.send('eval "$(forerun completion bash)"; echo ready$?\r')
        shell.wait(lambda: "ready0" in shell.text)
        shell.send("forerun cha\t--qua\tn\t-m mist\t")
        shell.wait(lambda: "forerun chat --quant none -m mistral:7b" in shell.text)
