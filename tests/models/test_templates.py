"""The built-in chat templates, against the output of the makers' own."""

import json

import pytest
from support.chats import request_of, tool
from support.llama_source import real_template

from forerun.chat.render import Renderer
from forerun.chat.template import ChatTemplate
from forerun.models.templates import source_of
from forerun.text.special import SpecialTokens

REAL = {
    "chatml": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gemma4": "google-gemma-4-31B-it",
    "gpt_oss": "openai-gpt-oss-120b",
    "granite3": "ibm-granite-granite-3.3-2B-Instruct",
    "granite4": "ibm-granite-granite-4.0",
    "lfm2": "LFM2.5-Instruct",
    "lfm2_moe": "LFM2.5-8B-A1B",
    "llama3": "meta-llama-Llama-3.2-3B-Instruct",
    "minicpm5": "openbmb-MiniCPM5-1B",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral_nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "phi3": "microsoft-Phi-3.5-mini-instruct",
    "qwen2": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
    "qwen3_coder": "Qwen3-Coder",
    "qwen3_5": "Qwen3.5-4B",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
PLACE = {"type": "object", "description": "Where", "properties": {"lat": {"type": "number"}}, "required": ["lat"]}
PROPERTIES = {"city": {"type": "string", "description": "Its <name>"}, "days": {"type": "integer", "default": 1}}
PROPERTIES |= {"unit": {"type": "string", "enum": ["C", "F"]}, "tags": {"type": "array", "items": {"type": "string"}}}
TOOLS = [tool("weather", type="object", properties=PROPERTIES | {"place": PLACE}, required=["city"])]
TOOLS += [tool("now", type="object", properties={})]
for one in TOOLS:
    one["function"]["description"] = f"Tells the {one['function']['name']}."


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(number, **arguments):
    return {"id": f"call{number:05}", "function": {"name": "weather", "arguments": json.dumps(arguments)}}


def result(number):
    return turn("tool", f'{{"sky": "é {number}"}}', tool_call_id=f"call{number:05}")


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Why <so>?\n\nTell.")
ANSWERED, FURTHER = turn("assistant", "Because.", reasoning_content="Hm."), turn("user", "And then?")
FIRST, SECOND = call(1, city="Oslo", days=2), call(2, city='L"\n<a>', tags=["a", "b"], place={"lat": 1.5})
CALLED = turn("assistant", "", reasoning_content="I look.", tool_calls=[FIRST])
CHATS = {
    "a question": [ASKED],
    "turns": [SYSTEM, ASKED, ANSWERED, FURTHER],
    "tools": [SYSTEM, ASKED],
    "tools and a call": [SYSTEM, ASKED, CALLED, result(1)],
    "tools and two calls": [SYSTEM, ASKED, turn("assistant", "", tool_calls=[FIRST, SECOND]), result(1), result(2)],
    "tools and a further turn": [SYSTEM, ASKED, CALLED, result(1), ANSWERED, FURTHER],
}
# Without a system message, these makers' add a long one of their own, at least when the model thinks.
OWN_SYSTEM = {"chatml": [], "mistral": [], "granite3": [False], "smollm3": [False]}


def prompt_of(source, chat, think):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    renderer = Renderer(template, SpecialTokens({}, frozenset(), False, "1"), set(), parse_special=False)
    request = request_of(CHATS[chat], think=think, **{"tools": TOOLS} if "tools" in chat else {})
    return renderer.render(request, with_grammars=False).prompts[0].text


@pytest.mark.parametrize("name", REAL)
def test_a_built_in_template_gives_the_real_ones_prompt(name):
    own, real, switches = source_of(name), real_template(REAL[name]), [None, True, False]
    for chat in CHATS:
        for think in OWN_SYSTEM.get(name, switches) if chat == "a question" else switches:
            assert prompt_of(own, chat, think) == prompt_of(real, chat, think), chat
