"""Which layers go on the GPU, and how large the cache is. The library takes all of that memory at the start."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from forerun.backends.llama.context import Offload
from forerun.backends.llama.library import Gpu
from forerun.backends.llama.survey import Footprint, Survey
from forerun.core.protocols import MAX_ROWS

_MARGIN, _MARGIN_SHARE = 2**30, 0.125  # of each GPU's memory, the smaller is left for its driver and the desktop
_LEAST_TOKENS = 8192  # for which layers are moved off the GPU
_AGENT_TOKENS = 32768  # what a coding agent needs. Trees are given up for it
_MOST_TOKENS = 65536  # by default. Each lane of a tree scans all the cache's cells
_FEW_SEQUENCES = 4  # as many as llama-server runs at once
_WORTH_SHARE = 2 / 3  # of a dense model. On the CPU the library takes twice the native core's time


class Wish(NamedTuple):
    cache_bytes: float | None  # if the user has said
    usual_bytes: float  # of a cache
    memory: float  # of the CPU, that the model may take
    max_batch: int
    most_tokens: int = _MOST_TOKENS


class Placement(NamedTuple):
    survey: Survey
    offload: Offload
    footprint: Footprint
    tokens: int  # that the cache holds
    chains: int  # if so many sequences are all that it holds, and they take no trees; else 0
    gpu_bytes: float
    cpu_bytes: float

    @property
    def offloaded_share(self) -> float:
        """Of the weights that are not experts."""
        sizes, layers = [*self.survey.layers, self.survey.output], self.offload.layers
        return (1 if layers < 0 else sum(sizes[len(sizes) - layers :]) / sum(sizes)) * bool(self.offload.gpus)

    @property
    def is_all_on_gpu(self) -> bool:
        return bool(self.offload.gpus) and self.offload.layers < 0 and not self.offload.cpu_experts

    @property
    def share_of_gpus(self) -> float:
        """Of their free memory."""
        return min(self.gpu_bytes / usable_bytes(self.offload.gpus), 1) if self.offload.gpus else 0

    @property
    def beats_the_cpu(self) -> bool:
        return self.offloaded_share >= _WORTH_SHARE


def usable_bytes(gpus: Sequence[Gpu]) -> float:
    return sum(gpu.free - min(_MARGIN, _MARGIN_SHARE * gpu.free) for gpu in gpus)


def place(survey: Survey, gpus: Sequence[Gpu], wish: Wish) -> Placement:
    if survey.is_recurrent:
        return _place(survey, gpus, wish, survey.sliding or survey.whole, few=True)
    whole = _place(survey, gpus, wish, survey.whole, few=False)
    if not survey.sliding or whole.tokens >= min(_AGENT_TOKENS, survey.context):
        return whole
    sliding = _place(survey, gpus, wish, survey.sliding, few=True)
    return sliding if sliding.tokens > whole.tokens else whole


def _place(survey: Survey, gpus: Sequence[Gpu], wish: Wish, footprint: Footprint, *, few: bool) -> Placement:
    room, shares_memory = usable_bytes(gpus), not gpus or gpus[0].shares_memory
    if shares_memory:
        room = min(room, wish.memory - survey.inputs) if gpus else wish.memory - survey.inputs
    left = room - (survey.weights - survey.inputs) - footprint.scratch
    # States are given a third of what is left at most, and one is needed in any case.
    fitting = int(max(left, room / 4) / 3 // max(footprint.sequence, 1))
    chains = max(1, min(_FEW_SEQUENCES, wish.max_batch, fitting)) * few
    states, token_cost = chains * footprint.sequence, footprint.token + footprint.scratch_token + 1
    left -= states + MAX_ROWS * token_cost
    least = min(_LEAST_TOKENS, survey.context)
    if wish.cache_bytes:
        tokens = int(wish.cache_bytes // max(footprint.token, footprint.sequence // MAX_ROWS, 1))
    else:
        fits = left >= least * token_cost
        spare = min(left, max(wish.usual_bytes, 0 if shares_memory else left / 2)) if fits else room / 4 * bool(gpus)
        tokens = min(max(least, int(spare / token_cost)), wish.most_tokens, max(4 * survey.context, _LEAST_TOKENS))
    cache = states + (tokens + MAX_ROWS) * footprint.token
    scratch = footprint.scratch + (tokens + MAX_ROWS) * footprint.scratch_token
    offload, on_gpu = _offload(survey, gpus, room - scratch, cache) if gpus else (Offload(), 0)
    total, on_gpu = survey.weights + cache + scratch, on_gpu + scratch * bool(offload.gpus)
    return Placement(survey, offload, footprint, tokens, chains, on_gpu, total - on_gpu * (not shares_memory))


def _offload(survey: Survey, gpus: Sequence[Gpu], room: float, cache: float) -> tuple[Offload, float]:
    """A token reads few of the experts, so they are the first to stay behind."""
    sizes = [
        survey.output,
        *(size + cache / sum(map(bool, survey.layers)) * bool(size) for size in survey.layers[::-1]),
    ]
    totals = list(accumulate(sizes))
    with_experts = [layer for layer, size in enumerate(survey.experts) if size]
    if (layers := bisect_right(totals, room)) < len(sizes):
        return (Offload(gpus, layers, with_experts), totals[layers - 1]) if layers else (Offload(), 0)
    count, moved = len(with_experts), []
    # Spread evenly, as the library gives each GPU a run of layers.
    for held in reversed(range(count + 1)):
        moved = [with_experts[at * count // held] for at in range(held)]
        if totals[-1] + sum(survey.experts[layer] for layer in moved) <= room:
            break
    behind = [layer for layer in with_experts if layer not in moved]
    return Offload(gpus, -1, behind), totals[-1] + sum(survey.experts[layer] for layer in moved)
