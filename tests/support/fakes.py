"""A model that is a hash of its history, and drafters that know it well, badly or not at all."""

import random
import zlib
from dataclasses import dataclass, field

import numpy as np

from forerun.config import SamplingParams
from forerun.core.budget import FixedBudget
from forerun.core.engine import Engine
from forerun.core.gate import Gate
from forerun.core.protocols import Backend, Drafter, PassResult, TopK
from forerun.core.request import Request
from forerun.core.sampling import Sampler
from forerun.core.scheduler import Limits
from forerun.core.tree import Source, Tree

VOCABULARY = 12
CONTEXT = 400


@dataclass
class FakeCache:
    tokens: list = field(default_factory=list)
    tree: list = field(default_factory=list)


class FakeBackend(Backend):
    vocab_size, max_context = VOCABULARY, CONTEXT
    token_bytes = 1000

    def __init__(self, memory=CONTEXT):
        """With a short `memory` the model repeats itself, and can be learned."""
        self.memory = memory
        self.passes = []

    def logits(self, history):
        seed = zlib.crc32(bytes(history[-self.memory :]))
        return np.random.default_rng(seed).normal(0, 2, VOCABULARY).astype(np.float32)

    def open(self):
        return FakeCache()

    def fork(self, cache, length):
        return FakeCache(cache.tokens[:length])

    def forward(self, work):
        feeds = work.feeds
        self.passes.append([len(feed.tokens) for feed in feeds])
        rows = []
        for cache, tokens, parents, n_logits, *_ in feeds:
            histories = []
            for token, parent in zip(tokens, parents, strict=True):
                histories.append([*(cache.tokens if parent < 0 else histories[parent]), token])
                assert len(histories[-1]) <= self.max_context
            cache.tree = tokens
            rows += map(self.logits, histories[len(tokens) - n_logits :])
        return PassResult(np.array(rows, np.float32).reshape(-1, VOCABULARY))

    def commit(self, cache, path):
        cache.tokens += [cache.tree[node] for node in path]

    def top_k(self, logits, k):
        tokens = np.argsort(-logits)[:, :k].astype(np.int32)
        probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return TopK(tokens, np.take_along_axis(probabilities, tokens, 1))


class ScriptedDrafter(Drafter):
    """`script` is the whole text that plain decoding gives; `skill` is how often a guess follows it."""

    top_k = 2

    def __init__(self, scripts, skill, seed=0):
        self.scripts, self.skill, self.random = scripts, skill, random.Random(seed)
        self.known = set()

    def propose(self, requests, nodes, floor):
        self.known.update(requests)
        return [self.tree(request, nodes) for request in requests]

    def tree(self, request, nodes):
        script = self.scripts[tuple(request.tokens[: request.prompt_length])][len(request.tokens) :]
        tree, depths = Tree.root(request.tokens[-1]), [0]
        for node in range(1, nodes):
            parent = node - 1 if self.random.random() < max(self.skill, 0.5) else self.random.randrange(node)
            right = script[depths[parent]] if depths[parent] < len(script) else 0
            wrong = (right + self.random.randrange(1, VOCABULARY)) % VOCABULARY
            tree.add(right if self.random.random() < self.skill else wrong, parent, 0.9**node, Source.COPIED)
            depths.append(depths[parent] + 1)
        return tree

    def observe(self, request, tree, path, top):
        assert len(top.tokens) == len(tree)

    def observe_prompt(self, request, end, top):
        assert end == request.prompt_length == len(request.tokens)

    def forget(self, request):
        self.known.discard(request)


def new_request(prompt, sampling=None, **options):
    sampler = Sampler(sampling or SamplingParams(), prompt, VOCABULARY)
    return Request(prompt, sampler, **{"max_context": CONTEXT} | options)


def new_engine(backend, drafter, budget, **limits):
    return Engine(backend, drafter, budget, Gate(always_open=isinstance(budget, FixedBudget)), Limits(**limits))


def run_all(engine, requests):
    engine.scheduler.submit(*requests)
    while engine.scheduler.busy:
        engine.step()
    return requests
