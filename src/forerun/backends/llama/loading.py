"""From a checkpoint to a plan of where it goes, and from that to the back end."""

import warnings
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.llama.backend import LlamaBackend
from forerun.backends.llama.files import dry_paths, library_paths, stamp_of, text_tensors
from forerun.backends.llama.library import Gpu, gpus
from forerun.backends.llama.placement import Placement, Wish, place
from forerun.backends.llama.survey import survey
from forerun.backends.native.backend import draft_backend
from forerun.backends.native.cpu import default_cache_gb, memory_bytes, usable_memory
from forerun.config import EngineConfig, LoadConfig
from forerun.core.protocols import Backend
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.storage import gb

_SHRINKING = 0.8, 0.6, 0.3  # of a GPU's free memory, after a load has failed: others may have taken some
_DRAFT_TOKENS = 8192  # of a draft model's cache, which holds a window of each text


class LlamaPlan(NamedTuple):
    wish: Wish
    placement: Placement
    stamp: str  # of the files that it is for


def _with_engine_options(config: LoadConfig) -> EngineConfig:
    return EngineConfig.among({field.name: getattr(config, field.name) for field in fields(config)})


def plan(config: LoadConfig, checkpoint: Checkpoint, devices: list[Gpu], memory: float | None = None) -> LlamaPlan:
    """`memory` is what it may take of the CPU's."""
    options, files = _with_engine_options(config), checkpoint.files
    cache_bytes = options.cache_gb and 1e9 * options.cache_gb
    wish = Wish(cache_bytes, 1e9 * default_cache_gb(), memory or usable_memory(), options.max_batch)
    with dry_paths(files, config.converted) as paths:
        found = survey(paths, files.name, text_tensors(files), devices, config.cache_type)
    return LlamaPlan(wish, place(found, devices, wish), stamp_of(files))


def load(config: LoadConfig, checkpoint: Checkpoint, planned: LlamaPlan) -> LlamaBackend:
    if planned.stamp not in ("", stamp_of(checkpoint.files)):  # a server plans once for all its loads
        planned = plan(config, checkpoint, list(planned.placement.offload.gpus), planned.wish.memory)
    placement, shares, name = planned.placement, iter(_SHRINKING), checkpoint.files.name
    devices, paths = placement.offload.gpus, library_paths(checkpoint.files, config.converted, config.progress)
    while True:
        if placement.cpu_bytes > memory_bytes() and config.converted != "disk":
            needed = f"{name} needs {gb(placement.cpu_bytes)} of memory, and this machine has {gb(memory_bytes())}"
            raise ModelError(f"{needed}; --converted disk reads it from the disk as it is needed, which is slow")
        try:
            backend = LlamaBackend(checkpoint, paths, placement, _with_engine_options(config))
            stamp_of(checkpoint.files)  # which raises if a file has changed meanwhile
            return backend
        except MemoryError as error:
            if not (placement.offload.gpus and (share := next(shares, 0))):
                raise ModelError(f"{error}; a smaller --cache-gb may fit") from None
        warnings.warn(f"{name} did not fit the GPU as planned, so less of it goes there", stacklevel=2)
        placement = place(placement.survey, [gpu._replace(free=int(share * gpu.free)) for gpu in devices], planned.wish)


def load_beside(
    target: Backend[Any], checkpoint: Checkpoint, shortlist: NDArray[np.int32], progress: bool
) -> Backend[Any]:
    """A draft model. On the CPU the native core is the faster, if it can run it."""
    assert isinstance(target, LlamaBackend)
    if checkpoint.files.is_gguf and (target.placement.offload.gpus or not checkpoint.is_native):
        config = replace(target.config, lora=None, cache_gb=None, cache_type=None, progress=progress)
        planned = plan(config, checkpoint, gpus(config.device) if target.placement.offload.gpus else [])
        if planned.placement.is_all_on_gpu or not checkpoint.is_native:
            wish = planned.wish._replace(most_tokens=_DRAFT_TOKENS)
            placement = place(planned.placement.survey, planned.placement.offload.gpus, wish)
            return load(config, checkpoint, planned._replace(wish=wish, placement=placement))
    return draft_backend(checkpoint, shortlist, target.cpu, target.threads, target.config.converted, progress)
