"""Conversations as agents send them, on templates that did not foresee them."""

import json

import pytest
from support.chats import tool
from support.servers import user

from forerun.chat.request import ChatRequest
from forerun.chat.truncation import cuts, from_cut

TOOLS = [tool("read", type="object", properties={"path": {"type": "string"}})]
SYSTEM = {"role": "system", "content": "Be brief."}


def round_of(number, text="", thought=""):
    call = {"id": f"c{number}", "function": {"name": "read", "arguments": json.dumps({"path": f"file{number}"})}}
    return [
        {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": f"result{number}"},
    ]


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_system_message_after_each_result_keeps_the_thoughts_and_the_prefix(chats, family):
    messages, prompts = [SYSTEM, *user("Go.")], []
    for number in range(3):
        messages += [*round_of(number, thought=f"thought{number}"), {"role": "system", "content": f"note{number}"}]
        prompts.append(chats(family).prompt(messages, tools=TOOLS))
    assert all(f"{word}{number}" in prompts[2] for word in ("thought", "note") for number in range(3))
    assert prompts[2].startswith(prompts[1])


def test_a_result_s_picture_in_a_message_of_its_own_keeps_the_thoughts(chats):
    parts = [{"type": "text", "text": "Attached media from tool result:"}, {"type": "image_url", "image_url": {}}]
    prompt = chats("qwen3.5").prompt([*user("Go."), *round_of(0, thought="thought0"), *user(parts)], tools=TOOLS)
    assert all(text in prompt for text in ("thought0", "result0", "image left out"))


@pytest.mark.parametrize("family", ["gemma2", "smollm3", "qwen2.5"])
def test_arguments_that_a_client_has_packed_are_shown_as_the_model_wrote_them(chats, family):
    packed = round_of(0)
    packed[0]["tool_calls"][0]["function"]["arguments"] = '{"path":"file0"}'
    assert '{"path": "file0"}' in chats(family).prompt([*user("Go."), *packed], tools=TOOLS)


def test_after_text_a_call_and_its_result_gemma_s_turn_is_still_open(chats):
    prompt = chats("gemma4").prompt([*user("Go."), *round_of(0, text="Let me look.")], tools=TOOLS)
    turn = prompt.rpartition("<|turn>model")[2]
    assert "<turn|>" not in turn
    assert turn.count("Let me look.") == 1
    assert "result0" in turn


def test_a_long_history_is_cut_at_places_that_later_turns_do_not_move():
    messages, earlier = [SYSTEM, *user("The task.")], [0]
    for number in range(200):
        messages += round_of(number, text="word " * (number % 30))
        places = cuts(chat := ChatRequest(list(messages)), 4000)
        assert places[: len(earlier) - 1] == earlier[:-1]
        earlier = places
    assert 10 < len(places) < 25
    for place in places[1:]:
        system, question, first, *_ = from_cut(chat, place).messages
        assert (system, question["content"], first["role"]) == (SYSTEM, "The task.", "assistant")
