"""What the server can do, from Python."""

import asyncio
import dataclasses
import inspect
import json
import pickle
import warnings
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, field_validator
from support.chats import Chat, tool, write_family
from support.models import write_model
from support.schemas import chain
from support.scripted import say, scripted
from support.servers import until, user

from forerun import LLM, ForerunError, GenerationOptions, InputError, ToolCall
from forerun.api.options import EngineOptions
from forerun.config import EngineConfig, GenerationConfig

SEEDED = {"temperature": 1, "seed": 5, "max_tokens": 12}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


class City(BaseModel):
    """A place."""

    name: str
    size: int = 0

    @field_validator("name")
    @classmethod
    def _is_known(cls, name):
        assert name != "Atlantis", "it has sunk"
        return name


def weather(city: Literal["Paris", "Rome"], days: int = 1):
    """Tells the weather."""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture(scope="module")
def puppet(qwen):
    with scripted():
        return LLM(qwen, drafter="lookup", learn=False, progress=False)


@pytest.fixture
def llm(tiny):
    return LLM(tiny, progress=False)


def test_an_editor_sees_every_option():
    def names(config):
        return {field.name for field in dataclasses.fields(config)}

    assert names(EngineConfig) - inspect.signature(LLM).parameters.keys() == set(EngineOptions.__annotations__)
    assert names(GenerationConfig) <= GenerationOptions.__annotations__.keys()


@pytest.mark.parametrize(
    "form",
    [
        City.model_json_schema(),
        {"type": "json_schema", "json_schema": {"name": "city", "schema": City.model_json_schema()}},
        {"type": "json_schema", "schema": City.model_json_schema()},
        {"type": "json_object"},
    ],
)
def test_a_schema_holds_after_the_thought(puppet, form):
    output = puppet.generate(user(say('<think>\nhm\n</think>\n\n{"name": "Rome"} and more')), response_format=form)
    assert (output.reasoning.strip(), output.parsed) == ("hm", {"name": "Rome"})


def test_a_pydantic_model_comes_back_as_an_instance_and_a_failure_loses_no_text(puppet):
    def answer(name, **options):
        return puppet.generate(user(say(f'{{"name": "{name}"}}')), response_format=City, think=False, **options)

    assert pickle.loads(pickle.dumps(answer("Rome"))).parsed == City(name="Rome")
    assert json.loads(json.dumps(dataclasses.asdict(answer("Rome"))))["text"] == '{"name": "Rome"}'
    for output, cause in (answer("Atlantis"), "it has sunk"), (answer("Rome", max_tokens=3), "cut off at max_tokens"):
        assert output.text.startswith('{"name')
        with pytest.raises(ForerunError, match=cause):
            _ = output.parsed


def test_a_keyword_that_is_not_enforced_gets_a_warning_or_with_strict_an_error(puppet):
    schema = {"type": "array", "uniqueItems": True}
    with pytest.warns(UserWarning, match="uniqueItems") as caught:
        puppet.generate(user(say("[]")), response_format=schema)
    assert caught[0].filename == __file__
    with pytest.raises(InputError, match="uniqueItems"):
        puppet.generate(user("a"), response_format={"type": "json_schema", "schema": schema, "strict": True})


def test_a_grammar(llm):
    assert llm.generate(user("a"), grammar='root ::= "yes" | "no"').text in ("yes", "no")


def test_a_tool_loop_shows_the_model_what_the_server_would(puppet, qwen):
    definition = tool("weather", type="object", properties={"city": {"type": "string"}})
    messages = user(say(CALL))
    output = puppet.generate(messages, tools=[definition], think=False)
    assert output.tool_calls == [ToolCall(output.tool_calls[0].id, "weather", {"city": "Paris"})]
    messages += [output.message, {"role": "tool", "tool_call_id": output.tool_calls[0].id, "content": "rain"}]
    shown = puppet.tokenizer.decode(puppet.tokenize(messages, tools=[definition]), skip_special_tokens=False)
    assert shown == Chat(qwen).prompt(messages, tools=[definition])
    assert CALL in shown


