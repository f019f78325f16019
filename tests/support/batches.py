"""The files of `forerun batch`."""

import json

from support.servers import CHAT, user


def request(custom_id, text, **fields):
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": {"messages": user(text), **fields}}


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines), "utf-8")
    return path


def results_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def answers_in(path):
    """After a check that no id is there twice."""
    results = results_in(path)
    answers = {one["custom_id"]: one["response"]["body"]["choices"][0]["message"]["content"] for one in results}
    assert len(answers) == len(results)
    return answers
