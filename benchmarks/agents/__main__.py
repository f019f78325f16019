"""Real coding agents against the server, unmodified, with the settings that `forerun connect` prints. For Linux.

    npm install --ignore-scripts --prefix DIR @openai/codex opencode-ai @continuedev/cli
    python benchmarks/agents DIR --model SmolLM3-Q4_K_M.gguf

Each reads a file, edits it, calls an MCP tool and views a picture. Then the server restarts, with its disk cache, and
the agent resumes. All of it runs in a network namespace that has only loopback, with a home folder of its own.
"""

import argparse
import base64
import difflib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]

import results
from mcp_server import PICTURE
from setups import AGENTS
from support.chats import FAMILIES
from support.llama_source import real_template
from support.models import write_model
from support.servers import serving
from support.tool_calls import as_hermes, as_xml

from forerun.checkpoint.files import ModelFiles
from forerun.text.tokenizer import Tokenizer

PORT = 8000
WRITERS = {"own": as_hermes, "qwen3": as_hermes, "qwen3.5": as_xml}
WISHES = "Order pears in place of apples, see how many we have, and look at the shelf.", "Read the order again."


def steered(*arguments):
    return [sys.executable, Path(__file__).with_name("steered.py"), *map(str, arguments)]


def tiny_model(folder):
    tokenizer = Tokenizer(ModelFiles(FAMILIES["smollm3"].template))
    size, end = tokenizer.core.get_vocab_size(), tokenizer.special.ids["<|im_end|>"]
    write_model(folder, vocab_size=size, eos_token_id=end, max_position_embeddings=65_536)
    (folder / "tokenizer.json").write_text(tokenizer.core.to_str(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    return folder


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def computed_again(turns):
    """The tokens of each prompt that were not cached, though the turn before had them, in runs of 8 or more."""
    again = 0
    for before, turn in pairwise(turns):
        fresh = turn["tokens"][turn["cached"] : turn["prompt"]]
        matcher = difflib.SequenceMatcher(None, before["tokens"][turn["cached"] :], fresh, autojunk=False)
        again += sum(run.size for run in matcher.get_matching_blocks() if run.size >= 8)
    return again


def session(agent, template, home, options):
    (project := home / "project").mkdir()
    (project / "order.txt").write_text("three apples\nfor Thursday\n")
    (project / "shelf.png").write_bytes(base64.b64decode(PICTURE))
    (served := home / "server").mkdir()
    flags = ["--model", options.model, "--port", PORT, "--disk-cache-gb", 20]
    if template != "own":
        (home / "template.jinja").write_text(real_template(FAMILIES[template].template))
        flags += ["--chat-template", home / "template.jinja"]
    variables, log, calls = {"HOME": str(home), "PATH": os.environ["PATH"]}, "", agent.calls(project)
    for resumes, wish in enumerate(WISHES):
        answers = [*(WRITERS[template](*call) for call in calls[: 1 if resumes else None]), "It is done."]
        thought = "<think>\nThe next step is clear from what I have seen so far.\n</think>\n\n"
        (served / "answers.json").write_text(json.dumps([thought + answer for answer in answers]))
        with serving(served, *flags, command=steered) as server:
            if not resumes:
                recipe = subprocess.check_output(steered("connect", agent.name), text=True, stderr=subprocess.DEVNULL)
                variables |= agent.configure(home, recipe)
            command = [*agent.command(options.packages / "node_modules", resumes), wish]
            done = subprocess.run(
                command, cwd=project, env=variables, input="", capture_output=True, text=True, timeout=900, check=False
            )
        log += server.log.read_text()
        (home / "log").write_text(log + done.stdout + done.stderr)
        if done.returncode or "It is done." not in done.stdout or json.loads((served / "answers.json").read_text()):
            raise SystemExit(f"{agent.name} did not finish:\n{(home / 'log').read_text()[-5000:]}")
    return figures(project, served, log)


def figures(project, served, log):
    last = json.dumps(lines_of(served / "bodies.jsonl")[-1])
    missing = [text for text in ("for Thursday", "4711 pears on shelf B", PICTURE[:11]) if text not in last]
    missing += ["the edit"] * ("three pears" not in (project / "order.txt").read_text())
    turns = lines_of(served / "turns.jsonl")
    turns = [turn for turn in turns if turn["prompt"] > turns[-1]["prompt"] / 2]  # the others are for titles
    computed = sum(turn["prompt"] - turn["cached"] for turn in turns)
    return {
        "Turns": len(turns),
        "Errors": len(re.findall(r": [45]\d\d\b[ a-z]*,|(?:cancelled|failed):", log)),
        "Tools dropped": len(set(re.findall(r"tools\.(?!format|defer_loading|strict)\w+", log))),
        "Steps that failed": ", ".join(missing) or 0,
        "First prompt": turns[0]["prompt"],
        "Prompt tokens computed": computed,
        "Of those, again": f"{computed_again(turns) / computed:.1%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("packages", type=lambda path: Path(path).resolve())
    parser.add_argument(
        "--model", help="a file or a folder of SmolLM3's (default: its tokens, and tiny random weights)"
    )
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--templates", nargs="+", choices=WRITERS, default=["own", "qwen3.5"])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs and the requests here")
    results.add_option(parser)
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        for family in "qwen3", "smollm3":  # fetched while there is a network
            real_template(FAMILIES[family].template)
        os.environ["HF_HUB_OFFLINE"] = "1"
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])

    rows = []
    # Codex refuses a home folder among the temporary files.
    with tempfile.TemporaryDirectory(dir=Path.home()) as scratch:
        options.model = options.model or tiny_model(Path(scratch, "tiny"))
        for agent in map(AGENTS.get, options.agents):
            package = json.loads((options.packages / "node_modules" / agent.package / "package.json").read_text())
            for template in options.templates:
                (home := (options.keep or Path(scratch)) / f"{agent.name}-{template}").mkdir(parents=True)
                about = {"Agent": f"{agent.name} {package['version']}", "Template": template}
                rows.append(about | session(agent, template, home, options))
                print(rows[-1], flush=True)
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
