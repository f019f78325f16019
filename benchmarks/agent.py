"""A coding agent's sessions over HTTP: Forerun, with and without drafting, beside llama-server.

    LLAMA_ARG_FLASH_ATTN=off python benchmarks/agent.py Q4_K_M.gguf --llama-server llama-server --modes ngram-mod

A session starts with 1,400 tokens of instructions and tools. It reads three small files, rewrites each with one name
changed, and runs their tests. Both servers use Qwen2.5's chat template, since SmolLM2's has no tools.
Each server builds on its own answers, so that it can reuse its cache. They take turns, request by request.
"""

import argparse
import colorsys
import contextlib
import fnmatch
import heapq
import inspect
import json
import re
import shlex
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from time import perf_counter

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.llama_source import templates
from support.servers import Endpoint, serving, user
from versus_llama import MODES
from versus_llama import server as llama_server

from forerun.bench.machine import cpu_name

TEMPLATE = "Qwen-Qwen2.5-7B-Instruct"  # ChatML, as SmolLM2's own is, with tools
RULES = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text()
SYSTEM = f"You are a coding agent. You read files and change them with your tools. The project's rules:\n\n{RULES}"
WISH, BY_CALL = "Rename `{old}` to `{new}` in {path}, and change nothing else.", " Write the file with write_file."
# A file's functions, a name in them, and what it is to become.
SESSIONS = [
    [
        ("colour.py", (colorsys.rgb_to_hls,), "maxc", "largest"),
        ("quoting.py", (shlex.quote, shlex.join), "split_command", "words"),
        ("names.py", (fnmatch.filter, fnmatch.fnmatchcase), "result", "found"),
    ],
    [
        ("hsv.py", (colorsys.rgb_to_hsv,), "minc", "smallest"),
        ("margins.py", (textwrap.indent,), "prefixed_lines", "indented"),
        ("heap.py", (heapq._siftdown,), "newitem", "item"),
    ],
]


def tool(name, description, *parameters):
    schema = {"type": "object", "properties": {one: {"type": "string"} for one in parameters}, "required": parameters}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("read_file", "Returns a file's content.", "path"),
    tool("write_file", "Replaces a file with new content.", "path", "content"),
    tool("run_tests", "Runs the tests of a file.", "path"),
]


def called(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call_0", "type": "function", "function": function}],
    }


def result(text):
    return {"role": "tool", "tool_call_id": "call_0", "content": text}


def turns(files):
    """Each is a kind, the messages that come before the request, and its fields. Only short ones are cut off."""
    # A model this small rewrites a file only after an example, and with its code block begun for it.
    example = [
        *user("Read pi.py."),
        called("read_file", path="pi.py"),
        result("x = 3.14\nprint(x)\n"),
        *user(WISH.format(old="x", new="pi", path="pi.py") + BY_CALL),
        called("write_file", path="pi.py", content="pi = 3.14\nprint(pi)\n"),
        result("Done."),
        {"role": "assistant", "content": "I have renamed it."},
        *user("What does pi.py print now?"),
    ]
    yield "first", example, {"max_tokens": 30}
    for at, (path, functions, old, new) in enumerate(files):
        source = "\n\n".join(map(inspect.getsource, functions))
        content = json.dumps({"path": path, "content": source}) if at % 2 == 0 else source
        reading = [*user(f"Read {path}, and say in one sentence what it does."), called("read_file", path=path)]
        yield "read", [*reading, result(content)], {"max_tokens": 40}
        wish = WISH.format(old=old, new=new, path=path)
        if at % 2 == 0:
            begun = [*user(f"{wish} Show the whole new file."), {"role": "assistant", "content": "```python\ndef"}]
            fields = {"continue_final_message": True, "add_generation_prompt": False}
            yield "rewrite", begun, {"max_tokens": 450, "extra_body": fields}
        else:
            yield (
                "rewrite",
                user(wish + BY_CALL),
                {"max_tokens": 450, "tool_choice": "required", "parallel_tool_calls": False},
            )
        testing = [*user("Run the tests, and tell me the outcome."), called("run_tests", path=path)]
        yield "test", [*testing, result("12 passed in 0.31s")], {"max_tokens": 30}