def test_a_function_or_a_model_is_a_tool(puppet):
    shown = puppet.tokenizer.decode(puppet.tokenize(user("a"), tools=[weather, City]))
    assert '"name": "weather", "description": "Tells the weather."' in shown
    assert '"name": "City", "description": "A place."' in shown
    for choice in "weather", ["weather"], {"type": "function", "function": {"name": "weather"}}:
        asked = user(say(CALL.replace("Paris", "Bonn")))
        [call] = puppet.generate(asked, tools=[City, weather], tool_choice=choice, think=False).tool_calls
        assert (call.name, call.arguments["city"] in ("Paris", "Rome")) == ("weather", True)
    assert not puppet.generate(user(say(CALL)), tools=[weather], tool_choice="none").tool_calls
    assert (
        len(puppet.generate(user(say(f"{CALL}\n{CALL}")), 300, tools=[weather], parallel_tool_calls=False).tool_calls)
        == 1
    )


def test_the_template_s_arguments(puppet):
    def shown(messages, **options):
        return puppet.tokenizer.decode(puppet.tokenize(messages, **options), skip_special_tokens=False)

    assert shown(user("a"), chat_template_kwargs={"enable_thinking": False}) == shown(user("a"), think=False)
    assert shown(user("a"), think=False) != shown(user("a"))
    assert shown(user("a"), add_generation_prompt=False).endswith("a<|im_end|>\n")
    assert shown([*user("a"), {"role": "assistant", "content": "red,"}], continue_final_message=True).endswith("red,")


def test_token_ids_are_a_prompt(llm):
    ids, expected = llm.tokenize(user("one")), llm.generate(user("one"), **SEEDED).token_ids
    for prompt in ids, tuple(ids), np.array(ids):
        assert llm.generate(prompt, **SEEDED).token_ids == expected
    if hasattr(llm.tokenizer, "enable_truncation"):  # from tokenizers 1.0 on, it cannot be changed
        llm.tokenizer.enable_truncation(1)
    assert llm.tokenize(user("one")) == ids
    assert llm.max_context == 320


def test_choice_i_uses_the_seed_plus_i(llm):
    expected = [llm.generate("one", **SEEDED | {"seed": seed}).text for seed in (5, 6, 7)]
    assert [choice.text for choice in llm.generate("one", n=3, **SEEDED).choices] == expected
    stream, texts = llm.stream("one", n=3, **SEEDED), ["", "", ""]
    for piece in stream:
        texts[stream.choice] += piece
    assert texts == expected == [choice.text for choice in stream.output.choices]


def test_a_prompt_is_scored(llm):
    first = llm.generate("one", 1, logprobs=0)
    scored = llm.generate(llm.tokenize("one") + first.token_ids, 0, prompt_logprobs=True)
    assert (scored.token_ids, len(scored.prompt_logprobs), scored.prompt_logprobs[-1]) == ([], 3, first.logprobs[0])


def test_each_prompt_of_a_batch_has_its_own_options(llm):
    own = [{"max_tokens": 3}, {"n": 2, "seed": 9}, {"temperature": 0, "response_format": {"enum": [1]}}]
    prompts = ["one", "two", user("three")]
    outputs = llm.generate_batch(prompts, per_prompt=own, **SEEDED)
    for prompt, options, output in zip(prompts, own, outputs, strict=True):
        alone = llm.generate(prompt, **SEEDED | options)
        assert [choice.token_ids for choice in output.choices] == [choice.token_ids for choice in alone.choices]


def test_a_bar_keeps_out_of_a_log_unless_it_is_asked_for(tiny, capsys):
    llm = LLM(tiny)
    capsys.readouterr()
    llm.generate_batch(["one", "two"], 2)
    assert not capsys.readouterr().err
    llm.generate_batch(["one", "two"], 2, progress=True)
    assert "Answering" in capsys.readouterr().err


@pytest.mark.parametrize("bad", ["x" * 400, "", [{"role": "user"}], [999]], ids=["long", "empty", "message", "id"])
def test_an_error_in_a_batch_names_its_prompt(llm, bad):
    with pytest.raises(InputError, match="prompt at index 1"):
        llm.generate_batch(["one", bad, "three"])


