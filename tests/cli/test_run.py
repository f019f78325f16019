import io
import os
import pty
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.chats import write_family
from support.models import command, forerun, write_model
from support.ollama_store import add_to_ollama
from support.scripted import say, scripted_command

from forerun import LLM, Output, Stats
from forerun.chat.events import Finished, Token
from forerun.core.tree import Source


def expected(model, prompt, **options):
    return LLM(model, drafter="none", progress=False).generate(prompt, 20, **options).text


def user(text):
    return {"role": "user", "content": text}


def test_run_prints_the_answer_and_its_speed(cli, tiny):
    status, output, errors = cli(
        "run", "hi", "--model", tiny, "--max-tokens", 20, "--temperature", 1, "--seed", 3, "--top-k", 9
    )
    assert (status, output) == (0, expected(tiny, [user("hi")], temperature=1, seed=3, top_k=9) + "\n")
    assert re.search(r"20 tokens, [\d.]+ tokens/s, [\d.]+ tokens/step.*cut off", errors)


def test_raw_standard_input_as_windows_writes_it(tiny):
    status, output, _ = forerun("run", "--raw", "--model", tiny, "--max-tokens", 20, stdin=b"\xef\xbb\xbfa\r\nb\r\n")
    assert (status, output) == (0, expected(tiny, "a\nb") + "\n")


