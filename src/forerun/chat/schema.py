"""Reading JSON schemas, within limits that keep llguidance's recursion on its stack."""

import json
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from forerun.chat.request import Schema, Tool
from forerun.errors import InputError

MAX_DEPTH = 64  # of objects and arrays, as it is written
MAX_DEPTH_BY_REFERENCE = 1024  # the same, with each $ref followed

_BY_TYPE = {
    "object": "properties required additionalProperties patternProperties propertyNames minProperties maxProperties "
    "dependencies dependentRequired dependentSchemas unevaluatedProperties",
    "array": "items prefixItems additionalItems minItems maxItems uniqueItems contains minContains maxContains "
    "unevaluatedItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
OF_TYPE = {kind: frozenset(_BY_TYPE.get(kind, "").split()) for kind in (*_BY_TYPE, "boolean", "null")}
OF_TYPE["integer"] = OF_TYPE["number"]
OF_ANY_TYPE = frozenset(["$ref", "$dynamicRef", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if"])
KEYWORDS = OF_ANY_TYPE.union({"type"}, *OF_TYPE.values())  # all others only describe a value


def keywords(node: Schema) -> set[str]:
    return node.keys() & KEYWORDS


def referred(schema: Schema, node: Any) -> Any:
    """What the node's $ref points to, if it is a JSON pointer that leads somewhere."""
    pointer = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(pointer, str) or not (pointer == "#" or pointer.startswith("#/")):
        return None
    target: Any = schema
    try:
        for key in unquote(pointer).split("/")[1:]:
            target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def branches(schema: Schema, node: Any, combiners: tuple[str, ...] = ("anyOf", "oneOf")) -> list[Any] | None:
    """If the node only refers to another, or only offers a choice, the nodes that it stands for."""
    if not isinstance(node, dict):
        return None
    given = keywords(node)
    if given == {"$ref"} and (target := referred(schema, node)) is not None:
        return [target]
    for name in *combiners, "allOf":
        listed = node.get(name)
        if given == {name} and isinstance(listed, list) and listed and (name != "allOf" or len(listed) == 1):
            return listed
    kinds = node.get("type")
    if isinstance(kinds, list) and kinds and not given & OF_ANY_TYPE:
        return [node | {"type": kind} for kind in kinds]
    return None


def alternatives(schema: Schema, node: Any) -> list[Any]:
    """The same, followed down to nodes that have no branches."""
    found, waiting, seen = [], [node], {}
    while waiting:
        if id(one := waiting.pop()) not in seen:
            seen[id(one)] = one
            if inner := branches(schema, one):
                waiting += reversed(inner)
            elif one is not False:
                found.append(one if isinstance(one, dict) else {})
    return found


def values_of(node: Schema) -> list[Any] | None:
    """If it lists them."""
    return (
        [node["const"]] if "const" in node else (node["enum"] or None) if isinstance(node.get("enum"), list) else None
    )


def either(nodes: Iterable[Any]) -> Any:
    first, *others = different = list({json.dumps(node, sort_keys=True): node for node in nodes}.values())
    return {"anyOf": different} if others else first


def properties_of(node: Schema) -> dict[str, Any]:
    return found if isinstance(found := node.get("properties"), dict) else {}


def _required(node: Schema) -> set[str]:
    found = node.get("required")
    return {name for name in found if isinstance(name, str)} if isinstance(found, list) else set()


def prefix_items(node: Schema) -> list[Schema]:
    found = node.get("prefixItems")
    return [one if isinstance(one, dict) else {} for one in found] if isinstance(found, list) else []


def members_of(node: Schema) -> dict[str, tuple[Any, bool]]:
    """Each property's schema, and whether it is required."""
    required, others = _required(node), node.get("additionalProperties", {})
    every = properties_of(node) | dict.fromkeys(sorted(required - properties_of(node).keys()), others)
    return {name: (one, name in required) for name, one in every.items() if one is not False or name in required}


def is_open(node: Schema) -> bool:
    """Whether a tool's object is meant to take other properties than it declares."""
    return not properties_of(node) or bool(node.keys() & {"patternProperties", "propertyNames", "$ref"})


def arguments_of(tool: Tool) -> Schema:
    """The schema of its arguments as one object. Of a choice among several, it has every property."""
    root = tool.parameters or {}
    choice = {name: root[name] for name in root.keys() & {"anyOf", "oneOf"} if "properties" not in root}
    first, *others = found = alternatives(root, choice or root) or [{}]
    if others:
        names = dict.fromkeys(name for node in found for name in properties_of(node))
        first = {
            "properties": {
                name: either(properties_of(node)[name] for node in found if name in properties_of(node))
                for name in names
            },
            "required": sorted(set.intersection(*map(_required, found))),
            "additionalProperties": any(node.get("additionalProperties", is_open(node)) is not False for node in found),
        }
    # Here, an empty list of properties is the usual way to say that there are no arguments.
    takes_none = not first or (first.get("properties") == {} and "patternProperties" not in first)
    closed = {"additionalProperties": False} if takes_none else {}
    return {**closed, **first, "properties": properties_of(first), "type": "object"}


def _inner(node: Any) -> list[Any]:
    return [value for value in (node.values() if isinstance(node, dict) else node) if isinstance(value, dict | list)]


def containers(schema: Schema) -> Iterator[Any]:
    """Every object and array in it. Refuses one that is too deep."""
    level = [schema]
    for _ in range(MAX_DEPTH):
        yield from level
        level = [value for node in level for value in _inner(node)]
    if level:
        raise InputError(f"the schema is nested more than {MAX_DEPTH} levels deep")


def check_depth(schema: Schema) -> None:
    if not any([isinstance(node, dict) and "$ref" in node for node in containers(schema)]):  # noqa: C419 (all are read)
        return
    seen: set[int] = set()
    path: list[Iterator[Any]] = [iter([schema])]
    while path:
        node = next(path[-1], None)
        if node is None:
            path.pop()
        elif id(node) not in seen:
            seen.add(id(node))
            path.append(iter(_inner([referred(schema, node)]) + _inner(node)))
        if len(path) > MAX_DEPTH_BY_REFERENCE:
            raise InputError(
                f"through its $refs, the schema is nested past the limit of {MAX_DEPTH_BY_REFERENCE} levels"
            )
