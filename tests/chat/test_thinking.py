"""Thoughts, on real templates with a scripted model."""

import json

import pytest
from support.chats import VOCABULARIES, Chat, tool, write_family
from support.models import TEMPLATE
from support.scripted import say, scripted, write_scripted
from support.servers import user

from forerun import LLM, InputError

THOUGHT = "First é, then <tool_call> or [TOOL_CALLS].\n\nSo."
# What comes before a thought, and between it and the answer's text.
AROUND = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "smollm3": ("<think>\n", "\n</think>\n"),
    "minicpm5": ("", "\n</think>\n\n"),
    "lfm2-moe": ("<think>", "</think>"),
    "r1": ("", "\n</think>\n\n"),
    "ministral": ("[THINK]", "[/THINK]"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


@pytest.fixture(scope="module", params=[(family, kind) for family in AROUND for kind in VOCABULARIES], ids="-".join)
def chat(request, tmp_path_factory):
    chat = Chat(write_family(tmp_path_factory.mktemp("model"), *request.param))
    chat.family, chat.vocabulary = request.param
    before, between = AROUND[chat.family]
    # A control token never shows, and free text cannot hold one.
    chat.thought = THOUGHT.replace("[TOOL_CALLS]", "it") if chat.family == "ministral" else THOUGHT
    chat.thought = chat.thought.replace("<tool_call>", "it") if chat.vocabulary == "controls" else chat.thought
    chat.script = lambda text: before + chat.thought + between + text
    return chat


def parts(end):
    return end.output.reasoning, end.output.text


@pytest.mark.parametrize("fields", [{}, {"tools": [tool()]}, {"response_format": FORMAT}], ids=str)
def test_a_thought_is_free_and_comes_apart_from_the_answer(chat, fields):
    end = chat.answer(chat.script('{"a": 1}'), think=True, **fields)
    assert (*parts(end), end.tool_calls) == (chat.thought, '{"a": 1}', [])
    assert sum(bool(event.thought) for event in chat.events) > 15
    counted = chat.model.tokenizer.core.decode(end.output.token_ids[: end.output.reasoning_tokens])
    assert "So." in counted
    assert "{" not in counted


def test_the_schema_holds_after_the_thought(chat):
    end = chat.answer(chat.script('No JSON {"a": 1}'), think=True, response_format=FORMAT)
    assert (end.output.reasoning, json.loads(end.output.text)) == (chat.thought, {"a": 1})


def test_stop_strings_apply_to_the_answer_alone(chat):
    end = chat.answer(chat.script("One é.\nTwo"), think=True, stop=["\n", "First"])
    assert (*parts(end), end.stop_string) == (chat.thought, "One é.", "\n")


def test_a_thought_that_is_cut_off_is_not_the_answer(chat):
    opening = len(chat.model.tokenizer.encode(AROUND[chat.family][0]))
    end = chat.answer(chat.script("Hi"), think=True, max_tokens=opening + 5)
    assert (*parts(end), end.output.reasoning_tokens) == ("First", "", opening + 5)


@pytest.mark.parametrize("fields", [{}, {"response_format": FORMAT}], ids=str)
def test_a_budget_closes_the_thought_between_characters_and_inside_a_step(chat, fields):
    thoughts, inside = set(), False
    for budget in range(1, 11):
        end = chat.answer(chat.script('{"a": 1}'), thinking_budget=budget, **fields)
        assert (end.output.text, chat.thought.startswith(end.output.reasoning)) == ('{"a": 1}', True)
        assert len(chat.model.tokenizer.encode(end.output.reasoning)) <= budget + 1
        plain = chat.answer(chat.script('{"a": 1}'), thinking_budget=budget, draft=False, **fields)
        assert plain.output.token_ids == end.output.token_ids
        thoughts.add(end.output.reasoning)
        inside |= any(end.sources[: end.output.reasoning_tokens])
    assert len(thoughts) > 5
    assert inside


@pytest.mark.parametrize(
    "off", [{"think": False}, {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}], ids=str
)
def test_thinking_can_be_switched_off(chat, off):
    has_no_switch = chat.family in ("ministral", "gpt-oss", "lfm2-moe")
    assert parts(chat.answer(chat.script("Hi") if has_no_switch else "Hi", **off)) == ("", "Hi")
    assert has_no_switch or chat.prompt(user("a"), **off).rstrip().endswith(AROUND[chat.family][1].strip())


def test_an_earlier_thought_goes_back_as_the_template_wants_it(chat):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    called = {"role": "assistant", "content": "Wait.", "reasoning_content": "MY PLAN", "tool_calls": [call]}
    messages = [*user("a"), called, {"role": "tool", "tool_call_id": "c", "content": "b"}]
    assert ("MY PLAN" in chat.prompt(messages, tools=[tool()])) == (chat.family not in ("r1", "smollm3"))
    later = [*messages, {"role": "assistant", "content": "c"}, *user("d")]
    assert ("MY PLAN" in chat.prompt(later, tools=[tool()])) == (chat.family == "ministral")


def test_a_continued_message_goes_on_as_text(chat):
    started = [{"role": "assistant", "content": "The colours are red,"}]
    assert chat.prompt([*user("a"), *started], continue_final_message=True).endswith("are red,")
    assert parts(chat.answer(" green", after=started, continue_final_message=True)) == ("", " green")


def test_an_effort_goes_to_a_template_that_knows_it_and_is_a_budget_for_any_other(tmp_path):
    knowing, other = (Chat(write_family(tmp_path / name, name)) for name in ("gpt-oss", "qwen3.5"))
    for effort, shown in ("minimal", "low"), ("high", "high"), ("xhigh", "high"):
        assert f"Reasoning: {shown}\n" in knowing.prompt(user("a"), reasoning_effort=effort)
    script = "".join(f"{number}," for number in range(120)) + "\n</think>\n\nHi"
    lengths = [len(other.answer(script, reasoning_effort=effort).output.reasoning) for effort in ("minimal", "high")]
    assert lengths == [256, script.index("\n")]
    with pytest.raises(InputError, match="reasoning_effort"):
        other.prompt(user("a"), reasoning_effort="some")


def test_a_model_that_opens_a_thought_unannounced(tmp_path):
    chat = Chat(write_scripted(tmp_path, TEMPLATE))
    for fields in {}, {"tools": [tool()]}:
        assert parts(chat.answer("\n<think>a <tool_call></think> b", **fields)) == ("a <tool_call>", "b")
        for text in " <thing>", "<th", "a <think>b</think>":
            assert parts(chat.answer(text, **fields)) == ("", text)


def test_python_and_the_terminal_keep_the_thought_apart(tmp_path, cli):
    folder, asked = write_family(tmp_path / "model", "qwen3"), say("<think>\nLet me see\n</think>\n\nHi <")
    with scripted():
        llm = LLM(folder)
        status, printed, errors = cli("run", asked, "--model", folder)
    output = llm.generate(user(asked))
    assert (output.reasoning, output.text) == ("Let me see", "".join(llm.stream(user(asked)))) == ("Let me see", "Hi <")
    assert llm.generate(user(asked), thinking_budget=4).reasoning == "Let"
    assert (status, printed, "Let me see" in errors) == (0, "Hi <\n", True)
    with pytest.warns(UserWarning, match="no thought"):
        assert llm.generate(asked, think=True).text.startswith("<think>")
