"""JSON strings as regular expressions that take every legal escape.

llguidance's own take `\\u` only for a control character wherever there is a pattern, and `\\/` nowhere. A model that
begins `\\u00e9` would be led on to `\\u001b`: valid JSON, and wrong data.
"""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache

_HEX = "[0-9a-fA-F]"
_SHORT = dict(zip('"\\/\b\f\n\r\t', ('"', r"\\", r"\/", *"bfnrt"), strict=True))
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_UNESCAPED = r'[^"\\\x00-\x1f\x7f]'
CHARACTER = rf'({_UNESCAPED}|\\["\\\/bfnrt]|\\u([0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}|{_PAIR})'

# No writer of JSON escapes these, so in a fixed text they have one spelling, and the grammar can force them.
_PLAIN = re.compile("[0-9A-Za-z_. -]*")
_ESCAPED_PLAIN = r"\\u00(2[0dDeE]|3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF])"

# What a pattern is made of: an operator, or an atom that stands for one character. No look-around, no reference.
_PATTERN_PART = re.compile(
    r"(?P<operator>\((?:\?:)?(?!\?)|[)|^$]|(?:[*+?]|\{\d+(?:,\d*)?\})\??)"
    r"|\[\^?(?:[^\]\[\\]|\\.)+\]|\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^\dbBAZzpPk])|[^\\\[(]",
    re.DOTALL,
)
_ASTRAL_SAMPLES = "\U00010000\U0001f600\U0010ffff"


def is_plain(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text))


def spellings(text: str) -> str:
    """Of one string, with its quotes."""
    return '"' + "".join(map(_spellings_of_character, text)) + '"'


def unaliased_string() -> str:
    """A lexeme for any string that has no needless escape, and so cannot be taken for a fixed one that it equals."""
    return f'(/"{CHARACTER}*"/ & ~/"{CHARACTER}*{_ESCAPED_PLAIN}(?s:.*)/)'


@lru_cache(256)
def matching(pattern: str) -> str | None:
    """Of the strings in which a schema's pattern is found. None if it has parts that are not translated here."""
    parts = list(_PATTERN_PART.finditer(pattern))
    if "".join(part[0] for part in parts) != pattern or not all(part["operator"] or _atom(part[0]) for part in parts):
        return None
    branches, depth = [list[str]()], 0
    for part in parts:
        depth += (part["operator"] or "").startswith("(") - (part["operator"] == ")")
        if part["operator"] == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part["operator"] or _atom(part[0]))
    searches = []
    for branch in branches:
        starts, ends = branch[:1] == ["^"], branch[-1:] == ["$"]
        if {"^", "$"}.intersection(inner := branch[starts : len(branch) - ends]):
            return None
        searches.append(f"{CHARACTER}*" * (not starts) + "".join(inner) + f"{CHARACTER}*" * (not ends))
    return f'"({"|".join(searches)})"'


def _spellings_of_character(character: str) -> str:
    written = rf"\x{{{ord(character):x}}}"
    if is_plain(character):
        return written
    units = json.dumps(character)[1:-1] if ord(character) > 0xFFFF else f"\\u{ord(character):04x}"
    escaped = re.sub("[a-f]", lambda digit: f"[{digit[0]}{digit[0].upper()}]", units).replace("\\", r"\\")
    forms = [written] * bool(re.match(_UNESCAPED, character)) + [escaped]
    forms += [rf"\\{_SHORT[character]}"] if character in _SHORT else []
    return f"({'|'.join(forms)})"


@cache
def _basic_plane() -> str:
    return "".join(map(chr, range(0x10000)))


@lru_cache(1024)
def _atom(atom: str) -> str:
    """The spellings of each character that it takes, or nothing if that cannot be told. Classes are ASCII's."""
    if len(atom) == 1 and atom != ".":
        return _spellings_of_character(atom)
    try:
        astral = len(re.findall(atom, _ASTRAL_SAMPLES, re.ASCII))
        runs = [found.span() for found in re.finditer(rf"(?:(?![\ud800-\udfff]){atom})+", _basic_plane(), re.ASCII)]
    except re.error:
        return ""
    if not runs or astral not in (0, len(_ASTRAL_SAMPLES)) or max(atom) > "\uffff":
        return ""
    written = "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in runs)
    written += r"\x{10000}-\x{10ffff}" * bool(astral)
    forms = [f"[{written}&&{_UNESCAPED}]"] + [_PAIR] * bool(astral)
    forms += (rf"\\{short}" for character, short in _SHORT.items() if re.fullmatch(atom, character, re.ASCII))
    # A class of plain characters, such as digits, offers no backslash for the model to begin an escape with.
    if not all(is_plain(_basic_plane()[start:stop]) for start, stop in runs):
        forms.append(rf"\\u({'|'.join(one for start, stop in runs for one in _hex_range(start, stop, 4))})")
    return f"({'|'.join(forms)})"


def _hex_range(start: int, stop: int, digits: int) -> Iterator[str]:
    """The numbers from `start` to before `stop`, with so many digits."""
    step, whole = 16 ** (digits - 1), ""
    for digit in range(start // step, (stop - 1) // step + 1):
        low, high = max(start - digit * step, 0), min(stop - digit * step, step)
        if high - low == step:
            whole += f"{digit:x}{digit:X}"
        else:
            yield from (f"[{digit:x}{digit:X}]{rest}" for rest in _hex_range(low, high, digits - 1))
    if whole:
        yield f"[{whole}]" + _HEX * (digits - 1)
