"""A call that the model spells a little differently is still that call, and a grammar never traps the model."""

import json
import random
import re

import pytest
from support.chats import VOCABULARIES, tool
from support.tool_calls import FORMS, WRITERS, as_hermes, as_xml

TEXT = {"type": "string"}
TOOLS = [tool("read", properties={"path": TEXT, "lines": {"type": "integer"}, "note": TEXT}, required=["path"])]
ARGUMENTS = {"path": "a", "lines": 2, "note": "b"}
XML, HERMES = as_xml("read", ARGUMENTS), as_hermes("read", ARGUMENTS)

# For each form, what a model may write in place of each match.
_JSON = {r"(?<=[,:]) (?!to=)": ["", " "], r"(?<=[{,])(?= ?\")": ["", "\n  "], r"(?=\})": ["", "\n"]}
SLIPS = {
    "qwen2.5": _JSON | {r"\n(?=[{<])": ["", " ", "\n\n"], r"\s*</tool_call>": ["", "</tool_call>"]},
    "qwen3-coder": {r"\n": ["", "\n"], r"<tool_call>\n?": ["", "<tool_call>\n"], "</tool_call>": ["", "</tool_call>"]},
    "lfm2": {", ": [",", ",\n  "], '"(.)"': [r"'\1'", r'"\1"'], r"<\|tool_call_end\|>": ["", r"\g<0>"]},
    "minicpm5": {r"(?=<param|</function)": ["", "\n", "\n  "]},
    "llama3": _JSON | {'"parameters"': ['"arguments"', r"\g<0>"], '(?="name")': ["", '"type": "function", ']},
    "nemo": _JSON | {r"(?<=S\])": ["", " "]},
    "ministral": _JSON | {r"(?<=GS\])": ["", " "]},
    "mistral-small": _JSON | {r"\[CALL_ID\]\w+": ["", r"\g<0>"]},
    "gpt-oss": _JSON | {r" <\|constrain\|>json": ["", " json", " code"]},
    "gemma4": {r"(?<=[,:])(?!read)": ["", " "], r"<tool_call\|>": ["", r"\g<0>"]},
}


def read(scanner):
    return [(call.name, json.loads(call.arguments)) for call in scanner.calls]


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("family", SLIPS)
def test_a_call_with_random_slips_is_the_same_call(chats, family, vocabulary):
    for seed in range(40):
        rng, text = random.Random(seed), WRITERS[family]("read", ARGUMENTS)
        for pattern, ways in SLIPS[family].items():
            text = re.sub(pattern, lambda found: found.expand(rng.choice(ways)), text)  # noqa: B023
        text += rng.choice(["", "\n", " \n\n"])
        assert read(chats(family, vocabulary).read(text, tools=TOOLS)) == [("read", ARGUMENTS)], text


@pytest.mark.parametrize(
    "script",
    [
        XML.replace("a\n</parameter>", "a</parameter>"),
        XML.replace("a\n</parameter>", "a"),
        XML.replace("b\n</parameter>", "b"),
        XML.removeprefix("<tool_call>\n"),
        XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
    ],
)
def test_an_xml_call_that_lacks_a_new_line_or_a_tag(chats, script):
    end = chats("qwen3-coder").answer(f"I will.\n{script}", tools=TOOLS)
    assert (end.output.text, end.tool_calls) == ("I will.", [("read", json.dumps(ARGUMENTS))])


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_new_line_after_a_call_forces_no_other(chats, family, choice):
    chat, script = chats(family), WRITERS[family]("read", ARGUMENTS)
    for space in "\n", "\n\n" * (choice == "auto"):
        if family != "llama3" or choice == "auto" or not space:
            assert chat.calls(script + space, tools=TOOLS, tool_choice=choice) == [("read", ARGUMENTS)]
            assert (chat.events[-1].output.finish_reason, chat.events[-1].output.text) == ("stop", "")


THINKERS = [("qwen3", "<think>\n", HERMES), ("qwen3.5", "", XML)]


@pytest.mark.parametrize(("family", "opening", "call"), THINKERS)
@pytest.mark.parametrize("closing", ["", "\n", "\n</think>", "\n</think>\n\n"])
def test_a_whole_call_that_ends_a_thought_is_a_call(chats, family, opening, call, closing):
    end = chats(family).answer(f"{opening}So:\n{call}{closing}", tools=TOOLS)
    assert (end.output.reasoning, end.output.text, end.output.finish_reason) == ("So:", "", "stop")
    assert end.tool_calls == [("read", json.dumps(ARGUMENTS))]


@pytest.mark.parametrize(("family", "opening", "call"), THINKERS)
def test_a_mere_mention_stays_thought(chats, family, opening, call):
    unsound = call.replace("read", "other"), call.replace("path", "where"), call[:40]
    for thought, text in [(f"Not {call} yet", ""), (f"Not\n{call}", "No."), *((f"Hm {one}", "") for one in unsound)]:
        end = chats(family).answer(f"{opening}{thought}\n</think>\n\n{text}", tools=TOOLS)
        assert (end.output.reasoning, end.output.text, end.tool_calls) == (thought.rstrip(), text, [])


@pytest.mark.parametrize(("family", "opening", "call"), THINKERS)
def test_the_model_can_stop_within_its_thought(chats, family, opening, call):
    output = chats(family).answer(f"{opening}I give up", tools=TOOLS).output
    assert (output.reasoning, output.finish_reason) == ("I give up", "stop")
