"""Checks and times the tuned GPU path on random weights in a real model's shape.

It runs from a checkout on a bare machine: with no network, no install and no C++ core. It needs PyTorch, Triton and
transformers 5. Random weights give the costs of steps and nothing else: a speed-up derived from them is a projection.
`--shape tiny --device cpu`, with TRITON_INTERPRET=1, runs the same steps on a CPU, where their times mean nothing.
"""

import argparse
import random
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "src"))

from forerun.backends.pytorch.general import GeneralBackend
from forerun.backends.pytorch.paths import disagreement
from forerun.backends.pytorch.tuned import TunedBackend
from forerun.config import SamplingParams
from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.engine import Engine
from forerun.core.gate import Gate
from forerun.core.protocols import Drafter, Feed, Pass
from forerun.core.request import Request
from forerun.core.sampling import Sampler
from forerun.core.scheduler import Limits
from forerun.core.stepped_costs import SteppedCosts
from forerun.core.tree import Source, Tree

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    name: dict(zip((*SIZES, "vocab_size"), sizes, strict=True))
    for name, sizes in {
        "llama-3.1-8b": (4096, 14336, 32, 32, 8, 128256),
        "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
        "llama-2-7b": (4096, 11008, 32, 32, 32, 32000),
        "qwen2.5-7b": (3584, 18944, 28, 28, 4, 152064),
        "small": (256, 512, 2, 4, 2, 32000),
        "tiny": (32, 32, 1, 4, 2, 50),
    }.items()
}
PAPER_TOKENS = 2.73  # a step: the Token Recycling paper's, with 81 nodes on a 7B


