"""What clients send that other servers answer, and one conversation through every protocol."""

import json
import math

import anthropic
import ollama
import openai
import pytest
from support.chats import write_family
from support.models import TEMPLATE, forerun, write_model
from support.scripted import FAILS, say, scripted_command
from support.servers import CHAT, COMPLETE, serving, user
from support.turns import ARGUMENTS, CALL, CALLS_TWICE, FUNCTION, PARAMETERS, TEXT, THOUGHT, TOOL, thinks
from support.vocabularies import byte_tokenizer

UNUSED = "X-Forerun-Unused"


def test_one_conversation_through_each_protocol_makes_the_same_tokens(real):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    system, question, result, more = "Be brief.", "Weather in Paris?", "Rain", "What should I wear?"
    opening, closing = (
        [{"role": "system", "content": system}, *user(question)],
        [{"role": "assistant", "content": "Wet."}, *user(more)],
    )
    messages = [
        *opening,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
        *closing,
    ]
    sampled = {"temperature": 0.9, "seed": 3}
    chat = real.chat(messages, tools=[TOOL], max_tokens=24, **sampled)

    items = [
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": result},
    ]
    response = real.client.responses.create(
        instructions=system,
        input=[*user(question), *items, *closing],
        tools=[{"type": "function", **FUNCTION, "strict": False}],
        max_output_tokens=24,
        extra_body=sampled,
    )
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}]}
    message = real.anthropic.messages.create(
        model="any",
        system=system,
        messages=[
            *user(question),
            used,
            *user([{"type": "tool_result", "tool_use_id": "c1", "content": result}]),
            *closing,
        ],
        tools=[{"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}],
        max_tokens=24,
        extra_body=sampled,
    )
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]}
    turns = [*opening, called, {"role": "tool", "content": result}, *closing]
    reply = real.ollama.chat("any", turns, tools=[TOOL], options=sampled | {"num_predict": 24})
    prompt = real.exchange("/apply-template", {"messages": messages, "tools": [TOOL]})[2]["prompt"]
    raw = real.exchange("/completion", {"prompt": prompt, "n_predict": 24} | sampled)[2]

    texts = {
        chat.choices[0].message.content,
        response.output_text,
        message.content[0].text,
        reply.message.content,
        raw["content"],
    }
    lengths = {chat.usage.prompt_tokens, response.usage.input_tokens, reply.prompt_eval_count, raw["tokens_evaluated"]}
    assert (len(texts), lengths) == (1, {message.usage.input_tokens + message.usage.cache_read_input_tokens})
    assert len(texts.pop()) > 10


def test_chat_completions_stream_the_thought_and_the_arguments_apart(puppet):
    with puppet.client.chat.completions.stream(
        model="any", messages=user(CALLS_TWICE), tools=[{"type": "function", "function": FUNCTION | {"strict": True}}]
    ) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 30
        streamed = stream.get_final_completion()
    whole = puppet.chat(CALLS_TWICE, tools=[TOOL])
    for [choice] in whole.choices, streamed.choices:
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
            THOUGHT,
            TEXT,
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [ARGUMENTS] * 2
    assert whole.usage.completion_tokens_details.reasoning_tokens == 16


def test_functions_as_they_were_before_tools(puppet):
    [choice] = puppet.chat(say(CALL), functions=[FUNCTION], function_call={"name": "weather"}).choices
    assert (choice.finish_reason, json.loads(choice.message.function_call.arguments)) == ("function_call", ARGUMENTS)
    chunks = [
        chunk.choices[0].delta.function_call for chunk in puppet.chat(say(CALL), functions=[FUNCTION], stream=True)
    ]
    assert json.loads("".join(chunk.arguments for chunk in chunks if chunk)) == ARGUMENTS
    messages = [*user("a"), choice.message, {"role": "function", "name": "weather", "content": say("Rain.")}]
    assert puppet.chat(messages, functions=[FUNCTION]).choices[0].message.content == "Rain."


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"top_k": -1, "max_tokens": -1, "stop": ""}, "ab ab"),
        ({"stop": ["", " "], "max_tokens": 9.0, "temperature": "0"}, "ab"),
        ({"n_predict": 1}, "a"),
        ({"thinking": False, "tools": [TOOL], "tool_choice": {"type": "auto"}}, "ab ab"),
        ({"messages": user(["One part, and", {"type": "text", "text": say("another")}])}, "another"),
        ({"max_tokens": 0}, ""),
        ({"repeat_penalty": 100, "max_tokens": 1}, ""),
        ({"logit_bias": [[64, False]], "max_tokens": 1}, ""),
        ({"grammar": 'root ::= "ab" "!"{2}'}, "ab!!"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"guided_choice": ["x", "abc"]}, "abc"),
        ({"structured_outputs": {"regex": "ab/{2}"}}, "ab//"),
    ],
    ids=str,
)
def test_other_servers_fields_are_honoured(puppet, fields, text):
    body = {"messages": user(say("ab ab")), "think": False, "temperature": 0}
    status, headers, reply = puppet.exchange("/chat/completions", body | fields)
    assert (status, headers[UNUSED], reply["choices"][0]["message"]["content"]) == (200, None, text)


