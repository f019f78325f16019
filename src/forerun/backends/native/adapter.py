"""A LoRA in the kernels' layout. It is applied beside the model's weights, which stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._native import PANEL
from forerun.backends.native.packed import PackedAdapter
from forerun.backends.native.parts import Part
from forerun.backends.native.weights import PackedWeights
from forerun.checkpoint.tensors import rounded_to_bfloat16
from forerun.core.sampling import Floats
from forerun.models.checkpoint import EMBEDDING, HEAD, Checkpoint
from forerun.models.lora import Factors, Lora


def packed_adapters(lora: Lora, checkpoint: Checkpoint, weights: PackedWeights) -> dict[str, PackedAdapter]:
    """By the name of the part. Beside quantised weights they have 16 bits, which halves what a step reads of them."""
    config, unused, packed = checkpoint.config, lora.factors(checkpoint.config), {}
    # The embedding and the head have an adapter each, even where they are one matrix.
    parts = weights.matrices | {
        "head": replace(weights.part("head"), sources={HEAD: config.vocab_size}),
        "embedding": replace(weights.part("head"), sources={EMBEDDING: config.hidden}, inputs=config.vocab_size),
    }
    parts.pop("layer_embedding", None)
    for name, part in parts.items():
        each = [{source: unused.pop(source, None) for source in sources} for sources in part.each_sources()]
        for own, sources in zip(each, part.each_sources(), strict=True):
            for source, factors in own.items():
                if factors and (found := (len(factors.up), factors.down.shape[1])) != (sources[source], part.inputs):
                    wanted = sources[source], part.inputs
                    raise lora.refusal(
                        f"is for another model: {factors.name} changes a matrix of {found}, not {wanted}"
                    )
        if any(factors for own in each for factors in own.values()):
            down, up, firsts = _side_by_side(part, each)
            if part.balanced and part.norm:  # a factor of each input has moved from the weights into the gains
                stated, gains = checkpoint.tensors.floats(part.norm), weights.gains(name)
                down *= np.divide(stated, gains, out=np.zeros_like(stated), where=gains != 0)
            down = down.reshape(len(down), -1, PANEL, part.inputs).swapaxes(2, 3)
            packed[name] = PackedAdapter(_as_bytes(down, weights.quantised), _as_bytes(up, weights.quantised), firsts)
    if unused:
        raise lora.refusal(f"has the tensor {min(one.name for one in unused.values())}, for no matrix of the model")
    return packed


def _side_by_side(part: Part, each: Sequence[Mapping[str, Factors | None]]) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """The first factors as [expert, rank, input], the second as [panel, depth, output], and each panel's first rank.

    The adapters of a part's sources take their own ranks, unless they come from one fused matrix.
    """
    shares = [{one.name: one.down for one in own.values() if one} for own in each]
    ranks = max(sum(map(len, own.values())) for own in shares)
    ranks += -ranks % PANEL
    down = np.zeros((len(each), ranks, part.inputs), np.float32)
    up = np.zeros((len(each), -(-part.outputs // len(each) // PANEL) * PANEL, ranks), np.float32)
    for expert, (own, shared) in enumerate(zip(each, shares, strict=True)):
        starts = dict(zip(shared, np.cumsum([0, *map(len, shared.values())]), strict=False))
        for rows, factors in zip(part.rows_of_sources(), own.values(), strict=True):
            if factors:
                own_ranks = slice(starts[factors.name], starts[factors.name] + len(factors.down))
                down[expert, own_ranks], up[expert, rows, own_ranks] = factors.down, factors.up
    panels = up.reshape(-1, PANEL, ranks).swapaxes(1, 2)
    used = panels.any(axis=2)
    firsts, ends = used.argmax(axis=1), (used * np.arange(1, ranks + 1)).max(axis=1)
    depth = max(1, int((ends - firsts).max()))
    firsts = np.minimum(firsts, ranks - depth)
    return down, panels[np.arange(len(panels))[:, None], firsts[:, None] + np.arange(depth)], firsts.astype(np.int32)


def _as_bytes(values: Floats, narrow: bool) -> NDArray[np.uint8]:
    stored: NDArray[Any] = (rounded_to_bfloat16(values).view(np.uint32) >> 16).astype(np.uint16) if narrow else values
    return np.ascontiguousarray(stored).view(np.uint8)
