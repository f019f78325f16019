"""What release 0.2.0 added: its names, its Python options, and its routes as they are on the wire."""

import asyncio
import io
import json
import sys
from pathlib import Path

import pytest
from released.common import SEEDED, load, user
from released.surface import surface
from support.servers import CHAT, serving

HERE = Path(__file__).parent
PROMPT = "<s>user: one</s><s>assistant: "  # what the template makes of user("one")
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
ASKED = {"model": "any", "messages": user("one")}
GREEDY = {"temperature": 0}
OLLAMA = {"model": "any", "stream": False, "options": GREEDY | {"num_predict": 9}}


def test_no_name_has_gone():
    assert set((HERE / "surface-2.txt").read_text().splitlines()) - surface() == set()


def test_the_options_of_llm(talker, tmp_path, llm):
    (template := tmp_path / "own.jinja").write_text("<s>{{ messages[0].content }}")
    settings = {"converted": "memory", "sampling": "model", "mtp": False, "heads": False}
    settings |= {"revision": None, "chat_template": template, "parse_special": True, "cache_gb": 1}
    other = load(talker, draft_model=talker, **settings)
    assert other.generate(user("one</s>"), 9).text == llm.generate("<s>one</s>", 9).text
    assert load(talker, record=True, record_gb=1, learn=True).generate(PROMPT, 9).text == llm.generate(PROMPT, 9).text
    assert other.tokenizer.decode(other.tokenize(user("one"))) == "one"


def test_structured_answers(llm):
    assert llm.generate(user("one"), response_format=SCHEMA).parsed == {"a": 1}
    assert llm.generate(user("one"), grammar='root ::= "yes"').text == "yes"
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    output = llm.generate(user("one"), tools=[tool], tool_choice="f", parallel_tool_calls=False)
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("f", {"a": 1})]
    assert output.message["tool_calls"][0]["id"] == output.tool_calls[0].id


def test_choices_batches_and_asyncio(llm):
    texts = [llm.generate(PROMPT, 9, temperature=1.0, seed=seed).text for seed in (1, 2)]
    assert [choice.text for choice in llm.generate(PROMPT, 9, n=2, **SEEDED).choices] == texts
    batch = llm.generate_batch([PROMPT] * 2, 9, temperature=1.0, per_prompt=[{"seed": 1}, {"seed": 2}])
    assert [output.text for output in batch] == texts

    async def ask():
        [first] = await llm.agenerate_batch([PROMPT], 9, **SEEDED)
        streamed = [piece async for piece in llm.astream(PROMPT, max_tokens=9, **SEEDED)]
        return {first.text, "".join(streamed), (await llm.agenerate(PROMPT, max_tokens=9, **SEEDED)).text}

    assert asyncio.run(ask()) == {texts[0]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, talker):
    with serving(tmp_path_factory.mktemp("server"), talker, "--threads", 1, "--alias", "talker") as endpoint:
        yield endpoint


def value_at(server, route, body, *path):
    status, _, reply = server.exchange(route, body)
    assert status == 200, reply
    for step in path:
        reply = reply[step]
    return reply


@pytest.mark.parametrize(
    ("route", "body", "path"),
    [
        ("/chat/completions", ASKED | GREEDY | {"max_tokens": 9}, ["choices", 0, "message", "content"]),
        ("/v1/responses", GREEDY | {"input": "one", "max_output_tokens": 9}, ["output", 0, "content", 0, "text"]),
        ("/v1/messages", ASKED | GREEDY | {"max_tokens": 9}, ["content", 0, "text"]),
        ("/api/chat", ASKED | OLLAMA, ["message", "content"]),
        ("/api/generate", OLLAMA | {"prompt": "one"}, ["response"]),
        ("/completion", GREEDY | {"prompt": PROMPT, "n_predict": 9}, ["content"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_protocol_gives_the_answer(server, llm, route, body, path):
    assert value_at(server, route, body, *path) == llm.generate(user("one"), 9).text


def test_the_routes_that_count_and_spell(server, llm):
    tokens = llm.tokenize(user("one"))
    for route in "/v1/messages/count_tokens", f"{CHAT}/input_tokens":
        assert value_at(server, route, ASKED, "input_tokens") == len(tokens)
    assert value_at(server, "/v1/responses/input_tokens", {"input": "one"}, "input_tokens") == len(tokens)
    assert value_at(server, "/apply-template", ASKED, "prompt") == PROMPT
    assert value_at(server, "/tokenize", {"content": PROMPT}, "tokens") == tokens
    assert value_at(server, "/detokenize", {"tokens": tokens}, "content") == PROMPT
    assert "fill-in-the-middle" in server.ask("/infill", {"input_prefix": "a", "input_suffix": "b"})[1]


def test_the_routes_that_describe(server):
    assert value_at(server, "/v1/models/any", None, "max_model_len") > 1000
    for route in "/api/tags", "/api/ps":
        assert value_at(server, route, None, "models", 0, "name").startswith("talker")
    assert value_at(server, "/api/version", None, "version")
    assert "completion" in value_at(server, "/api/show", {"model": "talker"}, "capabilities")
    assert "tool_call" in value_at(server, "/props", None, "chat_template")
    assert "<title>" in server.ask("/", Accept="text/html")[1]


def test_a_response_is_stored_until_it_is_deleted(server):
    made = value_at(server, "/v1/responses", {"input": "one", "max_output_tokens": 4})
    route = f"/v1/responses/{made['id']}"
    assert value_at(server, route, None, "output") == made["output"]
    assert (server.ask(route, method="DELETE")[0], server.ask(route)[0]) == (200, 404)


def test_unused_fields_are_named_in_a_header(server):
    status, headers, _ = server.exchange(CHAT, ASKED | {"max_tokens": 1, "novel": 1})
    assert (status, headers["X-Forerun-Unused"]) == (200, "model, novel")


def test_a_saved_chat_of_format_1_loads_whole(cli, talker, tmp_path, monkeypatch):
    typed = f"/load {HERE / 'chat-1.json'}\n/save {tmp_path / 'again.json'}\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    assert cli("chat", talker)[0] == 0
    stored, again = (json.loads(path.read_bytes()) for path in (HERE / "chat-1.json", tmp_path / "again.json"))
    assert again["messages"] == stored["messages"]
