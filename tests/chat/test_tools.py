"""Grammars and tool calls, without HTTP."""

import json
import random

import pytest
from support.models import byte_tokenizer, load, write_model

from forerun.chat import tools
from forerun.chat.grammar import Grammar
from forerun.chat.template import ChatTemplate
from forerun.core.tree import Source, Tree
from forerun.server.call import Call
from forerun.server.protocols.openai_request import parse_chat

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}


def body_of(messages=({"role": "user", "content": "hi"},), **fields):
    return parse_chat(
        Call(parse_chat, json.dumps({"messages": messages, "tools": [TOOL]} | fields).encode(), None)
    ).request


@pytest.fixture(params=[[], ["<think>"], ["<think>", "<tool_call>", "</tool_call>"]], ids=len)
def model(request, tmp_path):
    """Some models have tokens of their own for these tags."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(request.param)
    tokenizer.save(str(write_model(tmp_path / "model") / "tokenizer.json"))
    return load(tmp_path / "model")


def allows(model, body, text):
    matcher = model.vocabulary.compile(model.renderer.render(body).grammar)
    return matcher.consume_tokens([*model.tokenizer.encode(text), 257])


def test_the_grammar_allows_text_and_only_sound_calls(model):
    call = CALL.replace('"</tool_call>"', '"b"')
    for text in "", "plain <b>", "<think>hm", call, f"<think>so\n{call}\n{call}":
        assert allows(model, body_of(), text), text
    for text in call.replace('"f"', '"g"'), call.replace('"b"', "1"), call[:-15], "x<tool_call>y", call + "after":
        assert not allows(model, body_of(), text), text
    assert not allows(model, body_of(tool_choice="required"), "plain")
    assert not allows(model, body_of(parallel_tool_calls=False), f"{call}\n{call}")
    either = body_of(response_format={"type": "json_object"})
    assert [allows(model, either, text) for text in (call, '{"x": 1}', "plain")] == [True, True, False]


def test_steering_drops_forbidden_guesses_and_adds_forced_tokens(model):
    vocabulary = model.vocabulary
    grammar = Grammar(vocabulary, vocabulary.compile('start: "ab" ("cx" | "dy") /[0-9]/'))
    a, b, c, d, x, y, z, one = model.tokenizer.encode("abcdxyz1")
    grammar.accept(a)
    tree = Tree([a, z, b, z, c, d], [-1, 0, 0, 2, 2, 2], [1, 0.6, 0.4, 0.2, 0.1, 0.05], [Source.COPIED] * 6)
    steered = grammar.steer(tree, 9)
    assert (steered.tokens, steered.parents) == ([a, b, c, x, d, y], [-1, 0, 1, 2, 1, 4])
    assert steered.reach == pytest.approx([1, 1, 0.25, 0.25, 0.125, 0.125])
    assert grammar.steer(tree, 3).sources[1:] == [Source.FORCED, Source.COPIED]
    assert grammar.allowed().nonzero()[0].tolist() == [b]
    for token in b, d, y:
        grammar.accept(token)
    assert grammar.steer(Tree([y, x, one], [-1, 0, 0], [1, 0.5, 0.2], [0] * 3), 9).tokens == [y, one]


@pytest.mark.parametrize("seed", range(10))
def test_calls_are_read_the_same_however_the_text_is_cut(seed):
    text, rng, reader = f"a <tool b\n{CALL}\n{CALL}\n<tool_call>\n{{", random.Random(seed), tools.ToolCallParser()
    cuts = [0, *sorted(rng.sample(range(len(text)), 15 * seed)), len(text)]
    found = [reader.feed(text[start:end]) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert "".join(content for content, _ in found) + reader.finish() == "a <tool b\n<tool_call>\n{"
    assert [(call.name, call.arguments) for _, calls in found for call in calls] == [("f", '{"a": "</tool_call>"}')] * 2


def rendered(source, body):
    chat = tools.for_template(body.prompts[0], source)
    return ChatTemplate(source, {}).render(chat.messages, variables=chat.variables)


def test_a_template_that_knows_the_form_is_given_the_tools_and_any_other_is_taught():
    called = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "b"}'}}],
    }
    body = body_of([called, *({"role": "tool", "content": result} for result in "12")], chat_template_kwargs={"x": 7})
    knowing = "{{ tools[0].function.name }}<tool_call>{{ messages[0].tool_calls[0].function.arguments.a }}{{ x }}"
    assert rendered(knowing, body) == "f<tool_call>b7"
    system, assistant, results = rendered(
        "{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}", body
    ).split("|")[1:]
    assert json.dumps(TOOL["function"]) in system
    assert assistant == "assistant:" + CALL.replace('"</tool_call>"', '"b"')
    assert results == "user:<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
