"""What a block drafter costs, and would gain, from files of random weights in the published shapes.

Every pass is real. The answer is a random script, which neither the table nor copying can guess. The drafter's first
choice is made right at a published rate. So the speed-ups are SIMULATED. See docs/benchmarks.md.
"""

import argparse
import contextlib
import statistics
import time
from collections import Counter

import numpy as np
import results
from versus_llama import server

from forerun.bench import machine
from forerun.bench.race import Contender, race_request
from forerun.bench.report import rows_of, table_of
from forerun.chat.request import GenerationRequest
from forerun.config import EngineConfig, LoadConfig
from forerun.core.protocols import Feed, Pass
from forerun.core.request import Request
from forerun.core.sampling import Sampler
from forerun.core.tree import Tree
from forerun.drafting.network import Query
from forerun.drafting.networks.block import BlockNetwork
from forerun.heads.files import read_heads
from forerun.runtime.build import Builder
from forerun.runtime.model import Model
from forerun.runtime.networks import load_network

DRAFTS = 7
PUBLISHED = 3.64, 5.38  # tokens a step of DSpark on Qwen3-4B: on MT-Bench, and on HumanEval
WORDS = range(1000, 57_000)  # an eighth of them lie past the common ones, and fill the shortlist's ring


def rate_for(tokens_per_step):
    """The chance of a draft after right ones. In DSpark's paper it hardly changes from position to position."""
    roots = np.roots([*[1] * DRAFTS, 1 - tokens_per_step])
    return float(roots[np.isreal(roots)].real.max())


def timed(function, seconds, name):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    return call


class Steps:
    """Seven drafts in a chain and their verification, as llama.cpp makes them. Three are kept each time."""

    def __init__(self, model, drafter, prompt):
        self.backend, self.seconds = model.backend, Counter()
        self.network = network = load_network(model.backend, read_heads(drafter), False)
        parts = {"add_context": "context", "forward": "block", "score": "output layer", "rank": "Markov head"}
        for method, name in parts.items():
            setattr(network._drafter, method, timed(getattr(network._drafter, method), self.seconds, name))
        self.request = Request(prompt, None, max_context=self.backend.max_context)
        self.cache, self.needs = self.backend.open(), network.needs([self.request])

    def prompt_share(self):
        """Chunk about: with the drafter, and without."""
        seconds, plain, tokens = Counter(), self.backend.open(), self.request.tokens[:-1]
        for start in range(0, len(tokens), self.backend.prefill_rows):
            chunk = tokens[start : start + self.backend.prefill_rows]
            for cache, needs in (plain, None), (self.cache, self.needs):
                began = time.perf_counter()
                states = self.backend.forward(Pass([Feed.chain(cache, chunk, 0)], needs)).states
                self.backend.commit(cache, list(range(len(chunk))))
                if needs:
                    self.network.observe_states(self.request, states, start + len(chunk))
                seconds[bool(needs)] += (time.perf_counter() - began) * bool(start)  # the first one maps the weights
        return 1 - seconds[False] / seconds[True], self.seconds["context"] / seconds[True]

    def step(self):
        self.seconds.clear()
        start, request = time.perf_counter(), self.request
        chain = Tree.root(request.tokens[-1])
        for depth in range(DRAFTS):
            top = self.network.rank([Query(request, [depth - 1], chain.tokens[-1:])])
            chain.add(int(top.tokens[0, 0]), depth, 1, 0)
        drafted = time.perf_counter()
        logits, states = self.backend.forward(Pass([Feed.chain(self.cache, chain.tokens, len(chain))], self.needs))
        picks = np.asarray(logits)[:4].argmax(1).tolist()
        self.backend.commit(self.cache, [0, 1, 2, 3])
        request.tokens += [*chain.tokens[1:4], picks[-1]]
        self.network.observe_states(request, states.at(slice(4)), len(request.tokens) - 1)
        return {"step": time.perf_counter() - start, "drafter": drafted - start, **self.seconds}


def llama_step(post, prompt):
    """The seconds of its steps, of which it is told to keep as much."""
    timings = post("/completion", prompt=prompt, n_predict=33, temperature=0, ignore_eos=True)["timings"]
    return timings["predicted_ms"] / 1000 / (timings["predicted_n"] - 1 - timings["draft_n_accepted"])


