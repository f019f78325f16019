"""The tree of tokens that one pass verifies."""

from dataclasses import dataclass
from enum import IntEnum


class Source(IntEnum):
    """Who drafted a token. MODEL means that nobody did."""

    MODEL = 0
    RECYCLED = 1
    COPIED = 2
    PREDICTED = 3
    HEADS = 4
    FORCED = 5  # by a grammar
    DRAFT_MODEL = 6


@dataclass(slots=True)
class Tree:
    """Node 0 is the last token decided. Nodes come best first, so every prefix is a tree too."""

    tokens: list[int]
    parents: list[int]
    reach: list[float]  # the chance that a node is accepted
    sources: list[int]

    @classmethod
    def root(cls, token: int) -> "Tree":
        return cls([token], [-1], [1.0], [Source.MODEL])

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, reach: float, source: Source) -> None:
        self.tokens.append(token)
        self.parents.append(parent)
        self.reach.append(reach)
        self.sources.append(source)

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self.tokens)):
            if self.tokens[node] == token and self.parents[node] == parent:
                return node
        return None

    def best(self, nodes: int) -> "Tree":
        return Tree(self.tokens[:nodes], self.parents[:nodes], self.reach[:nodes], self.sources[:nodes])

    def likeliest_chain(self) -> "Tree":
        chain, last = Tree.root(self.tokens[0]), 0
        for node in range(1, len(self)):
            if self.parents[node] == last:
                chain.add(self.tokens[node], len(chain) - 1, self.reach[node], Source(self.sources[node]))
                last = node
        return chain

    def within(self, levels: int) -> "Tree":
        """The nodes of the first `levels` levels, of which the root's is one."""
        if len(self) <= levels:
            return self
        kept = Tree.root(self.tokens[0])
        places = {0: (0, 0)}  # old index -> new index, depth
        for node in range(1, len(self)):
            parent, depth = places.get(self.parents[node], (0, levels))
            if depth + 1 < levels:
                places[node] = len(kept), depth + 1
                kept.add(self.tokens[node], parent, self.reach[node], Source(self.sources[node]))
        return kept
