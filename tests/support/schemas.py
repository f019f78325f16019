"""JSON schemas: seeded random ones, and those that once harmed a server."""

_STRINGS = ["", "a", "<s>", "</s>", "<|im_end|>", "<filename>", "<think>", "é中🙂", '"\\\n', "%json", "\x1b[2J"]


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def random_schema(rng, depth=3):
    """Its values are all short, so that any answer ends."""
    kind = rng.randrange(9 if depth else 5)
    inner = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))] if kind >= 5 else []
    names = rng.sample(_STRINGS, len(inner))
    low = rng.randint(-50, 50)
    return [
        {"const": rng.choice([*_STRINGS, 1, None, [True]])},
        {"enum": rng.sample(_STRINGS, 3)},
        {"type": "integer", "minimum": low, "maximum": low + rng.randrange(99)},
        {"type": "string", "maxLength": rng.randrange(5)},
        {"type": "string", "pattern": "^(<s>|[a-c]{1,3})$"},
        {"anyOf": inner},
        {"type": "array", "items": inner[0] if inner else {}, "minItems": rng.randrange(2), "maxItems": 2},
        *2
        * [
            {
                "type": "object",
                "properties": dict(zip(names, inner, strict=True)),
                "required": names[: rng.randrange(3)],
                "additionalProperties": False,
            }
        ],
    ][kind]


def chain(length, link=lambda ref: {"type": "object", "properties": {"next": ref}}, anchors=False):
    """Definitions that each refer to the next, by a JSON pointer or by an anchor."""
    refs = [{"$ref": f"#d{at}" if anchors else f"#/$defs/d{at}"} for at in range(length + 1)]
    bodies = [*map(link, refs[1:]), {"type": "null"}]
    named = {f"d{at}": body | ({"$anchor": f"d{at}"} if anchors else {}) for at, body in enumerate(bodies)}
    return refs[0] | {"$defs": named}


def doubling(times):
    """Written out, it would have 2 ** times branches."""
    choices = [[{"properties": {f"p{at}": {"const": value}}} for value in (0, 1)] for at in range(times)]
    return {"type": "object", "allOf": [{"anyOf": choice} for choice in choices]}


LONG_CONST = {"const": "river apple why " * 3750}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
SLOW_TO_COMPILE = {"type": "object", "patternProperties": {f"^p{at}x": {} for at in range(3000)}}
