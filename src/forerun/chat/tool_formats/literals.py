"""Reading values that are spelled as in Python or as in JSON, and passing them on as JSON."""

import json
import re

from forerun.chat.scanner import Reading, Scanner

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SHORT_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
# What may follow a backslash. Half of a character is no escape.
_ESCAPE = re.compile(
    r"""["'\\/bfnrt]|x(?i:[\da-f]{2})|u(?i:d[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(?!d[89a-f])[\da-f]{4})""", re.ASCII
)
_LONGEST_ESCAPE = len(r"ud83d\ude00")


def read_bracketed(scanner: Scanner, opening: str) -> Reading[None]:
    """From just within a bracket, up to and with its match. Keyword arguments become an object's members."""
    scanner.arguments(opening)
    depth = 1
    while depth:
        bare, mark = yield from scanner.collect(*"\"'{}[]),:=")
        word = bare.strip()
        if mark in "\"'":
            scanner.arguments(bare)
            yield from _read_string(scanner, mark)
        elif mark == "=":
            name = json.dumps(bare.lstrip(), ensure_ascii=False) if word else ""
            scanner.arguments(f"{' ' * bare.startswith(' ')}{name}: ")
        else:
            scanner.arguments(bare.replace(word, PYTHON_WORDS.get(word, word)) + mark.replace(")", "}"))
            depth += (mark in "{[") - (mark in "}])")


def _read_string(scanner: Scanner, quote: str) -> Reading[None]:
    """As in Python, a backslash that begins no escape stands for itself."""
    scanner.arguments('"')
    while (yield from scanner.until([quote, "\\"], scanner.string_piece)) != quote:
        numbered = yield from scanner.peek("u", "x")
        if not (found := _ESCAPE.match((yield from scanner.ahead(_LONGEST_ESCAPE if numbered else 1)))):
            scanner.string_piece("\\")
            continue
        yield from scanner.expect(escape := found[0])
        scanner.string_piece(_SHORT_ESCAPES.get(escape) or json.loads(f'"\\{escape.replace("x", "u00")}"'))
    scanner.arguments('"')
