"""`forerun serve` beside llama-server under load, through the openai client. docs/benchmarks.md shows how to run it."""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from time import perf_counter, sleep

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import results
from support.servers import CHAT, Endpoint, serving, until, user
from support.traffic import ABANDONED, STRESS, abandon, one_request
from versus_llama import server as llama_server

from forerun import LLM
from forerun.bench.machine import cpu_name
from forerun.config import DEFAULT_MODEL
from forerun.prompts import read_prompts

MAX_TOKENS = 128


def streamed(server, messages, **fields):
    """The text, its tokens, and the seconds to the first of them."""
    start, first, text = perf_counter(), None, ""
    fields = {"max_tokens": MAX_TOKENS, "stream": True, "stream_options": {"include_usage": True}} | fields
    for chunk in server.chat(messages, timeout=3600, **fields):
        if chunk.choices and chunk.choices[0].delta.content:
            first, text = first or perf_counter() - start, text + chunk.choices[0].delta.content
    return text, chunk.usage.completion_tokens, first


def load(options, prompts, home):
    """Each contender answers the same prompts, which are new to it. Every fourth one is sampled, with a seed."""
    keys = [word for key in ("on", "off") for word in ("--api-key", key)]  # so neither reuses the other's cache
    alone, rows = [], []
    for clients in options.clients:
        slots = ["-np", str(clients), "-c", str(2304 * clients), "-t", str(options.threads)]
        with (
            serving(home, *model_options(options), "--no-learn", "--max-batch", clients, *keys) as ours,
            llama_server([options.llama_server, "-m", options.gguf, *slots])
            if options.gguf
            else nullcontext() as theirs,
        ):
            contenders = {
                "Forerun": (Endpoint(ours.port, "on"), {}),
                "drafting off": (Endpoint(ours.port, "off"), {"draft": False}),
            }
            if theirs:
                contenders["llama-server"] = Endpoint(theirs.port), {"top_k": 0, "top_p": 1, "min_p": 0}
            seconds, answers = Counter(), {name: [] for name in contenders}

            def ask(name, number, contenders=contenders):
                server, extra = contenders[name]
                sampling = {"temperature": 0.7, "seed": number} if number % 4 == 3 else {}
                return streamed(server, prompts[number].messages(), extra_body=extra, **sampling)

            for server, _ in contenders.values():
                streamed(server, "Hello!", max_tokens=8)
            # Turns are as short as the number of clients allows, since the machine's speed drifts.
            turn = 1 if clients == 1 else clients * (2 if clients < 8 else 1)
            for first in range(0, options.requests, turn):
                for name in list(contenders)[:: -1 if first // turn % 2 else 1]:
                    start = perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        answers[name] += pool.map(ask, [name] * turn, range(first, first + turn))
                    seconds[name] += perf_counter() - start
            rows.append({"Clients": clients, "Requests": len(answers["Forerun"])})
            for name, own in answers.items():
                speed = sum(count for _, count, _ in own) / seconds[name]
                wait = statistics.median(first for *_, first in own)
                rows[-1][f"{name}, tokens/s"] = f"{speed:.1f}"
                print(f"{clients} clients, {name}: {speed:.2f} tokens/s; median first token {wait:.1f} s")
            texts = {name: [text for text, *_ in own] for name, own in answers.items()}
            alone = texts["drafting off"] if clients == 1 else alone
            for name, other in ("drafting off", texts["drafting off"]), ("the same alone", alone):
                equal = list(map(str.__eq__, texts["Forerun"], other))
                print(f"  answers equal to {name}: {sum(equal)} of {len(equal)}", flush=True)
    results.report(options.save, rows)


def http_cost(options, prompts, home):
    """Both start from the same table, and make the same tokens."""
    llm = LLM(options.model, threads=options.threads, learn=False, progress=False)
    with serving(home, *model_options(options), "--no-learn") as server:
        ways = {
            "HTTP": lambda messages: streamed(server, messages)[0],
            "Python": lambda messages: llm.generate(messages, MAX_TOKENS).text,
        }
        seconds = Counter()
        for number, prompt in enumerate(prompt for prompt in prompts[: 4 * options.requests] if len(prompt.text) < 600):
            for name in list(ways)[:: -1 if number % 2 else 1]:
                start = perf_counter()
                ways[name](prompt.messages())
                seconds[name] += (perf_counter() - start) * (number > 0)
        print(f"HTTP's cost, {number} prompts: {seconds['HTTP'] / seconds['Python'] - 1:.1%}")


def second_turn(options, prompts, home):
    with serving(home, *model_options(options)) as server:
        streamed(server, "Hello!", max_tokens=8)
        messages = user(" ".join(prompt.text for prompt in prompts if len(prompt.text) > 2500)[:6600])
        text, _, first = streamed(server, messages)
        tokens = server.metric("forerun_tokens_total", kind="prompt")
        *_, second = streamed(
            server, [*messages, {"role": "assistant", "content": text}, *user("Say it more briefly.")]
        )
        print(f"First token after some {tokens:.0f} tokens: {first:.2f} s; in the second turn {second:.2f} s")


def soak(options, prompts, home):
    """Sixty keys, of which eight send nine requests in ten."""
    keys = [word for key in range(60) for word in ("--api-key", key)]
    with serving(home, *model_options(options), "--cache-gb", 0.25, *keys, key="0") as server:
        tenants, outcomes = [Endpoint(server.port, str(key)) for key in range(60)], Counter()

        def send(number):
            key = random.Random(-number).randrange(60 if number % 10 == 7 else 8)
            return one_request(tenants[key], number, 24, stress=True)

        for first in range(0, 10_000, 1000):
            with ThreadPoolExecutor(12) as pool:
                outcomes.update(pool.map(send, range(first, first + 1000)))
            until(lambda: server.idle)
            memory, files = server.metric("process_resident_memory_bytes"), server.metric("process_open_fds")
            print(f"{first + 1000} requests: {memory / 1e6:.0f} MB, {files:.0f} open files, idle", flush=True)
        print(dict(outcomes), f"{server.metric('forerun_answers_total', outcome='failed'):.0f} answers failed")
        print(server.log.read_text().count("Traceback"), "tracebacks in the log")


def neighbours(options, prompts, home):
    """What each stress input does to another client's stream."""
    rng, short = random.Random(0), {"messages": user("hi"), "max_tokens": 24}
    long = " ".join(prompt.text for prompt in prompts if len(prompt.text) > 2500)[:33_000]
    with serving(home, *model_options(options), "--no-learn") as server, ThreadPoolExecutor(20) as pool:
        bodies = {name: json.dumps(short | make(rng)).encode() for name, make in STRESS.items()}
        bodies["a prompt of some 7,500 tokens"] = json.dumps(short | {"messages": user(long), "max_tokens": 1}).encode()
        actions = {"nothing": partial(sleep, 5)} | {
            name: partial(server.ask, CHAT, one) for name, one in bodies.items()
        }
        for name, make in ABANDONED.items():
            leave = partial(abandon, server, json.dumps(short | make(rng)).encode())
            actions[f"60 that leave, with {name}"] = lambda leave=leave: list(pool.map(leave, [0.5] * 60))
        for number, (name, action) in enumerate(actions.items()):
            story = {"messages": user(f"Write a long story about {number + 2} rivers."), "temperature": 0.7, "seed": 0}
            with closing(server.send(CHAT, story | {"stream": True, "ignore_eos": True})) as connection:
                arrivals = (perf_counter() for line in connection.getresponse() if line.strip())
                before = list(islice(arrivals, 150))[20:]
                acting, during = pool.submit(action), before[-1:]
                while not acting.done() or len(during) < 10:
                    during.append(next(arrivals))
            speeds = [(len(times) - 1) / (times[-1] - times[0]) for times in (before, during)]
            gaps = [1000 * max(later - earlier for earlier, later in pairwise(times)) for times in (before, during)]
            print(
                f"{name}, for {during[-1] - during[0]:.1f} s: {speeds[1]:.0f} tokens/s against {speeds[0]:.0f} before; "
                f"longest wait {gaps[1]:.0f} ms against {gaps[0]:.0f}",
                flush=True,
            )
            acting.result()


def model_options(options):
    return "--model", options.model, "--threads", options.threads


def main():
    parts = {part.__name__: part for part in (load, http_cost, second_turn, soak, neighbours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--llama-server", help="with --gguf, for `load`")
    parser.add_argument("--gguf")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--requests", type=int, default=12, help="at least, for each number of clients")
    results.add_option(parser)
    options = parser.parse_args()
    by_task = {}
    for prompt in read_prompts(options.prompts):
        by_task.setdefault(prompt.task, []).append(prompt)
    for prompts in by_task.values():
        random.Random(0).shuffle(prompts)
    print(cpu_name())
    with tempfile.TemporaryDirectory() as home:
        parts[options.part](
            options, [prompt for row in zip(*by_task.values(), strict=False) for prompt in row], Path(home)
        )


if __name__ == "__main__":
    main()