def test_a_terminal_that_is_not_utf8_loses_nothing(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    status, output, _ = forerun("run", "hi", "--raw", "--model", tiny, "--max-tokens", 20)
    assert (status, output) == (0, expected(tiny, "hi").encode("ascii", "backslashreplace").decode() + "\n")
    assert "\\u" in output


def test_explain_colours_the_same_text(cli, tiny, tmp_path):
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 200, "--tree-nodes", 8, "--no-learn"
    _, plain, _ = cli(*arguments)
    (tmp_path / "old.txt").write_text(plain.replace("\0", ""))
    _, coloured, errors = cli(*arguments, "--explain", "--prediction", tmp_path / "old.txt")
    assert re.sub("\x1b\\[\\d+m", "", coloured) == plain
    assert len(set(re.findall("\x1b\\[3\\dm", coloured))) > 1
    assert "predicted: " in errors


def test_chat_keeps_the_conversation_until_it_is_cleared(cli, tiny, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n/clear\na\n/exit\nunread\n"))
    status, output, _ = cli("chat", "--model", tiny, "--max-tokens", 20, "--system", "s")
    opening = [{"role": "system", "content": "s"}, user("a")]
    first = expected(tiny, opening)
    second = expected(tiny, [*opening, {"role": "assistant", "content": first}, user("b")])
    assert (status, output) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--temperature", "warm"], "--temperature"),
        (["hi", "--max-tokens", "0"], "max_tokens"),
        (["hi", "--threads", "0"], "threads"),
        (["hi", "--quant", "q3"], "--quant"),
        (["hi", "--tree-nodes", "999"], "tree_nodes"),
        (["hi", "--stop", ""], "stop"),
        (["hi", "--raw", "--system", "s"], "--system"),
        (["hi", "--prediction", "missing.txt"], "missing.txt"),
        (["hi", "--beams", "4"], "--beams"),
        ([" "], "empty"),
        (["x" * 400, "--raw"], "400 tokens.*320"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(cli, tiny, arguments, cause):
    LLM(tiny, progress=False)
    status, output, errors = cli("run", "--model", tiny, *arguments)
    assert status == 2
    assert not output
    assert re.fullmatch(f"(native back end: .*\n)?forerun: .*{cause}.*\n", errors)


@pytest.mark.parametrize(
    ("end", "status"), [(lambda run: run.send_signal(signal.SIGINT), 130), (lambda run: run.stdout.close(), 141)]
)
def test_ctrl_c_and_a_closed_pipe_end_a_run_quietly(tmp_path, home, end, status):
    folder = write_model(tmp_path / "long", max_position_embeddings=10**6, eos_token_id=None)
    (folder / "tokenizer_config.json").unlink()
    arguments = command("run", "hi", "--raw", "--model", folder, "--max-tokens", 10**6, "--temperature", 1)
    # A shell starts background jobs with SIGINT ignored, which children inherit.
    listening = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **listening) as run:
        run.stdout.read(50)
        end(run)
        assert run.wait(60) == status
        assert b"Traceback" not in run.stderr.read()
    assert not list(home.rglob("*.partial"))


def test_explain_has_a_colour_for_every_source(cli, tiny, monkeypatch):
    def from_every_source(*_, **__):
        yield from (Token(0, 1, source, None, "x", []) for source in Source)
        yield Finished(0, Output("", [], "stop", Stats(), None), "", [], 0)

    monkeypatch.setattr(LLM, "_events", from_every_source)
    status, coloured, errors = cli("run", "hi", "--model", tiny, "--explain")
    assert (status, len(set(re.findall(r"\[(\d+)mx", coloured))), "forced: 1" in errors) == (0, len(Source), True)


def test_a_terminal_gets_control_characters_as_text_and_a_pipe_gets_them_as_they_are(tiny):
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 300, "--temperature", 100, "--seed", 2
    piped = forerun(*arguments)[1]
    screen, terminal = pty.openpty()
    subprocess.run(command(*arguments), stdout=terminal, check=True)
    shown = os.read(screen, 9999).decode().replace("\r\n", "\n")
    assert "\x1b" in piped
    assert shown.count("\\x1b") == piped.count("\x1b")
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", shown)
    assert "\x1b" not in forerun("run", "hi", "--prediction", "\x1b[2J")[2]


def test_piped_text_and_a_prompt_both_reach_the_model(tiny, tmp_path):
    arguments = "run", tiny, "--max-tokens", 20, "Sum up"
    both, alone = (expected(tiny, [user(text)]) + "\n" for text in ("my\nnotes\n\nSum up", "Sum up"))
    assert forerun(*arguments, stdin=b"\xef\xbb\xbfmy\r\nnotes\r\n")[1] == both != alone
    assert forerun(*arguments, "--no-stdin", stdin=b"my\nnotes\n")[1] == alone
    (tmp_path / "notes.txt").write_text("my\nnotes\n")
    for offset, answer in (0, both), (3, alone):  # a file that a shell's loop is reading is left to it
        with (tmp_path / "notes.txt").open("rb", 0) as file:
            file.seek(offset)
            assert subprocess.check_output(command(*arguments), stdin=file).decode() == answer


def test_no_stdin_does_not_wait_for_a_silent_pipe(tiny):
    arguments, pipes = command("run", tiny, "hi", "--max-tokens", 20), dict.fromkeys(["stdin", "stdout", "stderr"], -1)
    with subprocess.Popen([*arguments, "--no-stdin"], **pipes) as run, subprocess.Popen(arguments, **pipes) as patient:
        assert (run.wait(60), run.stdout.read().decode()) == (0, expected(tiny, [user("hi")]) + "\n")
        assert patient.communicate(b"late")[0].decode() == expected(tiny, [user("late\n\nhi")]) + "\n"


def test_a_schema_and_thinking(cli, tmp_path):
    folder, script = write_family(tmp_path / "qwen", "qwen3"), say('<think>\nhm\n</think>\n\n{"a": 1} more')
    (tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{"type": "object",\r\n"required": ["a"]}\r\n')
    for words, stdin in (["run", folder, script], ""), (["chat", folder], script):
        for flag, thinks in ("--think", True), ("--no-think", False):
            done = subprocess.run(
                scripted_command(*words, flag, "--schema", tmp_path / "schema.json"),
                input=stdin.encode(),
                capture_output=True,
            )
            assert (done.stdout, b"hm" in done.stderr, b"\x1b" in done.stderr) == (b'{"a": 1}\n', thinks, False)
    for text, cause in ("{", "not JSON"), ("[]", "not a JSON schema"):
        (tmp_path / "schema.json").write_text(text)
        assert cause in cli("run", "./missing", "hi", "--schema", tmp_path / "schema.json")[2]


def test_the_version_and_help_that_imports_nothing_slow():
    assert forerun("--version")[:2] == (0, f"forerun {version('forerun')}\n")
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "forerun", "run", "--help"], capture_output=True)
    assert b"--schema" in done.stdout
    assert not re.search(rb"\| +(numpy|tokenizers|pydantic|rich|asyncio)\n", done.stderr)


@pytest.mark.parametrize("words", [["why", "is", "it"], ["a", "b", "-m", "c"]])
def test_a_prompt_without_quotes_is_refused(cli, words):
    status, _, errors = cli("run", *words)
    assert (status, "in quotes" in errors) == (2, True)


@pytest.mark.parametrize("word", ["and/or", "TCP/IP:why", "mistral", "."])
def test_a_lone_word_that_could_be_a_prompt_is_one(cli, tiny, monkeypatch, word):
    add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/mistral/latest", model=b"a")
    monkeypatch.setenv("FORERUN_MODEL", str(tiny))
    assert cli("run", word, "--max-tokens", 20)[:2] == (0, expected(tiny, [user(word)]) + "\n")
