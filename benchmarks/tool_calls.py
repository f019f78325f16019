"""Forty requests that need a tool, answered greedily with the grammar and without it. The prompts are the same.

A call is right if it names the expected tool, meets its schema, and holds the expected words. Without the grammar, it
is read by a parser of this file's own. The model must write Hermes' form, as SmolLM3 does.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import jsonschema
import results
from support.chats import request_of
from support.models import load
from support.runners import runner_for
from support.servers import user

from forerun.runtime.job import JobMaker

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer", "minimum": 1}, {"type": "boolean"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def listed(items):
    return {"type": "array", "items": items}


# Each tool's description and schema, and requests for it with a word that the arguments must hold.
TOOLS = {
    "read_file": ("Reads a file.", record("path", path=TEXT, offset=WHOLE, limit=WHOLE), {
        "Show me src/main.rs.": "src/main.rs",
        "Read 20 lines of server.log, from line 400 on.": "400",
        "What is in the file 'Über uns.txt'?": "Über uns",
        "Open C:\\Users\\ann\\notes.md.": "notes.md",
        "I need the first 5 lines of data/prices.csv.": "prices.csv",
    }),
    "write_file": ("Writes a file.", record("path", "content", path=TEXT, content=TEXT | {"maxLength": 100_000}), {
        "Write a Python hello world to hello.py.": "print",
        "Create index.html with a heading that says Welcome.": "Welcome",
        'Save the JSON {"debug": true} as config.json.': "debug",
        "Make a .gitignore with two lines, for build/ and *.pyc.": "*.pyc",
        "Put the sentence 'Ça va très bien' into salut.txt.": "très",
    }),
    "edit_file": ("Replaces text in a file.", record(
        "path", "edits", path=TEXT, edits=listed({"$ref": "#/$defs/Edit"})
    ) | {"$defs": {"Edit": record("old", "new", old=TEXT, new=TEXT, everywhere=FLAG)}}, {
        "In app.py, replace colour with color everywhere.": "colour",
        "Change 'port = 80' to 'port = 8080' in nginx.toml.": "8080",
        "In a.js, replace var with let, and == with ===.": "===",
        "Fix the typo 'recieve' in README.md.": "receive",
        'In greet.c, change "hi" to "hello".': "hello",
    }),
    "run": ("Runs a shell command.", record(
        "command", command=TEXT, seconds={"anyOf": [WHOLE, {"type": "null"}], "default": None},
        environment={"type": "object", "additionalProperties": TEXT},
    ), {
        "Run the tests with pytest.": "pytest",
        "Run make, and give up after 90 seconds.": "90",
        "Run npm start with NODE_ENV set to production.": "production",
        "Use the shell to count the lines of all .py files.": "wc",
        "Commit everything with git, with the message \"Don't panic\".": "panic",
    }),
    "search": ("Searches the files for a regular expression.", record(
        "pattern", pattern=TEXT, glob=TEXT, mode={"enum": ["content", "files", "count"]}, ignore_case=FLAG
    ), {
        "Search the code for TODO.": "TODO",
        "Which .go files mention context.Background?": "Background",
        "Count the matches of 'error', in any letter case.": "count",
        "Search for lines that hold a number of four digits.": "4",
        "Search for where parse_args is defined.": "parse_args",
    }),
    "add_event": ("Adds an event to the calendar.", {"allOf": [
        record("title", "start", title=TEXT, start=TEXT | {"format": "date-time"}),
        record(minutes=WHOLE, guests=listed(TEXT | {"format": "email"})),
    ]}, {
        "Put the dentist in my calendar on 3 March 2027 at 9:30.": "2027-03-03",
        "Book a review of 45 minutes on 2027-01-12 at 14:00 with bo@example.com.": "bo@example.com",
        "Add 'Release party' on 1 June 2027 at 6 pm.": "Release party",
        "Schedule two hours of planning on 8 February 2027, from 10:00.": "120",
        "Add lunch on 2027-04-05 at noon with a@example.com and b@example.com.": "b@example.com",
    }),
    "convert": ("Converts a temperature.", record(
        "value", "source", "target", value={"type": "number"}, source={"enum": ["C", "F", "K"]},
        target={"enum": ["C", "F", "K"]},
    ), {
        "Convert 98.6 F to Celsius.": "98.6",
        "Use the converter: -40 Celsius in Fahrenheit.": "-40",
        "Convert 0.5 kelvin to Celsius.": "0.5",
        "Convert 1500 degrees Celsius to kelvin.": "1500",
        "Convert 451 Fahrenheit to kelvin.": "451",
    }),
    "find_records": ("Finds records in a table of the database.", record(
        "table", table=TEXT, where={"type": "object", "properties": {}, "description": "Columns and their values"},
        limit=WHOLE,
    ), {
        "Find the users whose city is Oslo.": "Oslo",
        "Get 3 orders with the status open from the database.": "open",
        "Look up the product with the id 77 in the database.": "77",
        "List ten records of the table invoices.": "invoices",
        "Which records of the table staff have the role admin and are active?": "admin",
    }),
}  # fmt: skip
OFFERED = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
    for name, (description, schema, _) in TOOLS.items()
]


def calls_in(text):
    """None for one that is no JSON."""
    for found in re.findall(r"<tool_call>(.*?)(?:</tool_call>|\Z)", text.rpartition("</think>")[2], re.DOTALL):
        try:
            yield json.loads(found)["name"], json.loads(found)["arguments"]
        except (ValueError, KeyError, TypeError):
            yield None


def is_valid(call):
    return bool(call and call[0] in TOOLS and jsonschema.Draft202012Validator(TOOLS[call[0]][1]).is_valid(call[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    results.add_option(parser)
    options = parser.parse_args()
    model = load(options.model)
    runner, counts, right = runner_for(model, learn=False), {True: Counter(), False: Counter()}, {}
    for name, (_, _, requests) in TOOLS.items():
        for question, word in requests.items():
            request = request_of(user(question), tools=OFFERED, think=False, max_tokens=300)
            for held, count in counts.items():
                jobs = JobMaker(model).jobs(model.renderer.render(request, with_grammars=held))
                *_, end = runner.events(jobs)
                text = model.tokenizer.core.decode(end.output.token_ids[:-1], False)
                calls = [(one.name, json.loads(one.arguments)) for one in end.tool_calls] if held else [*calls_in(text)]
                is_right = calls and all(map(is_valid, calls)) and calls[0][0] == name
                right[held] = calls if is_right and word in json.dumps(calls, ensure_ascii=False) else None
                count.update(
                    Requests=1, Calls=len(calls), Valid=sum(map(is_valid, calls)), Right=int(bool(right[held]))
                )
                if not right[held]:
                    print(f"{'With' if held else 'Without'}: {question} {text[:300]!r}", flush=True)
            counts[True]["Right ones lost or changed"] += bool(right[False]) and right[False] != right[True]
    results.report(options.save, [{"Grammar": "with" if held else "without", **counts[held]} for held in (False, True)])


if __name__ == "__main__":
    main()