def test_a_grammar_begins_after_the_thought(puppet):
    message = puppet.chat(thinks("ab"), extra_body={"grammar": 'root ::= "ab!"'}).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, "ab!")


@pytest.mark.parametrize("stream", [False, True])
def test_what_was_not_used_is_named_in_a_header_and_in_the_log(puppet, stream):
    part = {"type": "text", "text": "secret", "cache_control": {"type": "ephemeral"}}
    fields = {
        "store": True,
        "verbosity": "low",
        "keep_alive": 1,
        "num_ctx": 1,
        "cache_prompt": False,
        "a\r\n\x1b,é": "secret",
    }
    fields |= {"max_tokens": 3, "max_completion_tokens": 4, "ignore_eos": True, "stream": stream}
    odd = {
        "type": "function",
        "function": {"name": "f", "parameters": {"type": "object", "propertyNames": {"maxLength": 1}}},
    }
    status, headers, _ = puppet.exchange(CHAT, {"messages": user([part]), "tools": [odd, {"type": "custom"}]} | fields)
    names = {
        "store",
        "verbosity",
        "keep_alive",
        "num_ctx",
        "cache_prompt",
        "a%0D%0A%1B%2C%C3%A9",
        "ignore_eos",
        "tools.custom",
    }
    names |= {"messages.content.cache_control", "max_tokens (overridden)", "schema.propertyNames"}
    assert (status, set(headers[UNUSED].split(", "))) == (200, names)
    assert f"POST {CHAT}: not used: {headers[UNUSED]}\n" in puppet.log.read_text()
    assert "secret" not in puppet.log.read_text()


def test_a_refusal_is_logged_with_its_reason_and_without_the_text(puppet):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "hush"}}}
    for fields, reason in [
        ({"reasoning_effort": "hush"}, "unknown reasoning_effort"),
        ({"response_format": schema}, "the schema cannot be enforced"),
        ({"grammar": "root ::= (hush"}, "the grammar cannot be read"),
        ({"messages": [{"role": "hush", "content": "hush"}]}, "messages.0.role"),
    ]:
        assert puppet.ask(CHAT, {"messages": user("hush")} | fields)[0] == 400
        assert f"POST {CHAT}: 400, {reason}" in puppet.log.read_text()
    assert "hush" not in puppet.log.read_text()


def test_half_a_character_becomes_a_replacement(puppet):
    call = {"function": {"name": "weather", "arguments": '{"city": "\\udc00"}'}}
    body = json.dumps(
        {"messages": [*user("cut \ud83c, 🙂 \\ud83c #"), {"role": "assistant", "tool_calls": [call]}]}
    ).encode()
    for data in body, body.replace(b"#", "🙂".encode()[:2]):
        assert puppet.ask(CHAT, data)[0] == 200
        prompt = puppet.exchange("/apply-template", data)[2]["prompt"]
        assert "cut \ufffd, 🙂 \\ud83c " in prompt
        assert '{"city": "\ufffd"}' in prompt


