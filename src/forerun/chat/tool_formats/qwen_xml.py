"""Qwen3-Coder, and Qwen3.5 and later. These models may leave out any new line, and any tag but a function's.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>

Whether `</parameter>` ends a text shows only by what follows. So each value's rule takes the `<` of the next tag too.
"""

from collections.abc import Mapping, Sequence

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.rules import ANY_TEXT, Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.literals import read_bracketed
from forerun.chat.tool_formats.xml import Arguments, Xml, as_json, types_of, words_of
from forerun.chat.values import Values, is_free_string

_FUNCTION, _END, _LAST, _CLOSING = "<function=", "</parameter>", "/function>", "</tool_call>"
_ON_ITS_LINE, _BEFORE_A_TAG = f"\n{_END}", (f"{_END}<", f"{_END}\n<")
_UNCLOSED = tuple(f"\n<{_LAST}{space}{_CLOSING}" for space in ("", "\n"))
_NEW_LINE, _SOME_TEXT = quoted("\n"), "/(?s:.+)/"


def _is_free(choices: Sequence[Schema], strict: bool) -> bool:
    """The lexer cannot follow a pattern beside a value of another type, so that is left to the model."""
    strings = [one for one in choices if "string" in types_of(one) and words_of(one) is None]
    is_mixed = any("string" not in types_of(one) and words_of(one) is None for one in choices)
    return any(map(is_free_string, strings)) or bool(strings and is_mixed and not strict)


class QwenXml(Xml):
    signs, opening = ("<tool_call>", _FUNCTION, "<parameter="), "<tool_call>"
    parameter, after_name = "parameter=", ">"
    marks = opening + _CLOSING

    @property
    def openings(self) -> Mapping[str, Sequence[str]]:
        return {self.opening: (_FUNCTION,), _FUNCTION: ()}

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        last = f"{rules.lexeme(f'{quoted(_LAST)} {rules.space}?')} ({rules.literal(_CLOSING)})?"
        return f"{quoted(tool.name + '>')} {rules.spaced('<')} {self.parameters_rule(rules, tool)} {last}"

    def name_rule(self, rules: Rules, name: str) -> str:
        return rules.shortest(quoted(f"{self.parameter}{name}>"))  # so that it wins over a text that could go on

    def value_rule(self, values: Values, choices: Sequence[Schema], strict: bool) -> str:
        rules, ways = values.rules, []
        patterns = [values.raw_pattern(one) for one in choices if "string" in types_of(one) and words_of(one) is None]
        if _is_free(choices, strict):
            return _free_text_rule(rules)
        patterns += (quoted(word) for one in choices for word in words_of(one) or ())
        if patterns:
            text = one_of([f"({pattern or ANY_TEXT})" for pattern in patterns])
            text = rules.lexeme(f"{text} {_NEW_LINE} | {text} & ~({ANY_TEXT} {_NEW_LINE})")
            ways.append(rules.matching_through(f"({_NEW_LINE} {text} | {text} & ~({_NEW_LINE} {ANY_TEXT}))", _END))
        for one in choices:
            if words_of(one) is None and "string" not in types_of(one):
                ways.append(f"{_NEW_LINE}? {values.rule(one)} {_NEW_LINE}? {quoted(_END)}")
        return rules.rule(f'{one_of(ways)} {_NEW_LINE}? "<"')

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        arguments, name = (yield from self.read_function(scanner, use)), None
        yield from scanner.expect_spaced("<")
        while name or (yield from scanner.expect(self.parameter, _LAST)) == self.parameter:
            choices = arguments.begin(name or (yield from scanner.collect(">"))[0])
            unclosed = self._unclosed_ends(scanner, arguments) if _is_free(choices, arguments.tool.strict) else {}
            end = yield from _read_value(scanner, choices, [_ON_ITS_LINE, *_BEFORE_A_TAG, *unclosed])
            if end in _UNCLOSED:
                return arguments.close()
            if end == _ON_ITS_LINE:
                yield from scanner.expect_spaced("<")
            name = unclosed.get(end)
        arguments.close()
        yield from scanner.accept(_CLOSING, after_space=True)
        return None

    def _unclosed_ends(self, scanner: Scanner, arguments: Arguments) -> dict[str, str]:
        """What ends a text that has lost its own end, with the parameter that it begins."""
        ends = {f"\n<{self.parameter}{name}>": name for name in arguments.awaited}
        return ends | dict.fromkeys(_UNCLOSED if scanner.is_token(_CLOSING) else (), "")


def _free_text_rule(rules: Rules) -> str:
    """It is cut wherever a line begins with `<`. There it may go on, be closed, or simply be over."""
    closed = f"({ANY_TEXT} {one_of(list(map(quoted, _BEFORE_A_TAG)))})"
    line = rules.shortest(f'({ANY_TEXT} "\\n<") & ~{closed}')
    pieces = [line]
    if tag := rules.any_tag(_CLOSING):
        pieces.append(f"{rules.lexeme(_SOME_TEXT)}? {tag}")
    if rules.begins_with_token(_CLOSING):  # which a text may hold too, unless it would close the call
        before = rules.lexeme(f"{_SOME_TEXT} & ~({quoted(_LAST)} {rules.space}?)")
        pieces.append(f"{before}? {rules.literal(_CLOSING)}")
    on_its_line = f"{rules.shortest(quoted(_END[1:]))} {rules.spaced('<')}"
    return rules.rule(f"{one_of(pieces)}* ({rules.shortest(closed)} | {line} ({on_its_line})?)")


def _read_value(scanner: Scanner, choices: Sequence[Schema], ends: Sequence[str]) -> Reading[str]:
    kinds = set().union(*map(types_of, choices))
    if end := (yield from scanner.accept(*ends)):  # with one new line, or none, between its tags
        scanner.arguments(as_json("", kinds))
        return end
    yield from scanner.accept("\n")
    if "null" in kinds and (yield from scanner.peek(*(word + end for word in ("null", "None") for end in ends))):
        kinds = {"null"}
    elif kinds <= {"string", "null"}:
        return (yield from scanner.string_argument(*ends))
    if "string" not in kinds and (bracket := (yield from scanner.accept("{", "["))):
        yield from read_bracketed(scanner, bracket)  # a string within may hold the tag that ends a value
        return (yield from scanner.expect(*ends))
    text, end = yield from scanner.collect(*ends)
    scanner.arguments(as_json(text, kinds))
    return end
