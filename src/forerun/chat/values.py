"""The values of a JSON schema as rules of a grammar.

llguidance's own translation takes an object's properties only in their declared order, so a model that writes a later
one first can never give an earlier one. Objects and the arrays around them are therefore written here, and so are
strings, for their escapes. It gets the rest.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from forerun.chat import json_strings
from forerun.chat.request import Schema, Tool
from forerun.chat.rules import ANY_TEXT, Rules, one_of, quoted
from forerun.chat.schema import (
    KEYWORDS,
    OF_ANY_TYPE,
    OF_TYPE,
    alternatives,
    arguments_of,
    branches,
    check_depth,
    is_open,
    keywords,
    members_of,
    prefix_items,
    properties_of,
    values_of,
)

# Free white space lets a model ramble, and leaves the grammar nothing to force.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STYLE |= {"json_allow_general_unicode_escapes": True}
OF_EACH_TYPE = [{"type": kind} for kind in ("string", "number", "boolean", "null", "object", "array")]
_LONGEST = 2**31
_LONGEST_COUNTED = 256  # characters or items. Counting further makes every mask slow, or exhausts the lexer
_NO_LENGTHS = {"minLength": 0, "maxLength": ""}
_BITS = 64  # of a rule's parameter, which holds the properties written so far
_WRITTEN = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"prefixItems", "items", "minItems", "maxItems"},
}
_UNENFORCEABLE = {"propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_UNENFORCEABLE |= {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if"}


class Member(NamedTuple):
    rule: str  # of a name and its value
    required: bool


def _json_rule(schema: Schema, *, lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _STYLE | {"lenient": lenient, "coerce_one_of": lenient}})


@lru_cache(128)
def _fault(lark: str) -> str:
    from llguidance import LLMatcher  # slow to import

    return LLMatcher.validate_grammar(lark).partition("\n")[0]


def answer_rule(rules: Rules, schema: Schema, *, strict: bool) -> str:
    """For a whole answer. Its required properties keep their order, since a later one may build on an earlier."""
    return Values(rules, schema, strict=strict, of_tool=False).rule(schema)


class Values:
    """In JSON. A subclass spells them otherwise."""

    def __init__(self, rules: Rules, schema: Schema, *, strict: bool, of_tool: bool = True) -> None:
        """Unless `strict`, what cannot be enforced is left to the model. A tool takes only the properties declared."""
        check_depth(schema)
        self.rules, self.schema, self._strict, self._of_tool = rules, schema, strict, of_tool
        self._names: dict[int, tuple[Any, str]] = {}  # with the node, so that its id stays its own
        self._waiting: list[tuple[Any, str]] = []
        self._defining = False
        self._is_lenient = of_tool and not strict  # no valid value may be forbidden, in any spelling

    @classmethod
    def arguments(cls, rules: Rules, tool: Tool) -> str:
        root = tool.parameters or {}
        values, found = cls(rules, root, strict=tool.strict), alternatives(root, root)
        if len(found) > 1 and all(node.get("type") == "object" for node in found):
            return values.rule(root)
        return values.rule(arguments_of(tool))

    def rule(self, node: Any) -> str:
        """Inner nodes wait their turn, since a schema may be deeper than Python's stack."""
        if id(node) not in self._names:
            self._names[id(node)] = node, self.rules.new_name("value")
            self._waiting.append(self._names[id(node)])
        if not self._defining:
            self._defining = True
            while self._waiting:
                waiting, name = self._waiting.pop()
                self.rules.define(name, self._body(waiting))
            self._defining = False
        return self._names[id(node)][1]

    def name(self, name: str) -> str:
        spelled = quoted(f'"{name}"') if json_strings.is_plain(name) else f"/{json_strings.spellings(name)}/"
        return self.rules.lexeme(f"{spelled} {self._colon}")

    @property
    def _colon(self) -> str:
        return "/: ?/" if self._of_tool else '": "'

    def mark(self, mark: str) -> str:
        """A bracket or a comma. In a call, a model may set them as it is used to."""
        if not self._of_tool:
            return quoted(mark.replace(",", ", "))
        return self.rules.lexeme(
            f"{self.rules.space}? {quoted(mark)}" if mark in ")]}" else f"{quoted(mark)} {self.rules.space}?"
        )

    def other_name(self, taken: Sequence[str]) -> str:
        others = f" & ~{one_of(list(map(self.name, taken)))}" if taken else ""
        return self.rules.lexeme(f"({json_strings.unaliased_string()} {self._colon}){others}")

    def writes(self, node: Schema, kind: str) -> bool:
        """Whether an object or an array is written here, or is a leaf."""
        unwritten = keywords(node) & (OF_TYPE[kind] | OF_ANY_TYPE) - _WRITTEN[kind]
        if self._is_lenient:  # llguidance's own objects would take their properties in one order only
            unwritten &= {"enum", "const"}
        if unwritten - (set() if self._strict else _UNENFORCEABLE):
            return False
        if kind == "object":
            return isinstance(node.get("properties", {}), dict) and isinstance(node.get("required", []), list)
        prefix, items = node.get("prefixItems", []), node.get("items", {})
        least, most = node.get("minItems", 0), node.get("maxItems", _LONGEST)
        if not (prefix == prefix_items(node) and type(least) is type(most) is int and 0 <= least <= most):
            return False
        return isinstance(items, dict) or items is True or (items is False and least <= len(prefix))

    def leaf(self, node: Any) -> str:
        if node is True or (isinstance(node, dict) and not keywords(node)):
            return one_of(list(map(self.rule, OF_EACH_TYPE)))
        if isinstance(node, dict) and self._is_lenient:
            node = self._without_costly(node)
        if isinstance(node, dict) and (string := self._string(node)):
            return string
        node = node if isinstance(node, dict) else {"allOf": [node]}
        schema = node if node is self.schema else self._standing_alone(node)
        rule = _json_rule(schema)
        if not self._strict and (fault := _fault(f"start: {rule}")):
            rule = _json_rule(schema, lenient=True)
            dropped = set[str]()
            if not (fault_left := _fault(f"start: {rule}")):
                dropped |= KEYWORDS.intersection(re.findall(r"\w+", fault))
            elif "regex" in fault_left or self._of_tool:
                rule = _json_rule({name: node[name] for name in node.keys() & {"type"}})
                dropped = keywords(node) - {"type"}
            self.rules.unenforced |= dropped
            if string := self._string({name: node[name] for name in node.keys() - (dropped - {"type"})}):
                return string
        return self.rules.rule(rule)

    def _without_costly(self, node: Schema) -> Schema:
        """Also without what llguidance reads narrowly: formats, and bounds, under which a number has no exponent."""
        dropped = _long_bounds(node) | (keywords(node) & OF_TYPE["number"] if node.get("type") == "number" else set())
        self.rules.unenforced |= dropped
        return {name: value for name, value in node.items() if name not in dropped and name != "format"}

    def _string(self, node: Schema) -> str | None:
        """None if it is no string, or is one that llguidance must judge."""
        given, listed = keywords(node), values_of(node)
        if listed is not None:
            only_lists = len(given - {"type"}) == 1 and node.get("type", "string") == "string"
            if not (only_lists and all(isinstance(one, str) for one in listed)):
                return None
            if all(map(json_strings.is_plain, listed)):
                return None
            return self.rules.lexeme(one_of([f"/{json_strings.spellings(one)}/" for one in listed]))
        least, most, pattern = node.get("minLength", 0), node.get("maxLength", _LONGEST), node.get("pattern", "")
        if node.get("type") != "string" or given - {"type", "minLength", "maxLength", "pattern"}:
            return None
        if not (type(least) is type(most) is int and 0 <= least <= most <= _LONGEST and isinstance(pattern, str)):
            return None
        length = f'/"{json_strings.CHARACTER}{{{least},{"" if most == _LONGEST else most}}}"/'
        if not pattern:
            return self.rules.lexeme(length)
        found = json_strings.matching(pattern)
        lexeme = f"/{found}/" + f" & {length}" * (least > 0 or most < _LONGEST)
        return self.rules.lexeme(lexeme) if found and not _fault(f"start: TEXT\nTEXT: {lexeme}") else None

    def raw_string(self, node: Schema, end: str, not_starting: Sequence[str] = ()) -> str:
        """A string with no escapes, and the marker that ends it."""
        rules = self.rules
        if (listed := values_of(node)) is not None:
            return one_of([rules.matching_through(quoted(one), end) if one else rules.literal(end) for one in listed])
        if pattern := self.raw_pattern(node):
            return rules.matching_through(pattern, end, not_starting)
        return rules.text_through(end, not_starting)

    def raw_pattern(self, node: Schema) -> str:
        """Of such a string. Empty if any will do."""
        patterns, long = [], _long_bounds(node)
        self.rules.unenforced |= long | keywords(node) & (OF_ANY_TYPE | ({"format"} if self._strict else set()))
        least, most = (usual if name in long else node.get(name, usual) for name, usual in _NO_LENGTHS.items())
        if (least or most != "") and isinstance(least, int) and (most == "" or isinstance(most, int)):
            patterns.append(f"/(?s:.{{{least},{most}}})/")
        if isinstance(node.get("pattern"), str):
            if pattern := _searching(node["pattern"]):
                patterns.append(pattern)
            else:
                self.rules.unenforced.add("pattern")
        return " & ".join(patterns)

    def any_order(self, members: Sequence[Member], other: str | None, separator: str) -> str:
        """Each at most once, and every required one. `other` may come any number of times."""
        rules, required = self.rules, [member.rule for member in members if member.required]
        leading, required = required[:-_BITS], required[-_BITS:]
        every = required + [member.rule for member in members if not member.required]
        counted, uncounted = every[:_BITS], every[_BITS:] + [other] * bool(other)
        if not (counted or uncounted):
            return ""
        some, more = rules.new_name("members"), rules.new_name("members")
        # An answer whose properties are all required begins with those, so that the grammar can force their names.
        comes_last = required and len(every) == len(required) and not self._of_tool
        choices = [f"{rule} {more}::_" + f" %if is_ones([0:{len(required)}])" * bool(comes_last) for rule in uncounted]
        for bit, rule in enumerate(counted):
            waits = 0 < bit < len(required) and not self._of_tool
            condition = f"and(bit_clear({bit}), bit_set({bit - 1}))" if waits else f"bit_clear({bit})"
            choices.append(f"{rule} {more}::set_bit({bit}) %if {condition}")
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if uncounted else f" %if not(is_ones([0:{len(counted)}]))"
        rules.define(f"{some}::_", " | ".join(choices))
        rules.define(f"{more}::_", f'""{may_end} | {separator} {some}::_{may_go_on}')
        started = rules.rule(f"{some}::0x0")
        return f" {separator} ".join([*leading, started]) + "?" * (not required)

    def others_of(self, node: Schema) -> Any:
        """The schema of an object's undeclared properties, or False."""
        if self._is_lenient and "patternProperties" in node:
            return True
        return node.get("additionalProperties", not self._of_tool or is_open(node))

    def _standing_alone(self, node: Schema) -> Schema:
        """With the whole schema among its definitions, if it refers to any part of that."""
        own = {name: value for name, value in node.items() if name in KEYWORDS}
        if '"$ref"' not in json.dumps(own):
            return own
        root = {name: value for name, value in self.schema.items() if name not in ("$id", "$schema")}
        whole = json.dumps(own | {"$defs": {"root": root}})
        return dict(json.loads(re.sub(r'"\$ref": "#(?=[/"])', '"$ref": "#/$defs/root', whole)))

    def _body(self, node: Any) -> str:
        combiners = ("anyOf",) if self._strict else ("anyOf", "oneOf")
        if self._is_lenient and isinstance(node, dict):
            node = self._one_way(node)
        if inner := branches(self.schema, node, combiners):
            return " | ".join(self.rule(one) for one in [one for one in inner if one is not False] or inner)
        kind = node.get("type", "object" if "properties" in node else None) if isinstance(node, dict) else None
        if kind not in ("object", "array") or not self.writes(node, kind):
            return self.leaf(node)
        self.rules.unenforced |= keywords(node) & (OF_TYPE[kind] | OF_ANY_TYPE) - _WRITTEN[kind]
        return self._object(node) if kind == "object" else self._array(node)

    def _one_way(self, node: Schema) -> Schema:
        """Of a node that has both a choice and keywords of its own, only the part that says more."""
        given = keywords(node)
        if conditions := given & {"if", "not"} if isinstance(node.get("type"), list) else None:
            self.rules.unenforced |= conditions
            return {name: node[name] for name in given - conditions}
        choices = sorted(given & {"anyOf", "oneOf", "$ref"})
        if not choices or len(given) == 1:
            return node
        kept = given.difference(choices) if given & {"properties", "items", "enum", "const"} else {choices[0]}
        self.rules.unenforced |= given - kept - {"type"}
        own = {name: node[name] for name in kept}
        return own | {"additionalProperties": True} if "$ref" in choices and "properties" in own else own

    def _object(self, node: Schema) -> str:
        declared = members_of(node)
        members = [Member(f"{self.name(name)} {self.rule(one)}", needed) for name, (one, needed) in declared.items()]
        other = None
        if (others := self.others_of(node)) is not False:
            other = f"{self.other_name([*declared, *properties_of(node)])} {self.rule(others)}"
        return f"{self.mark('{')} {self.any_order(members, other, self.mark(','))} {self.mark('}')}"

    def _array(self, node: Schema) -> str:
        prefix, items = prefix_items(node), node.get("items")
        least, most = node.get("minItems", 0), node.get("maxItems")
        if self._is_lenient and (long := _long_bounds(node)):
            self.rules.unenforced |= long
            least, most = 0 if "minItems" in long else least, None
        if items is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        others, separator = items if isinstance(items, dict) else True, self.mark(",")
        leading: list[Any] = [*prefix] or [others]
        leading, rest = leading[:most], ""
        if most != len(leading):
            repeats = f"{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}"
            rest = f"({separator} {self.rule(others)}){{{repeats}}}"
        for at, item in reversed(list(enumerate(leading))):
            rest = self.rules.rule(f"{separator * (at > 0)} {self.rule(item)} {rest}") + "?" * (at >= least)
        return f"{self.mark('[')} {rest} {self.mark(']')}"