def test_a_prompt_is_scored_as_it_would_be_if_it_were_the_answer(real):
    start = "Once upon a time, " * 25
    made = real.complete(start, max_tokens=6, logprobs=2).choices[0]
    for max_tokens, stream in (0, False), (0, True), (1, False):
        reply = real.complete(start + made.text, max_tokens=max_tokens, logprobs=2, echo=True, stream=stream)
        [choice] = list(reply)[-1].choices if stream else reply.choices
        scores, end = choice.logprobs, -max_tokens or None
        assert ("".join(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (choice.text, None, None)
        assert scores.token_logprobs[:end][-6:] == made.logprobs.token_logprobs
        assert scores.text_offset[:end][-6:] == made.logprobs.text_offset
        assert all(map(math.isfinite, scores.token_logprobs[1:]))
    assert real.complete(start + made.text, max_tokens=0, logprobs=1, echo=True).usage.completion_tokens == 0


def test_llama_server_s_tokens(real):
    text = "Hi 媽<|im_end|>"
    tokens = real.exchange("/tokenize", {"content": text})[2]["tokens"]
    assert (tokens[-1], real.exchange("/detokenize", {"tokens": tokens})[2]["content"]) == (2, text)
    assert 2 not in real.exchange("/tokenize", {"content": text, "parse_special": False})[2]["tokens"]
    pieces = [one["piece"] for one in real.exchange("/tokenize", {"content": text, "with_pieces": True})[2]["tokens"]]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces).decode() == text
    status, _, reply = real.exchange("/detokenize", {"tokens": [-1]})
    assert (status, reply["error"]["code"]) == (400, 400)


def test_local_pages_and_apps_may_call_and_other_sites_may_not(small):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    for origin in "http://localhost:3000", "app://obsidian.md", "tauri://localhost", "vscode-webview://1a2b":
        status, headers, _ = small.exchange(CHAT, method="OPTIONS", Origin=origin, **asking)
        assert (status, headers["Access-Control-Allow-Origin"], headers["Access-Control-Allow-Headers"]) == (
            200,
            origin,
            "x-api-key",
        )
        for body, expected in ({"prompt": "a"}, 200), ({}, 400):
            status, headers, _ = small.exchange(COMPLETE, body, Origin=origin)
            assert (status, headers["Access-Control-Allow-Origin"]) == (expected, origin)
    for origin in "https://example.com", "http://localhost.example.com", "null":
        for status, headers, _ in (
            small.exchange(CHAT, method="OPTIONS", Origin=origin, **asking),
            small.exchange("/api/tags", Origin=origin),
        ):
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    assert small.ask(CHAT, method="OPTIONS")[0] == 204


def test_any_model_is_ours_and_other_jobs_are_refused_by_name(puppet):
    assert puppet.client.models.retrieve("any").id == "puppet"
    with pytest.raises(openai.NotFoundError, match="embeddings are not supported by any model here"):
        puppet.client.embeddings.create(model="any", input="a")
    assert "reranking" in puppet.ask("/v1/rerank", {})[1]
    assert "images" in puppet.ask("/v1/images/generations", {})[1]


def test_infill_and_the_flags(tmp_path):
    folder, tokenizer, template = write_model(tmp_path / "model"), byte_tokenizer(), tmp_path / "own.jinja"
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template.write_bytes(b"\xef\xbb\xbfOwn\r\n" + TEMPLATE.encode())
    flags = "--strict", "--alias", "any", "--chat-template", template, "--allow-origin", "https://*.example.com/"
    with serving(tmp_path, "--model", folder, "--threads", 1, *flags) as server:
        expected = server.complete("<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>", max_tokens=8).choices[0].text
        infill = {"input_prefix": "a", "prompt": "b", "input_suffix": "c", "n_predict": 8, "temperature": 0}
        assert server.exchange("/infill", infill)[2]["content"] == expected != ""
        assert server.complete("ab", suffix="c", max_tokens=8).choices[0].text == expected
        assert (
            server.ollama.generate("any", "ab", "c", options={"num_predict": 8, "temperature": 0}).response == expected
        )
        chunks = [
            json.loads(line[6:]) for line in server.ask("/infill", infill | {"stream": True})[1].splitlines() if line
        ]
        assert ("".join(chunk["content"] for chunk in chunks), chunks[-1]["stop"]) == (expected, True)
        extra = {"input_extra": [{"filename": "f", "text": "<|fim_suffix|>"}]}
        assert server.exchange("/infill", infill | extra)[2]["tokens_evaluated"] == 6 + len("f\n<|fim_suffix|>\n\n")

        assert server.exchange("/apply-template", {"messages": user("a")})[2]["prompt"].startswith("Own\n<s>user")
        origins = "https://app.example.com", "https://example.org"
        assert [server.ask("/v1/models", Origin=origin)[0] for origin in origins] == [200, 403]
        for name, value in ("mirostat", 2), ("store", True):
            error = server.exchange(CHAT, {"messages": user("a"), name: value})[2]["error"]
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    template.write_text("{{ a")
    for flag, value, cause in ("--chat-template", template, "line 1"), ("--allow-origin", "example.com", "scheme"):
        status, _, errors = forerun("serve", "--model", folder, "--port", 0, flag, value)
        assert (status, cause in errors) == (2, True)


def test_progress_through_a_prompt_comes_before_its_answer_and_only_if_asked(puppet):
    fields = {"stream": True, "extra_body": {"return_progress": True, "timings_per_token": True}}
    chunks = [chunk.to_dict() for chunk in puppet.chat("progress " * 30, **fields)]
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    counts = [report["processed"] for report in reports]
    assert (counts[0], counts[-1], counts) == (reports[0]["cache"], reports[0]["total"], sorted(set(counts)))
    first = chunks[len(reports)]
    assert (len(counts) > 3, first["choices"][0]["delta"]) == (True, {"role": "assistant", "content": "Hi"})
    assert first["timings"]["prompt_n"] == counts[-1] - counts[0]
    events = puppet.client.responses.create(input="onward " * 30, **fields)
    assert sum("prompt_progress" in event.to_dict() for event in events) > 3
    assert "prompt_progress" not in puppet.ask(CHAT, {"messages": user("quiet " * 30), "stream": True})[1]


def test_a_deferred_tool_is_shown_where_a_message_refers_to_it_and_can_then_be_called(puppet):
    def prompt(content):
        return puppet.chat(
            [*user(say(CALL)), {"role": "tool", "content": content}],
            tools=[TOOL | {"defer_loading": True}],
            extra_body={"verbose": True},
        )

    before, after = prompt("none"), prompt([{"type": "tool_reference", "name": "weather"}])
    assert [json.dumps(FUNCTION) in reply.to_dict()["__verbose"]["prompt"] for reply in (before, after)] == [
        False,
        True,
    ]
    assert after.choices[0].message.tool_calls[0].function.name == "weather"


def test_a_server_may_leave_thinking_to_those_who_ask(tmp_path):
    with serving(
        tmp_path, "--model", write_family(tmp_path / "model", "qwen3.5"), "--no-think", command=scripted_command
    ) as server:
        prompts = [
            server.exchange("/apply-template", {"messages": user("a")} | asked)[2]["prompt"]
            for asked in ({}, {"reasoning_effort": "low"})
        ]
    assert [prompt.rstrip().rpartition("\n")[2] for prompt in prompts] == ["</think>", "<think>"]


def test_a_failure_within_a_stream_reaches_each_client_as_its_own_error(puppet):
    messages, fields = user(say(f"It starts well {FAILS}")), {"model": "any", "stream": True}
    for error, start in [
        (openai.APIError, lambda: puppet.chat(messages, stream=True)),
        (openai.APIError, lambda: puppet.client.responses.create(input=messages, **fields)),
        (
            anthropic.APIStatusError,
            lambda: puppet.anthropic.messages.create(messages=messages, max_tokens=99, **fields),
        ),
        (ollama.ResponseError, lambda: puppet.ollama.chat(messages=messages, **fields)),
    ]:
        next(stream := start())
        with pytest.raises(error, match="the server failed"):
            list(stream)


def test_a_large_body_takes_the_same_way_through_a_worker(puppet):
    long = "a b " * 5000
    tokens = puppet.exchange("/tokenize", {"content": long})[2]["tokens"]
    assert puppet.exchange("/detokenize", {"tokens": tokens})[2]["content"] == long
    assert puppet.exchange("/completion", {"prompt": long, "temperature": 0})[2]["content"] == "Hi"
    assert puppet.ollama.generate("any", long).response == "Hi"
    assert puppet.anthropic.messages.count_tokens(model="any", messages=user(long)).input_tokens > len(tokens)