def test_a_string_for_a_chat_model_gets_the_same_result_and_a_hint(puppet, llm, tmp_path):
    with pytest.warns(UserWarning, match="messages") as caught:
        assert puppet.generate(say("") + " Go").text == ""
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="messages"):
        assert llm.generate("Why?", 5).token_ids == llm.generate(llm.tokenize("Why?"), 5).token_ids
    (base := write_model(tmp_path / "base") / "tokenizer_config.json").unlink()
    with warnings.catch_warnings(action="error"):
        llm.generate("The colours are", 5)
        llm.generate("<s>user: Why?", 5)
        LLM(base.parent).generate("Why?", 5)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"n": 0}, "n must"),
        ("a", {"tools": [weather]}, "needs a list of messages"),
        ("a", {"response_format": "json"}, "response_format"),
        ("a", {"response_format": {"const": object()}}, "not JSON"),
        ("a", {"response_format": {"type": "json_schema"}}, "go together"),
        ("a", {"response_format": Chat}, "no JSON schema"),
        ("a", {"response_format": {}, "grammar": "start: /a/"}, "not both"),
        ("a", {"grammar": "start: " + "(" * 50_000 + "/a/" + ")" * 50_000}, "cannot be"),
        ("a", {"response_format": chain(1000)}, "limit"),
        ("a", {"response_format": chain(12_000, lambda ref: {"anyOf": [ref]}, anchors=True)}, "limit"),
        ([1, "a"], {}, "whole numbers"),
        ([1], {"suffix": "b"}, "suffix"),
        (user("a"), {"tools": weather}, "must be a list"),
        (user("a"), {"tools": [5]}, "a tool must be"),
        (user("a"), {"tools": [lambda: 0]}, "needs a name"),
        (user("a"), {"tools": [weather, weather]}, "same name"),
        (user("a"), {"tools": [weather], "tool_choice": "other"}, "not among"),
        (user("a"), {"tool_choice": "required"}, "not among"),
        ([{"role": "assistant", "tool_calls": [1]}], {"tools": []}, "tool_calls"),
        (user("a"), {"chat_template_kwargs": "x"}, "must be a dict"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_options(llm, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        llm.generate(prompt, **options)


def test_an_unknown_argument_of_the_model():
    with pytest.raises(InputError, match="'draft_model'"):
        LLM("./missing", draftmodel="x")


def test_async_gives_the_same_and_leaves_the_loop_free(llm):
    async def main():
        stream = llm.astream("one", **SEEDED)
        one, batch = await asyncio.gather(llm.agenerate("one", **SEEDED), llm.agenerate_batch(["two", "one"], **SEEDED))
        return [one.text, batch[1].text, "".join([piece async for piece in stream]), stream.output.text]

    assert asyncio.run(main()) == [llm.generate("one", **SEEDED).text] * 4
    with pytest.raises(InputError, match="empty"):
        asyncio.run(llm.agenerate(""))


def test_a_cancelled_task_and_a_closed_stream_stop_their_work(tmp_path):
    llm = LLM(write_model(tmp_path / "long", max_position_embeddings=10**6))
    endless = {"max_tokens": None, "ignore_eos": True}

    async def main():
        task = asyncio.create_task(llm.agenerate("one", **endless))
        await asyncio.to_thread(until, lambda: llm._runner.busy)
        task.cancel()
        await asyncio.to_thread(until, lambda: not llm._runner.busy)
        await anext(stream := llm.astream("one", **endless))
        assert llm._runner.busy
        await stream.aclose()
        await asyncio.to_thread(until, lambda: not llm._runner.busy)

    asyncio.run(main())


def test_a_stream_gives_each_call_as_soon_as_it_is_whole(puppet):
    stream, seen = puppet.stream(user(say(f"So.\n{CALL}\n{CALL}")), 300, tools=[weather]), []
    stream.on_tool_call = lambda call: seen.append((call, stream.output))
    assert "".join(stream) == "So."
    assert seen == [(call, None) for call in stream.output.tool_calls]
    assert [call.arguments for call, _ in seen] == [{"city": "Paris"}] * 2


def test_answers_come_as_they_finish_and_an_error_is_one_prompt_s_alone(puppet):
    taken = []

    def prompts():
        for index, prompt in enumerate([user(say("x" * 200)), [], user("y" * 40_000), *[user(say("a"))] * 200]):
            taken.append(index)
            yield prompt

    answers = puppet.generate_as_completed(prompts(), max_tokens=300, draft=False)
    results = [next(answers) for _ in range(3)]
    assert len(taken) < 40
    results = dict([*results, *answers])
    assert (sorted(results), list(results).index(0) > 2) == (taken, True)
    assert (results[0].text, {results[index].text for index in taken[3:]}) == ("x" * 200, {"a"})
    assert ("no messages" in str(results[1]), isinstance(results[2], InputError)) == (True, True)
    with pytest.raises(InputError, match="temperature"):
        puppet.generate_as_completed([], temperature=-1)
