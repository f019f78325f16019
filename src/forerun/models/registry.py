"""The families that the native core runs: each is the `FAMILY` of a module in this package."""

from importlib import import_module

from forerun.models.family import Family

MODULES = (
    "llama",
    "smollm3",
    "mistral",
    "mistral3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gpt_oss",
    "phi3",
    "granite",
    "granite_moe",
    "granite_hybrid",
    "lfm2",
    "lfm2_moe",
)

_FAMILIES: list[Family] = [import_module(f"forerun.models.{name}").FAMILY for name in MODULES]
BY_MODEL_TYPE = {name: family for family in _FAMILIES for name in family.model_types}
BY_GGUF_ARCHITECTURE = {family.gguf_architecture: family for family in _FAMILIES if family.gguf_architecture}
