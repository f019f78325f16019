"""What the official client gets from a real model. The faults are ones that users met in other servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.models import REAL_MODEL
from support.servers import user

from forerun import LLM

LOOP = "red green blue " * 8 + "red"
OFF = {"extra_body": {"draft": False}}
PERSON = {
    "type": "object",
    "properties": {
        "full name of the person": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["full name of the person", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog", "金魚"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PERSON}} for name in ("add_person", "find_person")
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_HOME", str(tmp_path_factory.mktemp("plain")))
        return LLM(REAL_MODEL, "q8", "none")


def content(stream):
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1, "seed": 5},
        {"temperature": 0.8, "seed": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4},
        {"temperature": 0, "logit_bias": {4461: -100, 2654: 3}, "stop_token_ids": [30]},
    ],
)
def test_answers_are_plain_decoding_s(real, plain, options):
    expected = plain.generate(LOOP, 20, **options)
    reply = real.complete(LOOP, max_tokens=20, extra_body=options)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (expected.text, len(expected.token_ids))
    expected = plain.generate(user("Count to ten."), 20, **options)
    assert real.chat("Count to ten.", max_tokens=20, extra_body=options).choices[0].message.content == expected.text
    assert content(real.chat("Count to ten.", max_tokens=20, stream=True, extra_body=options)) == expected.text


def test_limits_and_stops_inside_a_step(real):
    replies = [real.complete(LOOP, max_tokens=count) for count in range(1, 13)]
    assert [reply.usage.completion_tokens for reply in replies] == list(range(1, 13))
    assert {reply.choices[0].finish_reason for reply in replies} == {"length"}
    assert replies[-1].timings["steps"] < 6
    stopped = real.complete(LOOP, stop="blue").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" green ", "stop")
    *chunks, last = real.complete(LOOP, stop=["een blu"], stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == " gr"
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.completion_tokens) == ("stop", [], 2)


def test_logprobs_are_plain_decoding_s_for_drafted_tokens_too(real, plain):
    expected = plain.generate(LOOP, 9, logprobs=2).logprobs
    reply = real.complete(LOOP, max_tokens=9, logprobs=2)
    found = reply.choices[0].logprobs
    assert reply.timings["draft_n_accepted"] > 3
    assert found.token_logprobs == [scores.logprob for scores in expected]
    assert [list(top.values()) for top in found.top_logprobs] == [list(scores.top.values()) for scores in expected]
    assert (found.tokens[:2], found.text_offset[:2]) == ([" green", " blue"], [len(LOOP), len(LOOP) + 6])

    fields = {"max_tokens": 8, "logprobs": True, "top_logprobs": 3}
    whole = real.chat("Count.", **fields).choices[0]
    choices = [chunk.choices[0] for chunk in real.chat("Count.", stream=True, **fields)]
    assert [
        entry for choice in choices if choice.logprobs for entry in choice.logprobs.content
    ] == whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in whole.logprobs.content).decode() == whole.message.content
    assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {3}


def test_emoji_and_cjk_stream_whole(real):
    text = "".join(chunk.choices[0].text for chunk in real.complete("🙂你好世界\n" * 6, max_tokens=40, stream=True))
    assert text == real.complete("🙂你好世界\n" * 6, max_tokens=40).choices[0].text
    assert text.startswith("🙂你好世界\n" * 2)


def test_max_completion_tokens_content_parts_and_the_developer_role(real):
    parts = [{"type": "text", "text": "Tell me "}, {"type": "text", "text": "a story."}]
    reply = real.chat([{"role": "developer", "content": "Be brief."}, *user(parts)], max_completion_tokens=7)
    assert reply.usage.completion_tokens == 7
    assert (
        reply.choices
        == real.chat([{"role": "system", "content": "Be brief."}, *user("Tell me a story.")], max_tokens=7).choices
    )


def test_choices_take_consecutive_seeds_and_share_their_prompt_s_work(real):
    prompt, before = "Name a fruit. " * 60, real.metric("forerun_tokens_total", kind="cached")
    reply = real.chat(prompt, n=3, seed=7, temperature=1.2, max_tokens=8)
    assert real.metric("forerun_tokens_total", kind="cached") - before > 1.5 * reply.usage.prompt_tokens
    alone = [
        real.chat(prompt, seed=seed, temperature=1.2, max_tokens=8).choices[0].message.content for seed in (7, 8, 9)
    ]
    assert [choice.message.content for choice in reply.choices] == alone
    assert len(set(alone)) > 1
    streamed = ["", "", ""]
    for chunk in real.chat(prompt, n=3, seed=7, temperature=1.2, max_tokens=8, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == alone


def test_lists_of_prompts_token_ids_and_echo(real):
    reply = real.complete([LOOP, "1 2 3"], n=2, max_tokens=2, echo=True)
    assert [choice.text for choice in reply.choices] == [LOOP + " green blue"] * 2 + ["1 2 3 4"] * 2
    assert real.complete([33, 216, 34, 216, 35], max_tokens=2, echo=True).choices[0].text == "1 2 3 4"


def test_eight_requests_at_once_are_each_as_if_alone(real):
    def answer(number):
        prompt = f"Write about the number {number}. " * (1 + 3 * number)
        return real.chat(prompt, max_tokens=20, seed=number, temperature=number % 2).choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


def test_a_second_turn_reuses_the_first_s_cache(real, plain):
    messages = user("Here is a list: " + "apples and pears, " * 30 + "What is in it?")
    first = real.chat(messages, max_tokens=12)
    messages += [first.choices[0].message.model_dump(), *user("And again?")]
    second = real.chat(messages, max_tokens=12)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 3
    assert second.choices[0].message.content == plain.generate(messages, 12).text


def test_a_prediction_is_counted_and_changes_nothing(real):
    prompt = "Describe a lighthouse."
    plain = real.chat(prompt, max_tokens=30, **OFF)
    text = plain.choices[0].message.content
    assert (plain.timings["draft_n"], plain.timings["steps"]) == (0, 29)
    words = text.split(" ")
    spoiled = " ".join([*words[:10], "zebra", "quartz", *words[12:]])
    reply = real.chat(prompt, max_tokens=30, prediction={"type": "content", "content": spoiled})
    counts = reply.usage.completion_tokens_details
    assert reply.choices == plain.choices
    assert counts.accepted_prediction_tokens > 12
    assert 0 < counts.rejected_prediction_tokens < reply.timings["draft_n"]


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_always_validates_and_its_forced_tokens_are_drafted(real, seed):
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    fields = {"response_format": schema, "temperature": seed / 2, "seed": seed}
    reply = real.chat("Invent someone.", **fields)
    jsonschema.validate(json.loads(reply.choices[0].message.content), PERSON)
    assert reply.choices == real.chat("Invent someone.", **fields, **OFF).choices
    assert reply.timings["draft_n_accepted"] >= 8


def test_json_mode_gives_an_object(real):
    reply = real.chat('Repeat this: {"name": "Ann"}', response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_tool_call_streams_and_its_result_can_be_sent_back(real):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "find_person"}}}
    whole = real.chat("Find Ann, who is 30.", **fields).choices[0]
    [call] = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "find_person")
    jsonschema.validate(json.loads(call.function.arguments), PERSON)
    choices = [chunk.choices[0] for chunk in real.chat("Find Ann, who is 30.", stream=True, **fields)]
    streamed = "".join(call.function.arguments for choice in choices for call in choice.delta.tool_calls or ())
    assert (streamed, choices[-1].finish_reason) == (call.function.arguments, "tool_calls")
    assert not any(choice.delta.content for choice in choices)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Ann lives in Oslo."}
    messages = [*user("Where does Ann live?"), whole.message, result]
    assert "Oslo" in real.chat(messages, tools=TOOLS, tool_choice="none", max_tokens=40).choices[0].message.content


def test_a_call_that_is_cut_off_is_not_passed_off_as_one(real):
    choice = real.chat("Add Bo.", tools=TOOLS, tool_choice="required", max_tokens=12).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("<tool_call>")


def test_the_other_routes(real):
    [model] = real.client.models.list()
    assert (model.id, model.max_model_len) == (REAL_MODEL, 8192)
    assert real.client.models.retrieve(REAL_MODEL) == model
    assert real.ask("/health") == (200, '{"status": "ok"}')
    names = [
        f"forerun_{name}_count" for name in ("time_to_first_token_seconds", "tokens_per_second", "tokens_per_step")
    ]
    before = list(map(real.metric, names))
    real.complete(LOOP)
    assert list(map(real.metric, names)) == [count + 1 for count in before]
