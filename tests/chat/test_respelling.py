"""Copying a file that the prompt spells otherwise than the answer does."""

import inspect
import json
import textwrap

import pytest
from support.chats import Chat, request_of, tool, write_family
from support.scripted import say
from support.servers import user

from forerun.core.tree import Source
from forerun.runtime.job import JobMaker

FILE = inspect.getsource(textwrap.indent)
CALL = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': {'text': FILE}})}\n</tool_call>"
NUMBERED = "".join(f"{number:4}\t{line}" for number, line in enumerate(FILE.splitlines(keepends=True), 1))


@pytest.mark.parametrize(
    ("result", "script"),
    [(json.dumps({"text": FILE}), FILE), (FILE, CALL), (NUMBERED, FILE)],
    ids=["in", "out", "numbered"],
)
def test_it_takes_fewer_steps_for_the_same_tokens(tmp_path, result, script):
    folder, outputs = write_family(tmp_path, "qwen2.5"), []
    messages = [*user(say(script)), {"role": "tool", "content": result}]
    request = request_of(messages, tools=[tool("write", properties={"text": {"type": "string"}})], max_tokens=900)
    for respelled in True, False:
        chat = Chat(folder, drafter="auto", tree_nodes=32)
        [job] = JobMaker(chat.model).jobs(request)
        job.request.respellings = job.request.respellings if respelled else ()
        *_, end = chat.runner.events([job])
        assert (end.output.finish_reason, Source.PREDICTED in end.sources) == ("stop", False)
        outputs.append(end.output)
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].stats.steps < 0.8 * outputs[1].stats.steps
