"""Accepting the draft tokens that the model would have chosen anyway."""

import math

from forerun.core.protocols import Logits
from forerun.core.request import Request
from forerun.core.tree import Source, Tree


def verify(tree: Tree, logits: Logits, request: Request, longest: float = math.inf) -> list[int]:
    """Decodes down the tree exactly as plain decoding would, and returns the nodes that it visited.

    Each of them adds one token to the request. `logits` has a row for every node, which holds if the request has at
    most `longest` tokens by then.
    """
    path = [0]
    while True:
        child = tree.child(path[-1], request.advance(logits[path[-1]]))
        request.sources.append(Source.MODEL if child is None else tree.sources[child])
        if child is None or request.finish_reason or not request.ready() or len(request.tokens) > longest:
            return path
        path.append(child)
