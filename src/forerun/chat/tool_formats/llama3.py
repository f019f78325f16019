"""Llama 3.1 to 3.3. An answer is either text or one call, which may follow <|python_tag|>.

{"name": "f", "parameters": {"a": 1}}
"""

import json
from collections.abc import Sequence

from forerun.chat.request import Message, Tool, ToolUse
from forerun.chat.rules import ANY_TEXT, Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat, one_call_a_turn
from forerun.chat.values import Values

_TYPED = '"type"', ":", '"function"', ","


def _heads(tool: Tool) -> list[tuple[str, ...]]:
    """The ways in which these models write what comes before the arguments."""
    return [
        ("{", *typed, '"name"', ":", f'"{tool.name}"', ",", key, ":")
        for typed in ((), _TYPED)
        for key in ('"parameters"', '"arguments"')
    ]


def _head_pattern(rules: Rules, tool: Tool) -> str:
    return one_of([" ".join(f"{rules.space}? {quoted(word)}" for word in words) for words in _heads(tool)])


class Llama3(ToolFormat):
    signs, opening = ("<|start_header_id|>", '"parameters": ', "tool_calls"), "<|python_tag|>"
    marks, end_tokens = opening, ("<|eom_id|>",)

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        return one_call_a_turn(messages)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        # In the lexemes of JSON, or the lexer could not go on into an answer that only starts alike.
        head = ["{", '"name"', ": ", json.dumps(tool.name), ", ", '"parameters"', ": "]
        return f'{" ".join(map(quoted, head))} {Values.arguments(rules, tool)} "}}"'

    def answer_rule(
        self, rules: Rules, use: ToolUse, content: str | None, not_starting: Sequence[str], in_text: bool
    ) -> str:
        if not use.callable:
            return super().answer_rule(rules, use, content, not_starting, in_text)
        tag = rules.literal(self.opening) + "?" if rules.begins_with_token(self.opening) else ""
        if use.required or content:
            return f"{tag} {self.any_call_rule(rules, use)}" + ("" if use.required else f" | {content}")
        heads, space = (
            [rules.lexeme(_head_pattern(rules, tool)) for tool in use.callable],
            f"{rules.lexeme(rules.space)}?",
        )
        calls = [
            f"{head} {space} {Values.arguments(rules, tool)}" for head, tool in zip(heads, use.callable, strict=True)
        ]
        text = rules.text(not_starting=not_starting, pattern=f"/(?s:.+)/ & ~({one_of(heads)} {ANY_TEXT})")
        return f"{tag} {one_of(calls)} {rules.spaced('}')} {space} | {text}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.json_arguments()
        yield from scanner.expect_spaced("}")
        yield from scanner.skip_space()

    def read_answer(self, scanner: Scanner, use: ToolUse, in_text: bool) -> Reading[None]:
        tags = [(), *[(self.opening,)] * scanner.is_token(self.opening)]
        names = {(*tag, *words): tool.name for tool in use.callable for words in _heads(tool) for tag in tags}
        if head := (yield from scanner.peek_spaced(list(names))):
            scanner.open_call("")
            yield from scanner.expect_spaced(*head)
            if (yield from scanner.peek("{", after_space=True)):  # or it is the start of an answer under a schema
                scanner.name_call(names[tuple(head)])
                yield from self.read_call(scanner, use)
            else:
                scanner.text(scanner.abandon_call())
        yield from scanner.until([], scanner.text)

    def last_calls(self, use: ToolUse) -> None:
        """Nothing marks them."""
