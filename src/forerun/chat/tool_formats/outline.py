"""A tool for a template that shows only the outline of a schema. What it would leave out goes into a description."""

import json
from collections.abc import Mapping
from typing import Any

from forerun.chat.request import Schema, Tool
from forerun.chat.schema import KEYWORDS, arguments_of, keywords

_OUTLINE = {"type", "properties", "required", "additionalProperties", "items", "enum"}


def outlined(tool: Tool, deepest: int) -> Mapping[str, Any]:
    """Its template shows so many levels within an argument."""
    whole, arguments = tool.parameters or {}, arguments_of(tool)
    beside = {name: value for name, value in whole.items() if name in KEYWORDS - _OUTLINE or name == "$defs"}
    properties = {
        name: _outline(node) | _described(node, {} if _is_shown(node, deepest) else _without_notes(node))
        for name, node in arguments["properties"].items()
        if isinstance(node, dict)
    }
    parameters = {"type": "object", "properties": properties} | {
        name: arguments[name] for name in arguments.keys() & {"required"}
    }
    return {"name": tool.name, "description": ""} | _described(tool.definition, beside) | {"parameters": parameters}


def _without_notes(node: Schema) -> Schema:
    return {name: value for name, value in node.items() if name in KEYWORDS}


def _described(node: Schema, unshown: Schema) -> dict[str, str]:
    texts = [node.get("description"), unshown and f"Schema: {json.dumps(unshown, ensure_ascii=False)}"]
    return {"description": " ".join(map(str, filter(None, texts)))} if any(texts) else {}


def _not_null(node: Schema) -> Schema | None:
    """What it allows beside null, if it allows null and one other thing."""
    choices, kinds = node.get("anyOf") if keywords(node) == {"anyOf"} else None, node.get("type")
    if isinstance(choices, list) and len(choices) == 2 and {"type": "null"} in choices:
        other = choices[choices.index({"type": "null"}) - 1]
        return other if isinstance(other, dict) else None
    if isinstance(kinds, list) and len(kinds) == 2 and "null" in kinds:
        return {**node, "type": kinds[kinds.index("null") - 1]}
    return None


def _outline(node: Any) -> dict[str, Any]:
    """With only what such templates can show without failing."""
    if not isinstance(node, dict):
        return {}
    outline = {name: node[name] for name in ("description", "default") if name in node}
    if other := _not_null(node):
        return _outline(other) | outline | {"nullable": True}
    if isinstance(kind := node.get("type"), str):
        outline["type"] = kind
    if _lists_strings(node):
        outline |= {"type": "string", "enum": node["enum"]}
        outline |= {"default": json.dumps(node["default"])} if not isinstance(node.get("default", ""), str) else {}
    if kind == "array" and node.get("items"):
        outline["items"] = _outline(node["items"])
    if kind == "object":
        properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
        outline["properties"] = {name: _outline(one) for name, one in properties.items()}
        outline |= {"required": node["required"]} if isinstance(node.get("required"), list) else {}
    return outline


def _lists_strings(node: Schema) -> bool:
    return isinstance(node.get("enum"), list) and all(isinstance(one, str) for one in node["enum"])


def _is_shown(node: Any, levels: int) -> bool:
    if not isinstance(node, dict) or levels < 0:
        return False
    if other := _not_null(node):
        return _is_shown(other, levels)
    if keywords(node) - _OUTLINE or isinstance(node.get("additionalProperties"), dict):
        return False
    if "enum" in node:
        return _lists_strings(node)
    if not isinstance(node.get("type"), str) or not isinstance(properties := node.get("properties", {}), dict):
        return not keywords(node)
    return all(_is_shown(one, levels - 1) for one in [*properties.values(), *filter(None, [node.get("items")])])
