"""What the scripted model behind the `puppet` server says in the tests of the protocols."""

from support.scripted import say

THOUGHT, TEXT, ARGUMENTS = "Let me think é.", "I will look.", {"days": 2, "city": 'Pa"ris\n'}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2, "city": "Pa\\"ris\\n"}}\n</tool_call>'
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}


def thinks(text):
    return say(f"<think>\n{THOUGHT}\n</think>\n\n{text}")


CALLS_TWICE = thinks(f"{TEXT}\n{CALL}\n{CALL}")