def converse(endpoint, history, added, fields, own):
    """Adds the turn to the history, and returns its figures."""
    history += added
    start = perf_counter()
    reply = endpoint.chat(
        history, tools=TOOLS, timeout=3600, **fields | {"extra_body": fields.get("extra_body", {}) | own}
    )
    seconds, message, timings = perf_counter() - start, reply.choices[0].message, reply.timings
    if history[-1]["role"] == "assistant":  # llama-server repeats what was begun
        begun = history.pop()["content"]
        message.content = begun + (message.content or "").removeprefix(begun)
    if reply.choices[0].finish_reason == "length" and message.tool_calls:  # llama-server cannot take it back
        message.content, message.tool_calls = message.tool_calls[0].function.arguments, None
    history.append(message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True))
    history += ({"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in message.tool_calls or ())
    names = "prompt_n", "prompt_ms", "predicted_n", "predicted_ms"
    return Counter({name: timings[name] for name in names}, seconds=seconds, turns=1)


def report(totals):
    for name, kinds in totals.items():
        every, rewrites = sum(kinds.values(), Counter()), kinds["rewrite"]
        outside = every["seconds"] - (every["prompt_ms"] + every["predicted_ms"]) / 1000
        print(
            f"{name}: {every['seconds']:.1f} s for {every['turns']} turns; "
            f"{every['prompt_n']} prompt tokens in {every['prompt_ms'] / 1000:.1f} s, "
            f"{every['predicted_n']} new ones in {every['predicted_ms'] / 1000:.1f} s, {outside:.1f} s for the rest; "
            f"rewriting {rewrites['predicted_n']} tokens at "
            f"{1000 * (rewrites['predicted_n'] - rewrites['turns']) / rewrites['predicted_ms']:.1f} tokens/s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--llama-server")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["ngram-mod"], help="of llama-server")
    parser.add_argument("--sessions", type=int, nargs="+", choices=range(len(SESSIONS)), default=range(len(SESSIONS)))
    parser.add_argument("--no-plain", action="store_true", help="leave out Forerun without drafting")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()

    totals = defaultdict(lambda: defaultdict(Counter))
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (template := home / "template.jinja").write_text(templates()[TEMPLATE])
        flags = "--model", options.gguf, "--threads", options.threads, "--chat-template", template, "--no-learn"
        ours = stack.enter_context(serving(home, *flags, "--api-key", "on", "--api-key", "off"))
        contenders = {"Forerun": (Endpoint(ours.port, "on"), {})}
        if not options.no_plain:
            contenders["Forerun, plain"] = Endpoint(ours.port, "off"), {"draft": False}
        for mode in options.modes if options.llama_server else ():
            command = [options.llama_server, "-m", options.gguf, "-t", options.threads, "-c", "8192", "-np", "1"]
            theirs = stack.enter_context(
                llama_server([*command, "--chat-template-file", template, *MODES[mode].split()])
            )
            contenders[f"llama-server, {mode}"] = Endpoint(theirs.port), {}

        print(cpu_name())
        for session in options.sessions:
            histories = {name: [{"role": "system", "content": f"Session {session}. {SYSTEM}"}] for name in contenders}
            for kind, added, fields in turns(SESSIONS[session]):
                for name, (endpoint, own) in contenders.items():
                    totals[name][kind] += (figures := converse(endpoint, histories[name], added, fields, own))
                    if options.verbose:
                        said = next(one for one in reversed(histories[name]) if one["role"] == "assistant")
                        print(
                            name,
                            kind,
                            {key: round(value, 1) for key, value in figures.items()},
                            str(said)[:400],
                            flush=True,
                        )
            texts = [
                re.sub(r"call_\w+", "", json.dumps(history)) for name, history in histories.items() if "Forerun" in name
            ]
            assert len(set(texts)) == 1, "drafting changed an answer"
            report(totals)


if __name__ == "__main__":
    main()
