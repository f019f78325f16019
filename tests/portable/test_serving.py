"""The server as a real process, and the limits on the processes that compile its schemas."""

import json
import subprocess
import sys

import pytest
from support.servers import CHAT, serving, user

from forerun import LLM, InputError
from forerun.runtime.confinement import _SAFE_CHARACTERS

CITY = {
    "type": "object",
    "properties": {"city": {"const": "Zürich"}},
    "required": ["city"],
    "additionalProperties": False,
}
# It signals itself, since Windows can send Ctrl-Break only through a console.
STOPPABLE = """
import os, signal, sys, threading, time
from forerun.cli import main

def stop():
    while not os.path.exists(os.environ["FORERUN_HOME"] + "/stop"):
        time.sleep(0.05)
    signal.raise_signal(getattr(signal, "SIGBREAK", signal.SIGTERM))

threading.Thread(target=stop, daemon=True).start()
sys.exit(main())
"""


def chained_rules(length):
    """Of all grammars of its size that were tried, this one needs the most stack."""
    return "start: r0\n" + "".join(f"r{at}: r{at + 1}\n" for at in range(length)) + f'r{length}: "a"'


def test_the_server_answers_and_saves_when_it_is_stopped(tiny, home):
    home.parent.mkdir()
    with serving(
        home, "--model", tiny, "--learn", command=lambda *words: [sys.executable, "-c", STOPPABLE, *map(str, words)]
    ) as server:
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY, "strict": True}}
        _, _, reply = server.exchange(CHAT, {"messages": user("hi"), "max_tokens": 60, "response_format": form})
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"city": "Zürich"}
        assert "<title>" in server.ask("/", Accept="text/html")[1]
        (home / "stop").touch()
        assert server.process.wait(60) == 0
    assert len(list(home.glob("tables/*.npz"))) == 1


def test_a_grammar_that_is_too_short_for_a_trial_fits_its_callers_stack(tiny):
    grammar = next(text for text in map(chained_rules, range(1300, 0, -1)) if len(json.dumps(text)) <= _SAFE_CHARACTERS)
    assert LLM(tiny).generate(user("hi"), 3, grammar=grammar).text == "a"


def test_an_overflow_of_the_stack_ends_only_the_trial(tiny):
    with pytest.raises(InputError, match="too complex"):
        LLM(tiny).generate(user("hi"), 3, grammar=chained_rules(20_000))


@pytest.mark.parametrize(
    ("work", "survives"),
    [
        ("time.sleep(1)", True),
        ("any(False for _ in itertools.count())", False),
        ("[b'x' * 10**8, time.sleep(10)]", False),
    ],
    ids=["waiting", "time", "memory"],
)
def test_a_worker_is_held_to_its_limits(work, survives):
    program = (
        "import itertools, time; from forerun.runtime import confinement as c; "
        f"c.CPU_SECONDS, c._MEMORY_BYTES = 0.5, 5 * 10**7; print('began', flush=True); c.within_limits(lambda: {work})"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, stdin=subprocess.DEVNULL)
    assert (done.stdout.strip(), done.returncode == 0) == (b"began", survives), done.stderr