def profile(model, options, prompt):
    steps, threads = Steps(model, options.drafter, prompt), str(model.backend.threads)
    whole, own = steps.prompt_share()
    print(f"a prompt of {len(prompt)}: {whole:.1%} of its time with the drafter is for that; {own:.1%} for its keys")
    command = [options.llama_server, "-m", options.model, "-md", options.drafter, "-t", threads, "-td", threads]
    command += ["--spec-type", "draft-dspark", "--spec-draft-n-max", str(DRAFTS), "--spec-synth-rates", "1,1,1,0,0,0,0"]
    ours, theirs = [], []
    with server([*command, "-np", "1", "-c", "2048"]) if options.llama_server else contextlib.nullcontext() as post:
        for _ in range(4):
            theirs += [llama_step(post, prompt)] if post else []
            ours += [steps.step() for _ in range(8)]
    medians = {name: statistics.median(one.get(name, 0) for one in ours) for name in ours[-1]}
    for name, seconds in medians.items():
        print(f"{name}: {1000 * seconds:.1f} ms, {seconds / medians['step']:.1%}")
    row = {"A step of seven drafts, ms": round(1000 * medians["step"])}
    row |= {"The same in llama.cpp": round(1000 * statistics.median(theirs))} if theirs else {}
    share = medians["drafter"] / medians["step"]
    return row | {"The drafter's share": f"{share:.0%}", "Its share of a prompt": f"{whole:.1%}"}


def simulate(network, script, rate, prompt_length):
    """The drafter's real work is done, and its rankings are then replaced. It never knows when it is wrong."""
    rank, random = network.rank, np.random.default_rng(1)
    coins = random.random((len(script), 2 * DRAFTS)) < rate

    def simulated(queries):
        top, [(request, _, tokens)] = rank(queries), queries
        place, depths = len(request.tokens) - prompt_length, network._contexts[request].depths[-len(tokens) :]
        for row, depth in enumerate(depths):
            if top.probabilities[row, 0]:  # else it lies past the block
                top.tokens[row, 0] = script[place + depth] if coins[place, depth] else WORDS[0] - 1 - depth
                top.probabilities[row] = np.eye(1, top.tokens.shape[1]) * rate
        return top

    network.rank = simulated


def race(model, options, prompt, script):
    pick = Sampler.pick

    def scripted(sampler, logits):
        pick(sampler, logits)
        return script[sampler._position - 1]

    Sampler.pick = scripted
    contenders = {"none": Contender(Builder(EngineConfig(drafter="none")), model, starter=False)}
    for mean in PUBLISHED:
        contender = Contender(Builder(EngineConfig(heads=options.drafter)), model, starter=False)
        simulate(contender.runner._tenants.usual_network.network, script, rate_for(mean), len(prompt))
        contenders[f"simulated at {mean}"] = contender
    asked = GenerationRequest(prompts=[prompt], options={"max_tokens": options.tokens, "ignore_eos": True})
    race_request(model, contenders, asked, "script")
    print(table_of(rows := rows_of({name: one.tallies for name, one in contenders.items()})[: len(contenders)]))
    return {row["drafter"].capitalize(): f"{row['speed_up']:.2f}x" for row in rows[1:]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--llama-server", help="to time the same step with")
    parser.add_argument("--prompt", type=int, default=480, help="its tokens")
    parser.add_argument("--tokens", type=int, default=600, help="of the simulated answer; 0 for none")
    results.add_option(parser)
    options = parser.parse_args()
    model = Model(LoadConfig(model=options.model))
    words = np.random.default_rng(0).permutation(WORDS).tolist()
    print(machine.describe(model.backend)["cpu"])
    usual, BlockNetwork.slots = BlockNetwork.slots, DRAFTS
    row = {"Kernels": f"`{model.backend.isa}`"} | profile(model, options, words[: options.prompt + 1])
    BlockNetwork.slots = usual
    if options.tokens:
        row |= race(model, options, words[: options.prompt], words[options.prompt :])
    results.report(options.save, [row])
