"""From a checkpoint to a model of transformers. Only safetensors are read, and none of the folder's code is run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers.utils.logging import set_tqdm_hook

from forerun.backends.native.cpu import default_cache_gb
from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.device import free_bytes, give_back
from forerun.backends.pytorch.paths import backend_for, chain_backend_for
from forerun.backends.pytorch.pool import PAGE
from forerun.checkpoint.safetensors_file import read_safetensors, weight_files
from forerun.core.protocols import MAX_ROWS, Backend
from forerun.errors import InputError, ModelError, UnsupportedError
from forerun.models.checkpoint import Checkpoint

_PASS_BYTES, _LOGITS_COPIES = 5e8, 2  # what a pass takes beside the cache
_UNCOUNTED = 3  # passes' worth of rows that a cache holds beyond the scheduler's count
_SLACK = 1.25  # by which the general path's caches grow at a time
_LEAST_TOKENS = 2048
# Through these, a config could name code to download or a file to unpickle.
_UNSAFE = ("auto_map", "transformers_weights", "attn_implementation", "experts_implementation")


def device_named(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except Exception as error:  # its kind depends on the device's
        raise InputError(f"the device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return device


def _safe(value: Any) -> Any:
    """Also with the numbers that JSON lacks, which transformers writes as objects."""
    if isinstance(value, list):
        return list(map(_safe, value))
    if not isinstance(value, dict):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: _safe(item) for key, item in value.items() if not any(word in key for word in _UNSAFE)}


def load_beside(target: Backend[Any], checkpoint: Checkpoint) -> TorchBackend[Any]:
    assert isinstance(target, TorchBackend)
    return _within_memory(lambda: _load(checkpoint, target.device), checkpoint, target.device)


def load_backend(checkpoint: Checkpoint, device: torch.device, cache_gb: float | None = None) -> TorchBackend[Any]:
    return _within_memory(lambda: _with_cache(_load(checkpoint, device), cache_gb), checkpoint, device)


def _within_memory(
    load: Callable[[], TorchBackend[Any]], checkpoint: Checkpoint, device: torch.device
) -> TorchBackend[Any]:
    try:
        return load()
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or "out of memory" in str(error)):  # MPS has no error of its own
            raise
    give_back(device)  # only now, as the error's traceback has held the model
    raise MemoryError(f"{checkpoint.files.name} does not fit on {device}")


def _with_cache(backend: TorchBackend[Any], cache_gb: float | None) -> TorchBackend[Any]:
    """It is sized from what the device has left beside the weights and a pass."""
    if (free := free_bytes(backend.device)) is None:
        return backend
    spare = free - _PASS_BYTES - _LOGITS_COPIES * 4 * backend.vocab_size * backend.prefill_rows
    spare -= MAX_ROWS * _UNCOUNTED * backend.token_bytes
    size = 1e9 * cache_gb if cache_gb else min(spare / _SLACK, max(1e9 * default_cache_gb(), spare / 2))
    if size > spare or (
        not cache_gb and size < min(_LEAST_TOKENS, backend.max_context + 2 * PAGE) * backend.token_bytes
    ):
        raise MemoryError
    backend.reserve_cache(size)
    return backend


def _load(checkpoint: Checkpoint, device: torch.device) -> TorchBackend[Any]:
    settings, name = _safe(checkpoint.settings), checkpoint.files.name
    if settings.get("quantization_config"):
        raise ModelError("config.json: PyTorch is given no weights with a quantization_config; take a GGUF file")
    kind = settings.pop("model_type", None)
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ModelError(f"the architecture {kind!r} is supported neither by the native core nor by transformers")
    folder = read_safetensors(weight_files(checkpoint.files)).paths[0].parent  # which also checks the files
    earlier_hook = set_tqdm_hook(lambda bar, given, named: bar(*given, **{"disable": None} | named))  # not in a log
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=transformers.AutoConfig.for_model(kind, **settings),
            dtype=torch.float32 if device.type == "cpu" else "auto",  # most CPUs compute in 16 bits far more slowly
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # a config can make transformers raise anything
        raise ModelError(f"transformers cannot load {name}: {str(error).strip().splitlines()[0]}") from None
    finally:
        set_tqdm_hook(earlier_hook)
    if report["missing_keys"]:
        raise ModelError(f"the weights lack the tensor {min(report['missing_keys'])}")
    try:
        with suppress(UnsupportedError):
            return backend_for(model.to(device))
        return chain_backend_for(model)
    except UnsupportedError as error:
        raise ModelError(f"{name} is not supported: {error}") from None
