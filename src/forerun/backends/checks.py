"""What a back end must refuse before it hands a pass to a library: there, a bad index takes the process down."""

from collections.abc import Sequence
from typing import Any

from forerun.core.protocols import MAX_ROWS, Feed


def check_feeds(feeds: Sequence[Feed[Any]], vocab_size: int, max_context: int) -> None:
    """Each cache has its `length`."""
    if not feeds or sum(len(feed.tokens) for feed in feeds) > MAX_ROWS:
        raise ValueError(f"a pass takes from 1 to {MAX_ROWS} nodes")
    if len({id(feed.cache) for feed in feeds}) < len(feeds):
        raise ValueError("a cache appears twice in one pass")
    for feed in feeds:
        if not 0 < len(feed.tokens) == len(feed.parents):
            raise ValueError("a tree needs a root, and a parent for each token")
        if not all(min(node - 1, 0) <= parent < node for node, parent in enumerate(feed.parents)):
            raise ValueError("a parent must come before its children")
        if min(feed.tokens) < 0 or max(feed.tokens) >= vocab_size:
            raise ValueError("a token is outside the vocabulary")
        if not 0 <= feed.n_logits <= len(feed.tokens):
            raise ValueError("more nodes are to be scored than the tree has")
        if feed.cache.length + max(feed.depths()) >= max_context:
            raise ValueError("a node lies past the end of the context")


def check_path(parents: Sequence[int], path: Sequence[int]) -> None:
    for parent, node in zip([-1, *path], path, strict=False):
        if not 0 <= node < len(parents) or parents[node] != parent:
            raise ValueError("the nodes to keep are not a path from the root of the last tree")
