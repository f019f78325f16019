"""How a model's files say that it is to be sampled."""

from collections.abc import Mapping
from typing import Any

from forerun.checkpoint.metadata import Metadata
from forerun.config import OLLAMA_SAMPLING

_CUTS = ("top_k", "top_p", "min_p")
# Each option, and its name in a kind of file.
_IN_JSON = {name: name for name in ("temperature", *_CUTS, "repetition_penalty")}
_IN_GGUF = _IN_JSON | {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_IN_GGUF |= {"repetition_window": "penalty_last_n"}
_IN_OLLAMA = _IN_JSON | {"repetition_penalty": "repeat_penalty", "repetition_window": "repeat_last_n"}
_IN_OLLAMA |= {name: name for name in ("presence_penalty", "frequency_penalty", "seed")}

Advice = dict[str, Any]


def _read(values: Mapping[str, Any], names: Mapping[str, str]) -> Advice:
    advice = {name: values[key] for name, key in names.items() if values.get(key) is not None}
    for name, value in advice.items():
        if name in ("top_k", "repetition_window") and value == -1:  # no limit
            advice[name] = 0 if name == "top_k" else None
        elif isinstance(value, float):  # GGUF's have 32 bits, and some writers know no whole numbers
            advice[name] = int(value) if name == "top_k" and value.is_integer() else round(value, 6)
    return advice


def _sampled(advice: Advice, samples: bool = False) -> Advice:
    """Files leave out a temperature of 1, which is transformers' default."""
    return {"temperature": 1.0} | advice if samples or advice.keys() & _CUTS else advice


def json_advice(generation_config: Mapping[str, Any]) -> Advice:
    advice, samples = _read(generation_config, _IN_JSON), generation_config.get("do_sample")
    return advice | {"temperature": 0.0} if samples is False else _sampled(advice, samples is True)


def gguf_advice(header: Metadata, ollama_parameters: Mapping[str, Any]) -> Advice:
    """Ollama's parameters are written as changes to its defaults."""
    advice, own = _read(header.under("general.sampling.").values, _IN_GGUF), _read(ollama_parameters, _IN_OLLAMA)
    return OLLAMA_SAMPLING | advice | own if own else _sampled(advice)
