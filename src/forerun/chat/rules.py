"""Writing a grammar in llguidance's Lark, rule by rule."""

import json
import re
from collections.abc import Mapping, Sequence

from forerun.errors import InputError
from forerun.text.special import pattern_of

MAX_CHARACTERS = 2**20
ANY_TEXT = "/(?s:.*)/"
MOST_SPACE = 32  # characters between the parts of a call. Without a bound, a model could ramble


def quoted(text: str) -> str:
    return json.dumps(text)


def one_of(rules: Sequence[str]) -> str:
    return f"({' | '.join(rules)})"


class Rules:
    """No pattern of text matches a special token, so a marker that is one is written by its number."""

    def __init__(self, markers: Mapping[str, int], tags: Mapping[str, int]) -> None:
        """`markers` are the special tokens that structure an answer, and `tags` those that free text may hold."""
        self._markers, self._tags = markers, tags
        self._splitter = re.compile(f"({pattern_of(frozenset(markers))})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._characters = 0
        self.most_space = MOST_SPACE
        self.unenforced: set[str] = set()  # keywords of schemas that are left to the model

    @property
    def space(self) -> str:
        return f"/[ \\t\\n]{{1,{self.most_space}}}/"

    def lark(self, start: str) -> str:
        self.define("start", start)
        return "\n".join(self._lines)

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise InputError(
                f"the schemas make a grammar of {self._characters} characters or more; the limit is {MAX_CHARACTERS}"
            )

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def lexeme(self, body: str) -> str:
        """The lexer takes the longest that it can, and never goes back."""
        return self._named("LEXEME", body)

    def shortest(self, body: str) -> str:
        """A lexeme that ends at its first match."""
        return self._named("lazy", self.lexeme(body), "[lazy]")

    def begins_with_token(self, text: str) -> bool:
        return self._parts(text)[0] in self._markers

    def leading_token(self, text: str) -> tuple[str, str]:
        """The rule of the token that it begins with, if any, and the rest of it."""
        token = self._parts(text)[0] if self.begins_with_token(text) else ""
        return self.literal(token), text.removeprefix(token)

    def literal(self, text: str) -> str:
        parts = self._parts(text)
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else quoted(part) for part in parts)

    def spaced(self, *words: str) -> str:
        """Each may have white space before it."""
        return " ".join(f"{self.lexeme(self.space)}? {self.literal(word)}" for word in words)

    def optional(self, closing: str) -> str:
        return f"({self.spaced(closing)})?"

    def after_space(self, text: str) -> str:
        """The text, perhaps after some new lines."""
        if self.begins_with_token(text):
            return f"/\\n{{1,2}}/? {self.literal(text)}"
        first = self._parts(text)[0]
        return self.lexeme(f"/\\n{{0,2}}/ {quoted(first)}") + " " + self.literal(text[len(first) :])

    def text(self, before: str = "", not_starting: Sequence[str] = (), pattern: str = "/(?s:.+)/") -> str:
        """Any text, or none. It holds no token that `before` or one of `not_starting` begins with."""
        text = self.lexeme(self._excluding(pattern, not_starting))
        return self.rule(f"{self._tagged(text, before, *not_starting)} {text}?")

    def text_through(self, end: str, not_starting: Sequence[str] = (), before: str = "") -> str:
        """The same up to the first `end`, and that."""
        if self.begins_with_token(end):
            return f"{self.text(end, not_starting)} {self.literal(end)}"
        first, text = self._parts(end)[0], self.lexeme(self._excluding("/(?s:.+)/", not_starting))
        lead = self.shortest(self._excluding(f"({ANY_TEXT} {quoted(first)})", not_starting))
        return self.rule(f"{self._tagged(text, before, *not_starting)} {lead} {self.literal(end[len(first) :])}")

    def matching_through(self, pattern: str, end: str, not_starting: Sequence[str] = ()) -> str:
        """As `text_through`, for text that matches a lexeme's pattern."""
        pattern = self._excluding(pattern, not_starting)
        if self.begins_with_token(end):
            return f"{self.lexeme(pattern)} {self.literal(end)}"
        first = quoted(part := self._parts(end)[0])
        lead = self.shortest(f"(({pattern}) {first}) & ~({ANY_TEXT} {first} /(?s:.+)/)")
        return f"{lead} {self.literal(end[len(part) :])}"

    def any_tag(self, *but: str) -> str:
        """One that free text may hold, and that none of these begins with. Empty if there is none."""
        firsts = {self._parts(end)[0] for end in but if end}
        numbers = ",".join(str(number) for tag, number in self._tags.items() if tag not in firsts)
        return f"<[{numbers}]>" if numbers else ""

    def _parts(self, text: str) -> list[str]:
        return list(filter(None, self._splitter.split(text)))

    def _excluding(self, pattern: str, starts: Sequence[str]) -> str:
        if texts := [quoted(self._parts(start)[0]) for start in starts if not self.begins_with_token(start)]:
            return f"{pattern} & ~(/\\s*/ {one_of(texts)} {ANY_TEXT})"
        return pattern

    def _tagged(self, text: str, *ends: str) -> str:
        return f"({text}? {tag})*" if (tag := self.any_tag(*ends)) else ""

    def _named(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = self.new_name(kind)
            self.define(name + attributes, body)
        return self._names[kind, body]
