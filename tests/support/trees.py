"""Random trees, and the check that a node's bits are those of the same token in a chain."""

import random

import numpy as np
from support.models import chain, logits_of

from forerun.core.protocols import Feed, Pass


def committed(backend, tokens):
    cache = backend.open()
    backend.forward(Pass([chain(cache, tokens)]))
    backend.commit(cache, list(range(len(tokens))))
    return cache


def random_tree(rng, size):
    """Its tokens, its parents, and the path to each node."""
    parents, paths = [-1, *(rng.randrange(max(0, node - 4), node) for node in range(1, size))], [[0]]
    for node in range(1, size):
        paths.append([*paths[parents[node]], node])
    return rng.choices(range(261), k=size), parents, paths


def assert_trees_equal_chains(backend, prompt, plain):
    """In batches, on forks of one prompt."""
    rng, prefix = random.Random(1), committed(backend, prompt)
    caches, texts = [prefix, *(backend.fork(prefix, len(prompt)) for _ in range(2))], [list(prompt) for _ in range(3)]
    for _ in range(6):
        trees = [random_tree(rng, rng.choice([1, 3, 24])) for _ in caches]
        feeds = [Feed(cache, *tree[:2], len(tree[0])) for cache, tree in zip(caches, trees, strict=True)]
        logits = list(np.array(backend.forward(Pass(feeds)).logits))
        for cache, text, (tokens, _, paths) in zip(caches, texts, trees, strict=True):
            rows = [logits.pop(0) for _ in tokens]
            for path in rng.choices(paths, k=3):
                alone = logits_of(plain, text + [tokens[node] for node in path])
                np.testing.assert_array_equal(rows[path[-1]], alone[-1])
            backend.commit(cache, path)
            text += [tokens[node] for node in path]
