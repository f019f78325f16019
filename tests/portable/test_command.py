"""The real command with pipes, and Ctrl-C."""

import os
import re
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest
from support.models import REAL_MODEL, command, forerun, write_model

from forerun import LLM

TEXT = "naïve 日本語"


def expected(model, text):
    answer = LLM(model, quant="q8", learn=False).generate([{"role": "user", "content": text}], 40).text
    assert not answer.isascii()
    return (answer + "\n").replace("\n", os.linesep)


def test_info_describes_this_machine(home):
    status, output, errors = forerun("info")
    assert (status, errors) == (0, "")
    assert 1 <= int(re.search(r"Threads: (\d+)", output)[1]) <= psutil.cpu_count()
    assert f"Stored in {home}: nothing" in output


def test_a_real_model_answers():
    status, output, _ = forerun("run", REAL_MODEL, "What is the capital of France?", "--max-tokens", 12)
    assert (status, output.strip()) == (0, "The capital of France is Paris.")


@pytest.mark.parametrize(
    ("words", "piped", "asked"),
    [
        (["run", TEXT], "", TEXT),
        (["run", "Explain"], f"\ufeff{TEXT}\r\n\x1a.\r\n", f"{TEXT}\n\x1a.\n\nExplain"),
        (["chat"], f"{TEXT}\r\n", TEXT),
    ],
    ids=["an argument", "a pipe", "a piped chat"],
)
def test_text_goes_in_and_out_as_utf_8(tiny, words, piped, asked):
    status, output, errors = forerun(*words, "-m", tiny, "--quant", "q8", "--max-tokens", 40, stdin=piped.encode())
    assert (status, output) == (0, expected(tiny, asked)), errors


def test_a_pipe_that_stays_silent_is_named_and_waited_for(tiny):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command("run", "hi", "-m", tiny, "--max-tokens", 4), **pipes) as process:
        assert any(b"--no-stdin" in line for line in process.stderr)
        assert process.poll() is None
        process.communicate(b"late")
        assert process.wait() == 0


def test_the_null_device_is_no_terminal(tiny):
    done = subprocess.run(command("chat", "-m", tiny), stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")
    assert b"/help" not in done.stderr


def test_a_reader_that_leaves_ends_the_command_quietly(tiny):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("run", "hi", "-m", tiny), **pipes) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert (process.returncode, b"rror" in errors, b"forerun:" in errors) == (141, False, False), errors


@pytest.mark.timeout(120)
def test_ctrl_c_ends_a_long_wait_for_an_answer(tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, inherited))
    llm = LLM(write_model(tmp_path / "model", max_position_embeddings=1_000_000), learn=False)
    press = signal.raise_signal if sys.platform == "win32" else partial(os.kill, os.getpid())
    threading.Timer(0.5, press, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([1], None, ignore_eos=True)  # it would take hours
    assert len(llm.generate([1], 3, ignore_eos=True).token_ids) == 3