def _long_bounds(node: Schema) -> set[str]:
    bounds = node.keys() & {"minLength", "maxLength", "minItems", "maxItems"}
    return {name for name in bounds if isinstance(node[name], int) and node[name] > _LONGEST_COUNTED}


def is_free_string(node: Schema) -> bool:
    """Whether any text will do, in a form that writes strings without escapes."""
    return not node.keys() & {"enum", "const", "pattern", "minLength", "maxLength"} - _long_bounds(node)


def object_members(values: Values, tool: Tool) -> tuple[dict[str, tuple[Any, bool]], Any]:
    """For a form that spells a call's arguments one by one: `members_of` those, and `others_of`."""
    schema = arguments_of(tool)
    values.rules.unenforced |= keywords(schema) & (OF_TYPE["object"] | OF_ANY_TYPE) - _WRITTEN["object"]
    return members_of(schema), values.others_of(schema)


def _searching(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored."""
    from llguidance import regex_to_lark  # slow to import

    outline = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "a", pattern)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    depths = accumulate((one == "(") - (one == ")") for one in outline)
    has_branches = any(one == "|" and not depth for one, depth in zip(outline, depths, strict=True))
    if {"^", "$"}.intersection(outline if has_branches else outline[starts : len(outline) - ends]):
        return None
    inner = f"/{regex_to_lark(pattern[starts : len(pattern) - ends], 'dw')}/"
    lexeme = f"({ANY_TEXT * (not starts)} {inner} {ANY_TEXT * (not ends)})"
    return None if _fault(f"start: TEXT\nTEXT: {lexeme}") else lexeme
