"""The models, as each protocol describes them."""

import hashlib
import json
from importlib.metadata import version

from forerun.server.call import About, Json
from forerun.server.protocols.ollama_reply import timestamp

_OLLAMA_VERSION = "0.13.4"  # whose API this follows. Clients compare it with the least that they need
_OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty", "repetition_window": "repeat_last_n"}
_TAKES_A_SUFFIX = "{# {{ .Suffix }} -#}"  # editors look for this in the template, where it is a comment
_NEVER = 10_981_785_600  # the year 2318


def model(about: About) -> Json:
    """With the fields of both OpenAI and Anthropic, which share the route."""
    listed = {"id": about.name, "object": "model", "created": about.created, "owned_by": "forerun"}
    listed |= {"type": "model", "display_name": about.name, "created_at": timestamp(about.created)}
    return listed | {"max_model_len": about.max_context, "task": about.task}


def models(every: list[About]) -> Json:
    ends = {"has_more": False, "first_id": every[0].name, "last_id": every[-1].name}
    return {"object": "list", "data": list(map(model, every))} | ends


def llama_props(about: About) -> Json:
    return {
        "model_alias": about.name,
        "chat_template": about.template,
        "total_slots": about.max_batch,
        "default_generation_settings": {"n_ctx": about.max_context},
        "modalities": {"vision": False, "audio": False},
        "disk_cache": about.disk_cache,
    }


def _details(about: About) -> Json:
    size = f"{about.parameters / 1e9:.1f}B" if about.parameters >= 1e9 else f"{about.parameters / 1e6:.2f}M"
    stored = {"parameter_size": size * bool(about.parameters), "quantization_level": about.quantisation}
    return (
        stored
        | {"parent_model": ""}
        | {"format": about.file_format, "family": about.architecture, "families": [about.architecture]}
    )


def _ollama_model(about: About) -> Json:
    digest = hashlib.sha256(about.name.encode()).hexdigest()
    return {"name": about.name, "model": about.name, "size": about.bytes, "digest": digest, "details": _details(about)}


def ollama_tags(every: list[About]) -> Json:
    return {"models": [_ollama_model(about) | {"modified_at": timestamp(about.created)} for about in every]}


def ollama_running(every: list[About]) -> Json:
    loaded = [
        _ollama_model(about)
        | {"expires_at": timestamp(int(min(about.expires, _NEVER))), "context_length": about.max_context}
        for about in every
        if about.expires is not None
    ]
    return {"models": loaded}


def ollama_show(about: About) -> Json:
    capabilities = [about.task, *["tools"] * bool(about.template), *["thinking"] * about.thinks]
    facts: Json = {"general.architecture": about.architecture, "general.basename": about.name}
    facts |= {"general.parameter_count": about.parameters} if about.parameters else {}
    parameters = [
        f"{_OLLAMA_NAMES.get(name, name):30} {json.dumps(one, ensure_ascii=False)}"
        for name, value in about.defaults.items()
        for one in (value if isinstance(value, list) else [value])
        if one is not None
    ]
    return {
        "template": _TAKES_A_SUFFIX * about.infills + (about.template or ""),
        "parameters": "\n".join(parameters),
        "system": about.system,
        "details": _details(about),
        "model_info": facts | {f"{about.architecture}.context_length": about.max_context},
        "capabilities": capabilities + ["insert"] * about.infills,
        "modified_at": timestamp(about.created),
    }


def ollama_version(every: list[About]) -> Json:
    return {"version": _OLLAMA_VERSION, "forerun": version("forerun")}
