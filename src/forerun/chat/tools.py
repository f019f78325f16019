"""Offering tools. The model is shown the same, whether Python or a protocol brought them."""

import json
from collections.abc import Sequence
from typing import Any

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.tool_schema import normalised
from forerun.errors import InputError

MAX_TOOLS = 512
TOOL_NAME = r'^[^\s"<>{}\[\]\\\x00-\x1f]{1,128}$'


def tool_of(
    name: str, description: str | None, parameters: Schema | None, strict: bool, deferred: bool = False
) -> Tool:
    parameters = parameters and normalised(parameters, strict=strict)
    shown = {"name": name, "description": description, "parameters": parameters}
    return Tool(name, parameters, strict, {key: value for key, value in shown.items() if value is not None}, deferred)


def offer(
    tools: Sequence[Tool], mode: str = "auto", only: Sequence[str] | None = None, parallel: bool = True
) -> ToolUse:
    """`mode` is none, auto or required. An error begins with the field that is at fault."""
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise InputError("tools has two of the same name")
    use = ToolUse([] if mode == "none" else tools, only, mode == "required", parallel)
    if (use.required and not use.callable) or set(only or ()) - set(names):
        raise InputError("tool_choice asks for a function that is not among the tools")
    return use


def earlier_call(call_id: str, name: str, arguments: str | Schema) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
