"""MiniCPM5.

<function name="f"><param name="a">1</param><param name="b"><![CDATA[a < b]]></param></function>
"""

from collections.abc import Sequence

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.literals import read_bracketed
from forerun.chat.tool_formats.xml import Xml, as_json, types_of, words_of
from forerun.chat.values import Values

_END, _LAST = "</param>", "</function>"
_WRAPPED, _AFTER_WRAPPED = "<![CDATA[", f"]]>{_END}"


class MiniCpmXml(Xml):
    signs, opening = ('<function name="', '<param name="', "CDATA"), '<function name="'
    parameter, after_name = '<param name="', '">'
    marks = opening + parameter + _WRAPPED + _AFTER_WRAPPED + _LAST

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        space = f"{rules.lexeme(rules.space)}?"
        parameters = self.parameters_rule(rules, tool, space)
        return f"{quoted(tool.name + self.after_name)} {space} {parameters} {rules.spaced(_LAST)}"

    def value_rule(self, values: Values, choices: Sequence[Schema], strict: bool) -> str:
        rules, ways = values.rules, []
        for one in choices:
            if (words := words_of(one)) is not None or "string" in types_of(one):
                string = one if words is None else {"enum": words}
                ways.append(values.raw_string(string, _END, [_WRAPPED]))
                ways.append(f"{rules.literal(_WRAPPED)} {values.raw_string(string, _AFTER_WRAPPED)}")
            else:
                ways.append(f"{values.rule(one)} {rules.literal(_END)}")
        return one_of(ways)

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        arguments = yield from self.read_function(scanner, use)
        while (yield from scanner.expect(self.parameter, _LAST, after_space=True)) == self.parameter:
            choices = arguments.begin((yield from scanner.collect(self.after_name))[0])
            kinds = set().union(*map(types_of, choices))
            end = _AFTER_WRAPPED if (wrapped := (yield from scanner.accept(_WRAPPED))) else _END
            if kinds == {"string"} or (wrapped and "string" in kinds):
                yield from scanner.string_argument(end)
            elif "string" not in kinds and (bracket := (yield from scanner.accept("{", "["))):
                yield from read_bracketed(scanner, bracket)  # a string within may hold the tag that ends a value
                yield from scanner.expect(end)
            else:
                scanner.arguments(as_json((yield from scanner.collect(end))[0], kinds))
        arguments.close()
