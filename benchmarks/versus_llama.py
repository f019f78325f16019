"""Forerun beside any llama-server, and OpenVINO GenAI, prompt about, on the same threads. See docs/benchmarks.md."""

import argparse
import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from pathlib import Path

import openvino_peer
import results

from forerun.bench import machine, plot
from forerun.bench.race import Contender, batches, race
from forerun.bench.report import rows_of, table_of
from forerun.chat.request import ChatRequest
from forerun.config import DEFAULT_MODEL, EngineConfig, GenerationConfig, LoadConfig
from forerun.prompts import read_prompts
from forerun.runtime.build import Builder
from forerun.runtime.model import Model

MODES = {
    "plain": "",
    "ngram-short": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "ngram-simple": "--spec-type ngram-simple",
    "ngram-mod": "--spec-type ngram-mod",
    "ngram-cache": "--spec-type ngram-cache",
    "draft-short": "--spec-type draft-simple --spec-draft-n-max 2",
    "draft": "--spec-type draft-simple",
    "draft-sure": "--spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0.6",
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(command, log=subprocess.DEVNULL):
    """Starts llama-server on loopback, and yields a function that posts to it, and has its `port`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return json.load(DIRECT.open(request))

    post.port = port
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    post("/tokenize", content="ready?")
                    break
                time.sleep(0.3)
            yield post
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "llama_server", "gguf", "prompts":
        parser.add_argument(name)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quant")
    parser.add_argument(
        "--backend", default="native", help="llama runs the GGUF file on the library of LLAMA_CPP_LIB_PATH"
    )
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--context", default="8192", help="tokens; each mode's server holds a cache of so many")
    parser.add_argument("--drafters", default="auto")
    parser.add_argument("--draft-model", help="a GGUF file, for both programs")
    parser.add_argument("--modes", nargs="*", choices=list(MODES)[1:], help="beside plain; default: all that can run")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="with openvino-genai; its model")
    parser.add_argument("--openvino-modes", nargs="+", choices=openvino_peer.MODES, default=list(openvino_peer.MODES))
    parser.add_argument("--plot", type=Path, help="a PNG of Forerun's side")
    results.add_option(parser)
    options = parser.parse_args()
    flags = {mode: flags.split() for mode, flags in MODES.items() if not mode.startswith("draft")}
    configs = {name: EngineConfig(drafter=name) for name in ["none", *options.drafters.split(",")]}
    if draft := options.draft_model:
        flags |= {mode: [*MODES[mode].split(), "--model-draft", draft] for mode in MODES if mode not in flags}
        configs["auto+draft"] = EngineConfig(draft_model=draft)
    if not set(options.modes or ()) <= set(flags):
        parser.error("the draft modes need --draft-model")

    name = options.gguf if options.backend == "llama" else options.model
    model = Model(LoadConfig(model=name, quant=options.quant, backend=options.backend))
    about = machine.describe(model.backend)
    contenders = {name: Contender(Builder(config), model) for name, config in configs.items()}
    totals = defaultdict(Counter)
    with contextlib.ExitStack() as stack:
        slots = stack.enter_context(tempfile.TemporaryDirectory())
        command = [options.llama_server, "-m", options.gguf, "-t", str(about["threads"])]
        command += ["-c", options.context, "-np", "1"]
        servers = {
            mode: stack.enter_context(server([*command, "--slot-save-path", slots, *flags[mode]]))
            for mode in (["plain", *options.modes] if options.modes is not None else flags)
        }
        pipelines = {
            mode: stack.enter_context(openvino_peer.openvino_peer(*options.openvino, about["threads"], mode))
            for mode in (options.openvino_modes if options.openvino else ())
        }
        for batch in batches(read_prompts(Path(options.prompts)), options.per_task, 1):
            for mode, post in servers.items():
                # Only the plain server processes the prompt; the others take its cache, which halves the run.
                # That cache would leave a draft model without the prompt.
                if mode.startswith("ngram"):
                    post("/slots/0?action=restore", filename="prompt")
                reply = post("/v1/chat/completions", messages=batch[0].messages(), temperature=0, max_tokens=128)
                if mode == "plain":
                    post("/slots/0?action=save", filename="prompt")
                    plain = reply["choices"]
                    race(model, contenders, batch, False, GenerationConfig(max_tokens=128))
                totals[f"llama.cpp, {mode}"].update(reply["timings"], answers=1, equal=reply["choices"] == plain)
            answers = []
            for mode, answer in pipelines.items():
                tokens, timings = answer(model.encode(ChatRequest(batch[0].messages())), 128)
                answers.append(tokens)
                totals[f"OpenVINO, {mode}"].update(timings, answers=1, equal=tokens == answers[0])

    rows = rows_of({name: contender.tallies for name, contender in contenders.items()})
    print(about, table_of(rows), sep="\n")
    figures = [
        (
            f"Forerun, {row['drafter'].replace('none', 'plain')}",
            *(row[key] for key in ("tokens_per_second", "prompt_tokens_per_second", "equal", "prompts")),
        )
        for row in reversed(rows[-len(contenders) :])
    ]
    for peer, total in totals.items():
        speed = 1000 * (total["predicted_n"] - total["answers"]) / total["predicted_ms"]
        prompts = None if "ngram" in peer else 1000 * total["prompt_n"] / total["prompt_ms"]
        figures.append((peer, speed, prompts, total["equal"], total["answers"]))
    results.report(
        options.save,
        [
            {
                "": name,
                "Tokens/s": f"{speed:.1f}",
                "Prompts, tokens/s": round(prompts) if prompts else "",
                "Answers equal to its own plain decoding": "" if name.endswith("plain") else f"{equal} of {count}",
            }
            for name, speed, prompts, equal, count in figures
        ],
    )
    if options.plot:
        report = {"model": model.name, "quant": about["quant"], "machine": about, "results": rows}
        options.plot.write_bytes(plot.draw(report | {"step_seconds": machine.step_seconds(model.backend)}, "png"))


if __name__ == "__main__":
    main()
