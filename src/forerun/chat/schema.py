"""JSON schemas as rules of a grammar, within limits that keep llguidance's recursion on its stack."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from forerun.chat.request import Schema
from forerun.errors import InputError

MAX_DEPTH = 64  # of objects and arrays, as it is written
MAX_DEPTH_BY_REFERENCE = 1024  # the same, with each $ref followed

# Free white space lets a model ramble, and leaves the grammar nothing to force.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Schema, *, strict: bool = True) -> str:
    """In llguidance's Lark. Unless `strict`, keywords that it cannot enforce are left to the model."""
    _check_depth(schema)
    style = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": style})


def _inner(node: Any) -> list[Any]:
    return [value for value in (node.values() if isinstance(node, dict) else node) if isinstance(value, dict | list)]


def _referred(schema: Schema, node: Any) -> list[Any]:
    """What the node's $ref points to, if it is a JSON pointer. llguidance reports one that leads nowhere."""
    pointer = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(pointer, str) or not pointer.startswith("#/"):
        return []
    target: Any = schema
    try:
        for key in unquote(pointer).split("/")[1:]:
            target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return []
    return _inner([target])


def _check_depth(schema: Schema) -> None:
    level = [schema]
    for _ in range(MAX_DEPTH):
        level = [value for node in level for value in _inner(node)]
    if level:
        raise InputError(f"the schema is nested more than {MAX_DEPTH} levels deep")
    seen: set[int] = set()
    path: list[Iterator[Any]] = [iter([schema])]
    while path:
        node = next(path[-1], None)
        if node is None:
            path.pop()
        elif id(node) not in seen:
            seen.add(id(node))
            path.append(iter(_referred(schema, node) + _inner(node)))
        if len(path) > MAX_DEPTH_BY_REFERENCE:
            raise InputError(
                f"through its $refs, the schema is nested past the limit of {MAX_DEPTH_BY_REFERENCE} levels"
            )
