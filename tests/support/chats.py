"""Chats with a scripted model in this process, on the real templates of the families that Forerun runs."""

import json
from typing import NamedTuple

from support.llama_source import real_template
from support.models import load
from support.runners import runner_for
from support.scripted import say, scripted, write_scripted

from forerun.chat.events import Finished
from forerun.chat.scanner import Scanner
from forerun.runtime.job import JobMaker
from forerun.server.call import Call
from forerun.server.protocols.chat_request import parse_chat
from forerun.text.answer import AnswerText


class Family(NamedTuple):
    template: str
    controls: str  # its special tokens, as its tokenizer marks them
    tags: str = ""


_CHATML, _QWEN = "<|im_start|> <|im_end|>", "<tool_call> </tool_call> <tool_response> </tool_response>"
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]"
FAMILIES = {
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", _CHATML, _QWEN),
    "qwen3": Family("Qwen-Qwen3-0.6B", _CHATML, f"{_QWEN} <think> </think>"),
    "qwen3-coder": Family("Qwen3-Coder", _CHATML, _QWEN),
    "qwen3.5": Family("Qwen3.5-4B", _CHATML, f"{_QWEN} <think> </think>"),
    "r1": Family("llama-cpp-deepseek-r1", "", "<think> </think>"),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct", "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>"
    ),
    "nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", _MISTRAL),
    "mistral-small": Family("Mistral-Small-3.2-24B-Instruct-2506", f"{_MISTRAL} [ARGS] [CALL_ID]"),
    "ministral": Family("mistralai-Ministral-3-14B-Reasoning-2512", f"{_MISTRAL} [ARGS] [THINK] [/THINK]"),
    "gpt-oss": Family(
        "openai-gpt-oss-120b", "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>"
    ),
    "smollm3": Family("HuggingFaceTB/SmolLM3-3B", _CHATML, f"{_QWEN} <think> </think>"),
    "granite4": Family("ibm-granite-granite-4.0", "<|start_of_role|> <|end_of_role|> <|end_of_text|>", _QWEN),
    "lfm2": Family("LFM2.5-Instruct", _CHATML, "<|tool_call_start|> <|tool_call_end|> <think> </think>"),
    "lfm2-moe": Family("LFM2.5-8B-A1B", _CHATML, "<|tool_call_start|> <|tool_call_end|> <think> </think>"),
    "minicpm5": Family(
        "openbmb-MiniCPM5-1B", f"{_CHATML} <function </function> <param </param>", f"{_QWEN} <think> </think>"
    ),
    "gemma2": Family("google-gemma-2-2b-it", "<start_of_turn> <end_of_turn>", "<b> </b>"),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "<|turn> <turn|> <|think|> <|tool> <tool|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <b>',
    ),
}
# How a vocabulary has the markers: as published, all as control tokens, or not at all.
VOCABULARIES = "published", "controls", "text"


def write_family(folder, name, vocabulary="published"):
    template, controls, tags = FAMILIES[name]
    if vocabulary != "published":
        controls, tags = f"{controls} {tags.replace('<b>', '')}" * (vocabulary == "controls"), ""
    return write_scripted(folder, real_template(template), controls=controls.split(), tags=tags.split())


def tool(name="f", strict=False, **parameters):
    return {"type": "function", "function": {"name": name, "strict": strict, "parameters": parameters}}


def request_of(messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 600} | fields
    return parse_chat(Call(parse_chat, json.dumps(body).encode(), None)).request


class Chat:
    def __init__(self, folder, fields=None, **config):
        """Each request has the `fields`, unless it sets them itself."""
        self.fields = fields or {}
        with scripted():
            self.model = load(folder)
        self.runner = runner_for(self.model, learn=False, **{"drafter": "lookup", "tree_nodes": 8} | config)

    def prompt(self, messages, **fields):
        [prompt] = self.model.renderer.render(request_of(messages, **fields), with_grammars=False).prompts
        return self.model.tokenizer.special.without_aliases(prompt.text)

    def allows(self, text, **fields):
        [lark] = self.model.renderer.render(
            request_of([{"role": "user", "content": "a"}], **self.fields | fields)
        ).grammars
        matcher = self.model.vocabulary.compile(lark)
        return matcher.consume_tokens(self.model.tokenizer.encode(text)) and matcher.is_accepting()

    def read(self, text, **fields):
        """Its Scanner, after a check that the grammar allows each token. This is quicker than an answer."""
        rendered = self.model.renderer.render(request_of([{"role": "user", "content": "a"}], **self.fields | fields))
        [prompt], tokenizer = rendered.prompts, self.model.tokenizer
        matcher, tokens = self.model.vocabulary.compile(rendered.grammars[0]), tokenizer.encode(text)
        scanner = Scanner(prompt.form.read, prompt.form.markers, tokenizer.special)
        answer = AnswerText(tokenizer, (), (), scanner)
        for at, token in enumerate(tokens):
            assert matcher.consume_token(token), f"forbidden after {tokenizer.core.decode(tokens[:at], False)[-80:]!r}"
            answer.push(token)
        assert matcher.is_accepting(), "it cannot end"
        answer.finish()
        return scanner

    def answer(self, script, after=(), **fields):
        """The end, after a check that the streamed pieces add up to it. The script can be copied from the prompt."""
        messages = [{"role": "user", "content": f"{script} {say(script)}"}, *after]
        self.events = list(self.runner.events(JobMaker(self.model).jobs(request_of(messages, **self.fields | fields))))
        end = self.events[-1]
        assert isinstance(end, Finished)
        assert "".join(event.text for event in self.events) == end.output.text
        assert "".join(event.thought for event in self.events) == end.output.reasoning
        pieces = [piece for event in self.events for piece in event.calls]
        for index, call in enumerate(end.tool_calls):
            own = [piece for piece in pieces if piece.call == index]
            assert (own[0].name, "".join(piece.name for piece in own)) == (call.name, call.name)
            assert "".join(piece.arguments for piece in own) == call.arguments
        return end

    def calls(self, script, **fields):
        return [(call.name, json.loads(call.arguments)) for call in self.answer(script, **fields).tool_calls]
