"""A tool's schema in one plain form, which the template shows and the grammar follows.

References are written out and `allOf` is merged, since many templates show neither. The dialects of OpenAPI, of older
drafts and of careless servers become today's JSON Schema. A schema that is plain already stays as it is.
"""

from typing import Any

from forerun.chat.request import Schema
from forerun.chat.schema import KEYWORDS, OF_TYPE, check_depth, either, referred

Node = dict[str, Any]

_MOST_WRITTEN_OUT, _DEEPEST = 2000, 24  # nodes. Past either, a reference stays one
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array"}
_TYPES |= {kind: kind for kind in OF_TYPE}
_DEFINITIONS = ("$defs", "definitions")
_HOLD_ONE = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_HOLD_NAMED, _HOLD_LISTED = ("properties", "patternProperties", "dependentSchemas"), ("anyOf", "oneOf", "prefixItems")
_KINDS: dict[str, Any] = {
    **dict.fromkeys(_HOLD_ONE, dict | bool),
    **dict.fromkeys(_HOLD_NAMED, dict),
    **dict.fromkeys((*_HOLD_LISTED, "allOf", "enum", "required"), list),
    **dict.fromkeys(("description", "pattern", "format"), str),
    **dict.fromkeys(OF_TYPE["number"], int | float),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
}


def normalised(schema: Schema, *, strict: bool) -> Schema:
    """It allows all that the schema allows. A `strict` one stays as it is, unless it would allow no more either."""
    check_depth(schema)
    walk = _Walk(schema)
    root, definitions = walk.node(schema, (id(schema),)), dict[str, Any]()
    while len(definitions) < len(walk.kept):
        name, target = walk.kept[len(definitions)]
        definitions[name] = walk.node(target, (id(target),))
    if not (strict or _can_end(root, definitions)):
        return loosened(root)
    return schema if strict and not walk.is_exact else root | ({"$defs": definitions} if definitions else {})


def loosened(schema: Schema) -> Schema:
    """Of a normalised one, only the names and the types of its arguments."""
    typed = {
        name: {"type": node["type"]} if isinstance(node, dict) and node.get("type") in _TYPES.values() else {}
        for name, node in schema.get("properties", {}).items()
    }
    return {"type": "object", "properties": typed, "additionalProperties": True}


