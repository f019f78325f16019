"""Every chat template in llama.cpp's source."""

import json
import random

import pytest
from support.chats import request_of, tool
from support.llama_source import templates
from support.tool_schemas import STYLES, random_tool

from forerun.chat.render import Renderer
from forerun.chat.template import ChatTemplate
from forerun.config import EFFORTS
from forerun.text.special import SpecialTokens

# These are for speech and for translation between named languages, and have no conversation to show.
NOT_FOR_CHAT = "tts", "ASR", "translategemma"
# The families that the native core runs, and the form in which each writes its calls. The rest are taught Hermes'.
FORMS = {
    "Hermes": ("Qwen-Qw", "NousResearch", "granite-4", "MiMo", "Bielik", "Reka"),
    "QwenXml": ("Qwen3-Coder", "Qwen3.5", "Nemotron-3", "StepFun", "LFM3"),
    "MiniCpmXml": ("MiniCPM5",),
    "Pythonic": ("LFM2",),
    "Llama3": ("meta-llama",),
    "MistralList": ("Mistral-Nemo",),
    "MistralWithIds": ("Mistral-Small",),
    "Mistral": ("Ministral", "Devstral"),
    "Harmony": ("gpt-oss", "llm-jp"),
    "Gemma4": ("gemma-4",),
}
CITY = {"type": "string", "description": "Its name"}
ODD = {"any": {}, "either": {"anyOf": [CITY, {"type": "null"}]}, "list": {"type": ["array", "null"]}}
TOOLS = [tool("weather_in", type="object", properties={"city": CITY}, required=["city"])]
TOOLS += [tool("odd_one", type="object", properties=ODD), {"type": "function", "function": {"name": "bare_one"}}]


def said(*turns):
    return [{"role": role, "content": f"text{at}of{role}"} for at, role in enumerate(turns)]


def call(number, city):
    arguments = json.dumps({"city": city})
    return {"id": f"call_{number}", "type": "function", "function": {"name": "weather_in", "arguments": arguments}}


def renderer_of(source):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    return Renderer(template, SpecialTokens({}, frozenset(), False, "1"), set(), parse_special=False)


def failures(check):
    """Of all templates at once, so that one run shows how far a fault reaches."""
    chats = {name: source for name, source in templates().items() if not any(map(name.__contains__, NOT_FOR_CHAT))}
    assert len(chats) > 70
    found = {}
    for name, source in chats.items():
        try:
            check(name, renderer_of(source))
        except Exception as error:
            found[name] = repr(error)[:200]
    return "\n".join(map(str, found.items()))


def check_shown(renderer, messages, *words, **fields):
    [prompt] = renderer.render(request_of(messages, **fields), with_grammars=False).prompts
    assert not [word for word in (*(message["content"] for message in messages), *words) if word not in prompt.text]
    return prompt


@pytest.mark.parametrize(
    "roles",
    [
        "user",
        "system user assistant user",
        "system system user user assistant assistant user",
        "system assistant user assistant system user",
        "system",
    ],
)
def test_no_message_is_refused_or_left_out(roles):
    assert failures(lambda name, renderer: check_shown(renderer, said(*roles.split()))) == ""


def test_a_last_message_can_be_continued():
    def check(name, renderer):
        assert check_shown(renderer, said("user", "assistant"), continue_final_message=True).text.endswith("assistant")

    assert failures(check) == ""


def test_tools_calls_and_results_are_all_shown():
    messages = [
        *said("system", "user"),
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "hm",
            "tool_calls": [call(1, "Oslo"), call(2, "Lima")],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "sleet"},
        {"role": "tool", "tool_call_id": "call_2", "content": "haze"},
    ]

    def check(name, renderer):
        for more in [], said("user"), said("assistant", "user"):
            prompt = check_shown(renderer, messages + more, "odd_one", "bare_one", "Oslo", "Lima", tools=TOOLS)
        form = next((form for form, names in FORMS.items() if any(map(name.__contains__, names))), None)
        assert type(prompt.form.format).__name__ == (form or "Hermes")
        assert ("You can call these functions" in prompt.text) == (not form or "Hermes-" in name)

    assert failures(check) == ""


@pytest.mark.parametrize("roles", ["system call tool", "user tool", "system user call tool system", "user call user"])
def test_a_history_that_was_summarised_or_interrupted_is_shown(roles):
    calling = {"role": "assistant", "content": "", "tool_calls": [call(1, "Oslo")]}
    messages = [calling if one["role"] == "call" else one for one in said(*roles.split())]
    assert failures(lambda name, renderer: check_shown(renderer, messages, tools=TOOLS)) == ""


def test_no_effort_and_no_schema_is_refused():
    def check(name, renderer):
        for effort in EFFORTS:
            check_shown(renderer, said("user"), reasoning_effort=effort)
        for seed in range(9):
            schema, _ = random_tool(random.Random(f"{name} {seed}"), STYLES[seed % 3])
            check_shown(renderer, said("user"), "random_one", tools=[tool("random_one", **schema)])

    assert failures(check) == ""


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(asked, given):
    source = """{% if reasoning_effort is defined and reasoning_effort not in ('xhigh', 'medium', 'low') %}
        {{ raise_exception('no such effort') }}{% endif %}[{{ reasoning_effort }}] {{ messages[-1].content }}"""
    check_shown(renderer_of(source), said("user"), f"[{given}]", reasoning_effort=asked)


def test_a_call_that_was_cut_off_can_be_sent_back():
    cut = call(1, "Oslo")
    cut["function"]["arguments"] = '{"city": "Osl'
    messages = [*said("user"), {"role": "assistant", "content": "", "tool_calls": [cut]}, *said("tool")]
    assert failures(lambda name, renderer: check_shown(renderer, messages, "Osl", tools=TOOLS)) == ""
