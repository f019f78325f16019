"""Tool calls as each family's models write them."""

import json


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_gemma(one)}" for name, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def as_xml(name, arguments):
    values = {key: one if isinstance(one, str) else as_json(one) for key, one in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{one}\n</parameter>\n" for key, one in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def as_python(name, arguments):
    listed = (f"{key}={one if isinstance(one, bool) else as_json(one)}" for key, one in arguments.items())
    return f"<|tool_call_start|>[{name}({', '.join(listed)})]<|tool_call_end|>"


def as_minicpm(name, arguments):
    values = {key: one if isinstance(one, str) else as_json(one) for key, one in arguments.items()}
    values |= {key: f"<![CDATA[{one}]]>" for key, one in arguments.items() if isinstance(one, str) and "<" in one}
    parameters = "".join(f'<param name="{key}">{one}</param>' for key, one in values.items())
    return f'<function name="{name}">{parameters}</function>'


def as_hermes(name, arguments):
    return f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>"


WRITERS = {
    "qwen2.5": as_hermes,
    "gemma2": as_hermes,
    "smollm3": as_hermes,
    "granite4": as_hermes,
    "qwen3-coder": as_xml,
    "lfm2": as_python,
    "minicpm5": as_minicpm,
    "llama3": lambda name, arguments: as_json({"name": name, "parameters": arguments}),
    "nemo": lambda name, arguments: f"[TOOL_CALLS][{as_json({'name': name, 'arguments': arguments})}]",
    "mistral-small": lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{as_json(arguments)}",
    "ministral": lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}",
    "gpt-oss": lambda name, arguments: (
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{as_json(arguments)}"
    ),
    "gemma4": lambda name, arguments: f"<|tool_call>call:{name}{as_gemma(arguments)}<tool_call|>",
}
FORMS = [family for family in WRITERS if family not in ("smollm3", "granite4")]  # each once, and the taught one