def _can_end(root: Any, definitions: dict[str, Any]) -> bool:
    """False if every value would hold itself, so that the model could never finish one."""
    ending: set[str] = set()

    def ends(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        if "$ref" in node and node["$ref"].removeprefix("#/$defs/") not in ending:
            return False
        if (choices := node.get("anyOf") or node.get("oneOf")) and not any(map(ends, choices)):
            return False
        needed = [node.get("properties", {}).get(name) for name in node.get("required", ())]
        needed += [node.get("items")] * bool(node.get("minItems"))
        return isinstance(node.get("type"), list) or all(map(ends, needed))

    while found := {name for name in reversed(definitions) if name not in ending and ends(definitions[name])}:
        ending |= found
    return ends(root) and len(ending) == len(definitions)


class _Walk:
    def __init__(self, root: Schema) -> None:
        self.is_exact, self.kept = True, list[tuple[str, Any]]()  # what references still lead to
        self._root, self._left, self._names = root, _MOST_WRITTEN_OUT, dict[int, str]()

    def node(self, given: Any, path: tuple[int, ...]) -> Any:
        """`path` has an entry for each level above, which is the id of what a reference there led to."""
        if not isinstance(given, dict):
            return given is not False and {}
        self._left -= any(path[1:])
        node: Any = self._in_todays_words(given)
        for name, value in node.items():
            if name in _HOLD_ONE and isinstance(value, dict):
                node[name] = self.node(value, (*path, 0))
            elif name in _HOLD_NAMED:
                node[name] = {key: self.node(one, (*path, 0)) for key, one in value.items()}
            elif name in _HOLD_LISTED:
                node[name] = [self.node(one, (*path, 0)) for one in value]
        parts = [self.node(one, (*path, 0)) for one in node.pop("allOf", ())]
        if "$ref" in node:
            parts.insert(0, self._referred(node.pop("$ref"), path))
        for part in parts:
            node = self._merged(node, part)
        if node is False:
            return node
        if node.pop("nullable", None) is True:
            node = _or_null(node)
        return self._with_branches_properties(node)

    def _in_todays_words(self, given: Node) -> Node:
        node = {name: value for name, value in given.items() if name not in _DEFINITIONS}
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        for bound in "inimum", "aximum":
            if isinstance(excludes := node.get(f"exclusiveM{bound}"), bool):
                del node[f"exclusiveM{bound}"]
                node |= {f"exclusiveM{bound}": node.pop(f"m{bound}")} if excludes and f"m{bound}" in node else {}
        for name, value in list(node.items()):
            if not isinstance(value, _KINDS.get(name, object)) or (value == [] and name != "required"):
                self.is_exact &= name not in KEYWORDS
                del node[name]
        if "required" in node:
            node["required"] = [name for name in node["required"] if isinstance(name, str)]
        if "type" in node:
            stated = node["type"] if isinstance(node["type"], list) else [node["type"]]
            kinds = [_TYPES.get(str(kind).lower().replace("none", "null")) for kind in stated]
            if kinds and all(kinds):
                node["type"] = kinds if isinstance(node["type"], list) else kinds[0]
            else:
                self.is_exact = False
                del node["type"]
        return node

    def _referred(self, pointer: Any, path: tuple[int, ...]) -> Any:
        if (target := referred(self._root, {"$ref": pointer})) is None:
            self.is_exact = False
            return {}
        if id(target) not in path and self._left > 0 and len(path) < _DEEPEST:
            return self.node(target, (*path, id(target)))
        if id(target) not in self._names:
            name = "".join(filter(str.isalnum, pointer.rpartition("/")[2].encode("ascii", "ignore").decode()))
            name = (name or "arguments") + (f"_{len(self.kept)}" if self.kept else "")
            self._names[id(target)] = name
            self.kept.append((name, target))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _merged(self, first: Any, second: Any) -> Any:
        """Where they cannot both be kept, the first counts."""
        if first is False or second is False:
            return False
        if first is True or second is True:
            return second if first is True else first
        merged = dict(first)
        for name, value in second.items():
            own = merged.setdefault(name, value)
            if own == value or name not in KEYWORDS:
                continue
            if name == "properties":
                merged[name] = own | {key: self._merged(own.get(key, True), one) for key, one in value.items()}
            elif name == "required":
                merged[name] = list(dict.fromkeys(own + value))
            elif name in ("items", "additionalProperties"):
                merged[name] = self._merged(own, value)
            else:
                self.is_exact = False
        for one, other in (first, second), (second, first):  # each would hold the other's properties to it
            closed = one.get("additionalProperties", True) not in (True, {})
            self.is_exact &= not closed or other.get("properties", {}).keys() <= one.get("properties", {}).keys()
            self.is_exact &= "prefixItems" not in one or "items" not in other
        return merged

    def _with_branches_properties(self, node: Node) -> Node:
        """An object takes only the properties that it declares, so it declares those that its conditions add."""
        if "properties" not in node:
            return node
        branches = [*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("then"), node.get("else")]
        added: dict[str, list[Any]] = {}
        for branch in *branches, *node.get("dependentSchemas", {}).values():
            if isinstance(branch, dict):
                for name, one in (
                    dict.fromkeys(branch.get("required", ()), True) | branch.get("properties", {})
                ).items():
                    if name not in node["properties"] and one is not False:
                        added.setdefault(name, []).append({} if one is True else one)
        self.is_exact &= not added
        return node | {"properties": node["properties"] | {name: either(own) for name, own in added.items()}}


def _or_null(node: Node) -> Node:
    if node.keys() & {"anyOf", "oneOf", "enum", "const", "$ref"}:
        notes = {name: value for name, value in node.items() if name not in KEYWORDS}
        return notes | {"anyOf": [{name: node[name] for name in node if name in KEYWORDS}, {"type": "null"}]}
    kinds = [node["type"]] if isinstance(node.get("type"), str) else node.get("type")
    return node | {"type": list(dict.fromkeys([*kinds, "null"]))} if kinds else node
