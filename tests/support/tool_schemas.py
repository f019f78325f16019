"""Seeded random schemas of tools, as pydantic, zod and MCP servers write them. Each comes with valid arguments."""

STYLES = "pydantic", "zod", "mcp"
_NAMES = ["path", "query", "type", "description", "required", "properties", "items", "name", "id", "-n", "max_count"]
_NAMES += ["filePath", "file.name", "größe", "enum", "default", "old string", "nullable", "arguments", "$filter"]
_TEXTS = ["", "a", " two words ", "12", "true", "null", "é中🙂", 'say "hi"', "it's", "C:\\tmp\\new", "a\nb\n", "\n\tx"]
_TEXTS += ["<b>bold</b>", "if a < b && c:\n  <div>\n", '{"k": [1]}', "a, b: {c}", "x" * 300, "</ok>\n</ok>"]
_NOT_JSON = [text for text in _TEXTS if text not in ("12", "true", "null", '{"k": [1]}')]
_FORMATS = {
    "date-time": "2026-01-02T03:04:05Z",
    "uri": "https://example.com/a?b=c",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "email": "a@example.com",
    "path": "/a b",
}
_PATTERNS = {
    r"^\d{4}-\d{2}$": "2026-01",
    r"^(?!\.)[\w.]+$": "a.b",
    "^[A-Z]+-[0-9]+$": "AB-12",
    "^a|b$": "ax",
    "[a-f]": "x a y",
    r"^[^/\s]+/[^/\s]+$": "owner/répo",
}


