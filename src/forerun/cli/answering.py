"""What `run` and `chat` share: from their flags to the API's options."""

import argparse
import json
from pathlib import Path
from typing import Any

from forerun.api.llm import LLM
from forerun.api.schemas import read_format
from forerun.chat.events import Output
from forerun.config import EngineConfig, GenerationConfig
from forerun.errors import InputError
from forerun.prompts import read_text

_MAX_JSON_BYTES = 64 << 20


def load(options: argparse.Namespace) -> LLM:
    return LLM(**vars(EngineConfig.among(vars(options))))


def generation_options(options: argparse.Namespace) -> dict[str, Any]:
    GenerationConfig(**(given := GenerationConfig.given_in(vars(options))))  # refuses them before a model is loaded
    return given | {"response_format": read_schema(options.schema) if options.schema else None}


def check_whole(output: Output, options: dict[str, Any]) -> None:
    """An answer that was to follow a schema is an error if a limit or a stop string has cut it off."""
    if options["response_format"] is not None:
        _ = output.parsed


def opening(system: str | None, raw: bool) -> list[dict[str, Any]]:
    if system is not None and raw:
        raise InputError("--system needs the chat template, which --raw skips")
    return [] if system is None else [{"role": "system", "content": system}]


def read_json(path: Path) -> Any:
    text = read_text(path, _MAX_JSON_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def read_schema(path: Path) -> dict[str, Any]:
    if not isinstance(schema := read_json(path), dict):
        raise InputError(f"{path} is not a JSON schema, which is an object")
    read_format(schema)
    return schema
