"""What a model would take, from its header and from dry runs of the library, which allocate nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from forerun.backends.llama.context import Offload, load_model, new_context
from forerun.backends.llama.library import Gpu, listening, started
from forerun.backends.llama.rehearsal import check_survivable
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError

PASS_ROWS = 512  # that the library computes at once
ROLLBACK = 7  # draft tokens of a recurrent model. Each costs a copy of every running state
CACHE_TYPES = {"f32": 0, "f16": 1, "q8": 8}  # ggml_type
_DRY_TOKENS = 32768, 65536  # more than any sliding window
_NOT_FOR_WEIGHTS = ("Q8_1", "Q8_K", "F64")  # the library would load them, and then crash
# No function of the library tells these sizes.
_CACHE_SIZE = re.compile(r"(?<!buffer )size = *([\d.]+) MiB")
_SCRATCH_SIZE = re.compile(r"compute buffer size = *([\d.]+) MiB")


class Footprint(NamedTuple):
    """In bytes."""

    token: int  # of the KV cache
    sequence: int  # a recurrent state with its snapshots, or a window, whatever the length
    scratch: float  # of a pass
    scratch_token: float  # and more for each token that the cache can hold


class Survey(NamedTuple):
    context: int
    layers: Sequence[int]  # the bytes of each, without its experts
    experts: Sequence[int]
    output: int
    inputs: int  # the embeddings, which stay on the CPU
    whole: Footprint  # if every token is kept
    sliding: Footprint | None = None  # if sliding windows keep only themselves
    is_recurrent: bool = False
    rollback: int = 0  # tokens by which a recurrent state can be wound back

    @property
    def weights(self) -> int:
        return sum(self.layers) + sum(self.experts) + self.output + self.inputs


def cache_settings(cache_type: str | None) -> dict[str, int]:
    unfused = {"flash_attn_type": 0} if cache_type == "f32" else {}  # its fused attention would round to 16 bits
    return dict.fromkeys(("type_k", "type_v"), CACHE_TYPES[cache_type or "f16"]) | unfused


def _footprint(model: int, name: str, **settings: Any) -> tuple[Footprint, int]:
    """And how many snapshots it got."""
    library, sizes = started(), []
    for tokens in _DRY_TOKENS:
        with listening() as log:
            context = new_context(model, name, n_ctx=tokens, n_ubatch=PASS_ROWS, n_rs_seq=ROLLBACK, **settings)
        rollback = library.llama_n_rs_seq(context)
        library.llama_free(context)
        text = "".join(line for _, line in log)
        sizes.append([2**20 * sum(map(float, size.findall(text))) for size in (_CACHE_SIZE, _SCRATCH_SIZE)])
    (cache, scratch), (more_cache, more_scratch), tokens = *sizes, _DRY_TOKENS[0]
    token, scratch_token = round((more_cache - cache) / tokens), max(more_scratch - scratch, 0) / tokens
    sequence = max(round(cache - token * tokens), 0)
    return Footprint(token, sequence, max(scratch - scratch_token * tokens, 0), scratch_token), rollback


def survey(paths: Sequence[Path], name: str, tensors: Tensors, gpus: Sequence[Gpu], cache_type: str | None) -> Survey:
    if odd := next((tensor for tensor in tensors.by_name.values() if tensor.dtype in _NOT_FOR_WEIGHTS), None):
        raise ModelError(f"the tensor {odd.name} is stored as {odd.dtype}, which no back end multiplies")
    library, types = started(), cache_settings(cache_type)
    check_survivable(paths, name, **types)
    with ExitStack() as owned:
        owned.callback(library.llama_model_free, model := load_model(paths, name, Offload(gpus), no_alloc=True))
        if library.llama_model_has_encoder(model) or library.llama_model_is_diffusion(model):
            raise ModelError(f"{name} is not supported: it has an encoder, or does not write from left to right")
        whole, rollback = _footprint(model, name, swa_full=True, **types)
        if not whole.token + whole.sequence:
            raise ModelError(f"{name} is not supported: it keeps no cache, and so is no model that writes text")
        sliding = _footprint(model, name, swa_full=False, **types)[0] if library.llama_model_n_swa(model) else None
        is_recurrent = bool(library.llama_model_is_recurrent(model) or library.llama_model_is_hybrid(model))
        context, layers = library.llama_model_n_ctx_train(model), library.llama_model_n_layer(model)
        unused = library.llama_model_n_layer_nextn(model)  # they are not loaded, but count among the last

    sizes = Counter[object]()
    for key, tensor in tensors.by_name.items():
        if found := re.match(r"blk\.(\d+)\.", key):
            sizes[int(found[1]), "exps" in key] += tensor.stored_bytes
        else:
            sizes["inputs" if "embd" in key else "output"] += tensor.stored_bytes
    if "output.weight" not in tensors.by_name and (embedding := tensors.by_name.get("token_embd.weight")):
        sizes["output"] += embedding.stored_bytes * bool(gpus)
    dense, experts = ([sizes[layer, kind] for layer in range(layers)] + [0] * unused for kind in (False, True))
    return Survey(context, dense, experts, sizes["output"], sizes["inputs"], whole, sliding, is_recurrent, rollback)