class _Maker:
    """Each method gives a schema and a value."""

    def __init__(self, rng, style):
        self.rng, self.style, self.definitions = rng, style, {}

    def node(self, depth):
        makers = [self.text, self.text, self.number, self.listed, self.loose]
        makers += [self.record, self.record, self.array, self.optional, self.union, self.named, self.odd] * (depth > 0)
        schema, value = self.rng.choice(makers)(depth - 1)
        notes = {"title": "A Title"} if self.style == "pydantic" else {}
        notes |= self.rng.choice([{}, {}, {"description": 'What it "is".\nMore.'}, {"default": value}])
        return schema | notes, value

    def text(self, depth):
        keyword, values = self.rng.choice([("format", _FORMATS), ("pattern", _PATTERNS), *[(None, None)] * 3])
        if keyword:
            given, value = self.rng.choice(list(values.items()))
            return {"type": "string", keyword: given}, value
        value = self.rng.choice(_TEXTS)
        bounds = [{}, {}, {"maxLength": len(value) + self.rng.choice([0, 50, 10_000])}, {"minLength": len(value)}]
        return {"type": "string"} | self.rng.choice(bounds), value

    def number(self, depth):
        safe = 2**53 - 1
        return self.rng.choice(
            [
                ({"type": "integer", "minimum": -safe, "maximum": safe}, self.rng.choice([-safe, 0, 7])),
                ({"type": "integer", "exclusiveMinimum": 0, "multipleOf": 5}, 15),
                ({"type": "integer", "format": "int64"}, -3),
                ({"type": "number", "minimum": 0, "maximum": 1}, self.rng.choice([0, 1.0, 0.25, 1e-07])),
                ({"type": "number"}, self.rng.choice([-2, 3.5, 1e30])),
                ({"type": "boolean"}, self.rng.random() < 0.5),
            ]
        )

    def listed(self, depth):
        values = self.rng.choice([["low", "lower", "high"], [90, 180], ["a b", "é", "<x>"], ["auto", 3, None], [True]])
        kind = {"type": "string"} if all(isinstance(one, str) for one in values) else {}
        value = self.rng.choice(values)
        return kind | self.rng.choice([{"enum": values}, {"enum": values}, {"const": value}]), value

    def loose(self, depth):
        anything = {"k": [1, {"deep": None}], "two words": "v"}
        return self.rng.choice(
            [
                ({}, self.rng.choice([anything, "text", 5, [True]])),
                ({"type": "object"}, anything),
                ({"type": "object", "properties": {}}, anything),
                ({"type": "object", "additionalProperties": {"type": "string"}}, {"X-Key": "v"}),
                ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}}, anything),
                ({"type": "object", "patternProperties": {"^x_": {"type": "integer"}}}, {"x_a": 1}),
                ({"type": "array"}, [1, "a", {"b": 2}]),
            ]
        )

    def record(self, depth, least=1):
        members = {name: self.node(depth) for name in self.rng.sample(_NAMES, self.rng.randint(least, 4))}
        required = [name for name in members if self.rng.random() < 0.5]
        given = [name for name in members if name in required or self.rng.random() < 0.7]
        self.rng.shuffle(given)
        schema = {"type": "object", "properties": {name: one for name, (one, _) in members.items()}}
        schema |= {"required": required} if required or self.style == "mcp" else {}
        schema |= {"additionalProperties": False} if self.style == "zod" else {}
        return schema, {name: members[name][1] for name in given}

    def array(self, depth):
        (first, value), (second, other) = self.node(depth), self.node(depth)
        if self.rng.random() < 0.2:
            key = "prefixItems" if self.style == "pydantic" else "items"
            return {"type": "array", key: [first, second], "minItems": 2, "maxItems": 2}, [value, other]
        count = self.rng.randrange(3)
        bounds = [{}, {"minItems": count}, {"maxItems": count + self.rng.choice([0, 1000])}, {"uniqueItems": count < 2}]
        return {"type": "array", "items": first} | self.rng.choice(bounds), [value] * count

    def optional(self, depth):
        schema, value = self.node(depth)
        value = self.rng.choice([None, "a" if value == "null" else value])
        schema = {"type": "string"} if value == "a" else schema
        if self.style == "mcp" and "type" in schema and not schema.keys() & {"enum", "const"}:
            return schema | {"nullable": True}, value
        if self.style == "zod" and isinstance(schema.get("type"), str) and not schema.keys() & {"enum", "const"}:
            return schema | {"type": [schema["type"], "null"]}, value
        return {"anyOf": [schema, {"type": "null"}]}, value

    def union(self, depth):
        if self.rng.random() < 0.5:  # where strings have no quotes, one that reads as another type is that
            choices = [({"type": "string"}, self.rng.choice(_NOT_JSON)), self.number(depth), self.record(depth)]
            return {"anyOf": [schema for schema, _ in choices]}, self.rng.choice(choices)[1]
        choices = [self.record(depth) for _ in range(2)]
        for at, (schema, value) in enumerate(choices):
            schema["properties"]["kind"], value["kind"] = {"const": f"k{at}", "type": "string"}, f"k{at}"
            schema["required"] = [*schema.get("required", ()), "kind"]
        union = {"oneOf": [self.referring(schema) for schema, _ in choices]}
        union |= {"discriminator": {"propertyName": "kind"}} if self.style == "pydantic" else {}
        return union, self.rng.choice(choices)[1]

    @property
    def place(self):
        return "$defs" if self.style == "pydantic" else "definitions"

    def referring(self, schema):
        self.definitions[name := f"Part{len(self.definitions)}"] = schema
        return {"$ref": f"#/{self.place}/{name}"}

    def named(self, depth):
        schema, value = self.record(depth)
        reference = self.referring(schema)
        if self.rng.random() < 0.3:
            schema["properties"]["children"] = {"type": "array", "items": reference}
            value = value | {"children": [value]}
        return self.rng.choice([reference, {"allOf": [reference]}]), value

    def odd(self, depth):
        one, two = ({"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")
        both = {"type": "object", "properties": one["properties"] | two["properties"]}
        return self.rng.choice(
            [
                ({"allOf": [one, two]}, {"b": 2, "a": 1}),
                (both | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 2}),
                (one | {"if": {"required": ["a"]}, "then": two}, {"b": 2, "a": 1}),
                (both | {"minProperties": 1, "not": {"required": ["c"]}}, {"b": 2, "a": 1}),
                ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1),
                ({"type": "string", "required": True, "enum": []}, "a"),
                ({"type": "STRING"}, "a"),
                ({"type": "int"}, 4),
                ({"$ref": "#/components/schemas/Lost"}, {"a": 1}),
                ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a"),
            ]
        )


def random_tool(rng, style):
    maker = _Maker(rng, style)
    schema, arguments = maker.record(rng.choice([1, 2, 2, 3]), least=0)
    if (shape := rng.random()) < 0.1:
        schema = maker.referring(schema)
    elif shape < 0.2 and style != "zod":
        schema = {"allOf": [schema, {"type": "object", "properties": {"more": {"type": "string"}}}]}
        arguments["more"] = "m"
    schema |= {maker.place: maker.definitions} if maker.definitions else {}
    return schema | ({"$schema": "http://json-schema.org/draft-07/schema#"} if style == "zod" else {}), arguments