class KnowingDrafter(Drafter):
    """It knows the answers. Each right token follows a wrong sibling, so that every commit must move keys."""

    def __init__(self, prompts, answers):
        self.answers, self.random = dict(zip(map(tuple, prompts), answers, strict=True)), random.Random(0)

    def propose(self, requests, nodes, floor):
        trees = [Tree.root(request.tokens[-1]) for request in requests]
        for request, tree in zip(requests, trees, strict=True):
            ahead = self.answers[tuple(request.tokens[: request.prompt_length])][len(request.answer) :]
            for token in ahead[: self.random.randint(1, max(nodes // 2, 1))]:
                parent = len(tree) - 1
                for drafted in token ^ 1, token:
                    tree.add(drafted, parent, 0.9 ** len(tree), Source.COPIED)
        return [tree.best(nodes) for tree in trees]


def random_model(shape, device, dtype, spread=0.02):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(
            **shape, max_position_embeddings=4096, initializer_range=spread, eos_token_id=None
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds_of(work, device, repeats):
    timings = []
    for _ in range(1 + repeats):  # the first compiles and captures
        start = perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        timings.append(perf_counter() - start)
    return median(timings[1:])


def answers_of(backend, prompts, length, sampling, drafter=None, nodes=1):
    """And the tokens of a step. Without `nodes`, the budget decides."""
    budget = FixedBudget(nodes) if nodes else AdaptiveBudget(SteppedCosts())
    engine = Engine(backend, drafter, budget, Gate(always_open=True), Limits())
    samplers = [Sampler(sampling, prompt, backend.vocab_size, on_device=True) for prompt in prompts]
    requests = [
        Request(prompt, sampler, max_context=backend.max_context, max_tokens=length, cohort=0)
        for prompt, sampler in zip(prompts, samplers, strict=True)
    ]
    engine.scheduler.submit(*requests)
    while engine.scheduler.busy:
        engine.step()
    if error := next(filter(None, (request.error for request in requests)), None):
        raise error
    return [request.answer for request in requests], max(request.stats.tokens_per_step for request in requests)


def check(model, lengths, answer_length):
    """In float32, every token must be transformers' own. Drafts must have been accepted too."""
    backend, failures = TunedBackend(model), []
    prompts = [torch.randint(backend.vocab_size, (length,)).tolist() for length in lengths]
    greedy = [
        model.generate(torch.tensor([prompt], device=model.device), max_new_tokens=answer_length)[
            0, len(prompt) :
        ].tolist()
        for prompt in prompts
    ]
    seeded = SamplingParams(temperature=0.7, seed=1, top_p=0.9)
    sampled, _ = answers_of(backend, prompts, answer_length, seeded)
    for nodes in (None, 4, 64) if model.device.type == "cuda" else (4,):
        for sampling, expected in (SamplingParams(), greedy), (seeded, sampled):
            found, step = answers_of(
                backend, prompts, answer_length, sampling, KnowingDrafter(prompts, expected), nodes
            )
            if found != expected or step <= 1:
                failures.append(f"{nodes or 'adaptive'} nodes at temperature {sampling.temperature}")
    print("float32, tokens equal:", f"NO, with {', '.join(failures)}" if failures else "yes")
    return not failures


def step_seconds(backend, batch, sizes, context, repeats):
    """A whole step of the back end: its inputs, the pass, picking and ranking, the wait, and a commit."""
    source = backend.open()
    backend.forward(Pass([Feed.chain(source, [1] * context, 0)]))
    backend.commit(source, list(range(context)))
    caches, sampler = (
        [backend.fork(source, context) for _ in range(batch)],
        Sampler(SamplingParams(), [1], backend.vocab_size),
    )
    timings = {}
    for size in sizes:
        parents = [(node - 1) // 2 for node in range(size)]

        def step(size=size, parents=parents):
            backend.forward(Pass([Feed(cache, [2] * size, parents, size, sampler) for cache in caches]))
            for cache in caches:
                backend.commit(cache, [0, 2] if size > 2 else [0])

        timings[size] = seconds_of(step, backend.device, repeats)
    return timings


def generate_seconds(model, context, tokens, **options):
    """For one token: a long call less a short one, so that the prompt's pass drops out."""
    prompt = torch.ones(1, context, dtype=torch.long, device=model.device)
    long, short = (
        seconds_of(lambda count=count: model.generate(prompt, max_new_tokens=count, **options), model.device, 2)
        for count in (2 * tokens, tokens)
    )
    return (long - short) / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--shape", default="llama-3.1-8b", choices=SHAPES)
    parser.add_argument("--peak", type=float, metavar="GB/s", help="the memory's rated bandwidth (an H100 SXM's: 3350)")
    options = parser.parse_args()
    device, tiny = options.device, options.shape == "tiny"
    context, repeats, sizes = (4, 1, (1, 4)) if tiny else (256, 20, (1, 4, 8, 16, 32, 64, 128))

    small = random_model(SHAPES["tiny" if tiny else "small"], device, torch.float32, spread=0.1)
    sound = check(small, (3,) if tiny else (1, 70, 700, 2100), 4 if tiny else 60)
    model = random_model(SHAPES[options.shape], device, torch.float32 if tiny else torch.bfloat16)
    backend = TunedBackend(model)
    print(backend.summary)
    strays = [disagreement(path, context) for path in (backend, GeneralBackend(model))]
    print("Logits stray from transformers' by {:.4f} of their spread; on the general path, by {:.4f}".format(*strays))
    sound &= strays[0] < 3 * strays[1] + 1e-3

    table = {
        batch: step_seconds(backend, batch, [size for size in sizes if batch * size <= 256], context, repeats)
        for batch in ((1,) if tiny else (1, 4, 16))
    }
    for batch, timings in table.items():
        print(
            f"batch {batch:2}, ms by nodes:", "  ".join(f"{size}: {time * 1e3:.2f}" for size, time in timings.items())
        )
    plain, tree = table[1][1], table[1][sizes[-1] if tiny else 64]
    weights = sum(weight.nbytes for name, weight in model.named_parameters() if "embed" not in name)
    block = torch.ones(2**10 if tiny else 2**30, device=device)
    peak = options.peak or block.nbytes / seconds_of(block.sum, device, repeats) / 1e9
    rate, kind = weights / plain / 1e9, "rated" if options.peak else "measured"
    print(f"A plain step reads {rate:.0f} GB/s: {rate / peak:.0%} of {peak:.0f} {kind} (target 70%)")
    print(f"A 64-node step costs {tree / plain:.2f} plain ones (target 1.25)")
    print(f"Projection, not a measurement: {PAPER_TOKENS * plain / tree:.1f}x at {PAPER_TOKENS} tokens a step")
    print(
        f"general path, batch 1: {step_seconds(GeneralBackend(model), 1, [1], context, repeats)[1] * 1e3:.2f} ms",
        flush=True,
    )
    tokens = 2 if tiny else 48
    print(f"generate: {generate_seconds(model, context, tokens) * 1e3:.2f} ms a token", flush=True)
    static = generate_seconds(model, context, tokens, cache_implementation="static")  # which compiles, on a GPU
    print(f"generate, compiled with a static cache: {static * 1e3:.2f} ms a token")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
