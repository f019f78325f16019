"""Chat templates for GGUF files that hold none, as many of Ollama's do. They give the prompts that the makers' give."""

import re
from collections.abc import Collection
from importlib.resources import files
from typing import NamedTuple

from forerun.models.checkpoint import Checkpoint

_CHATML, _ROLE = "<|im_start|>", "<|start_of_role|>"


class _Template(NamedTuple):
    turn: str  # the tag that opens one
    needs: str  # a special token, or a pre-tokenizer, by which its models differ from the others of their family
    parts: tuple[str, ...]  # the files that make it up
    settings: str = ""  # that choose one of its variants


_TEMPLATES = {
    "chatml": _Template(_CHATML, _CHATML, ("chatml",)),
    "gemma3": _Template("<start_of_turn>", "", ("gemma3",)),
    "gemma4": _Template("<|turn>", "", ("gemma4",)),
    "gemma4_small": _Template("<|turn>", "", ("gemma4",), "{%- set small = true %}"),
    "gpt_oss": _Template("<|start|>", "", ("gpt_oss",)),
    "granite3": _Template(_ROLE, _ROLE, ("granite3",)),
    "granite4": _Template(_ROLE, "<tool_call>", ("hermes_calls", "results", "granite4")),
    "lfm2": _Template(_CHATML, "", ("lfm2",)),
    "lfm2_moe": _Template(_CHATML, "", ("lfm2",), "{%- set mixture = true %}"),
    "llama3": _Template("<|start_header_id|>", "<|start_header_id|>", ("llama3",)),
    "minicpm5": _Template(_CHATML, "minicpm5", ("results", "thoughts", "minicpm5")),
    "mistral": _Template("[INST]", "[SYSTEM_PROMPT]", ("mistral",)),
    "mistral_nemo": _Template("[INST]", "[TOOL_CALLS]", ("mistral_nemo",)),
    "phi3": _Template("<|user|>", "<|placeholder1|>", ("phi3",)),
    "qwen2": _Template(_CHATML, _CHATML, ("hermes_calls", "results", "qwen_tools", "qwen2")),
    "qwen3": _Template(_CHATML, _CHATML, ("hermes_calls", "results", "thoughts", "qwen_tools", "qwen3")),
    "qwen3_coder": _Template(_CHATML, "", ("xml_calls", "qwen3_coder")),
    "qwen3_5": _Template(_CHATML, "", ("xml_calls", "results", "thoughts", "qwen3_5")),
    "qwen3_8": _Template(_CHATML, "", ("xml_calls", "results", "thoughts", "qwen3_8", "qwen3_5")),
    "smollm3": _Template(_CHATML, "", ("smollm3",)),
}
_BY_RENDERER = {"qwen3-coder": "qwen3_coder", "qwen3.8": "qwen3_8"}  # Ollama's, where the file alone cannot tell


def source_of(name: str) -> str:
    template = _TEMPLATES[name]
    return template.settings + "".join(
        (files(__name__) / f"{part}.jinja").read_text("utf-8") for part in template.parts
    )


def built_in_template(checkpoint: Checkpoint, special_tokens: Collection[str]) -> str | None:
    """None if the file fits none, or if Ollama's own template shows that it was tuned to another format."""
    if not ((file := checkpoint.files.gguf) and checkpoint.is_native):
        return None
    ollama, config = checkpoint.files.ollama, checkpoint.config
    if ollama and ollama.renderer in _BY_RENDERER:
        return source_of(_BY_RENDERER[ollama.renderer])
    signs = {"", *special_tokens, file.settings.text("tokenizer.ggml.pre", "")}
    in_go = ollama.template if ollama else ""
    writes_tags = any(text.strip() for text in re.split(r"\{\{|\}\}", in_go)[::2])  # between its actions
    for name in config.family.vocabulary.templates:
        if _TEMPLATES[name].needs in signs and (_TEMPLATES[name].turn in in_go or not writes_tags):
            return source_of("gemma4_small" if name == "gemma4" and config.layer_embedding else name)
    return None
