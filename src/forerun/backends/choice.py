"""Which back end runs a model: a GPU if there is one, else the native core, else PyTorch on the CPU."""

import os
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.backends.native.plan import plan_parts
from forerun.checkpoint.safetensors_file import weight_files
from forerun.config import EngineConfig, LoadConfig
from forerun.core.protocols import Backend
from forerun.errors import InputError, ModelError, UnsupportedError
from forerun.models.checkpoint import Checkpoint

# NVIDIA's, AMD's, Windows's for Linux, and NVIDIA's on Windows
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", os.path.expandvars("${SYSTEMROOT}/System32/nvcuda.dll"))


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def _has_gpu() -> bool:
    if not (any(map(os.path.exists, _GPU_DRIVERS)) and _has_torch()):
        return False  # and the seconds that PyTorch takes to import are saved
    import torch

    return torch.cuda.is_available()


def native_wish(config: LoadConfig, is_gguf: bool, has_adapter: bool = False) -> str:
    """What only the native core has, if any such thing is asked for."""
    wishes = {
        "a GGUF file": is_gguf,
        "a LoRA": has_adapter or config.lora is not None,
        "cache_type": config.cache_type,
        "disk_cache_gb": isinstance(config, EngineConfig) and config.disk_cache_gb,
        "the native back end": config.backend == "native",
        f"the quant {config.quant}": config.quant not in (None, "none"),
    }
    return next((name for name, wished in wishes.items() if wished), "")


def _needs_torch(config: LoadConfig) -> bool:
    return config.backend == "torch" or config.device not in (None, "cpu")


def check_backend(config: LoadConfig, is_gguf: bool, has_adapter: bool = False) -> None:
    """Refuses what cannot work, before anything is downloaded."""
    if (wish := native_wish(config, is_gguf, has_adapter)) and _needs_torch(config):
        other = "the torch back end" if config.backend == "torch" else f"the device {config.device}"
        cause = "only the native core, on the CPU, has GGUF files, adapters, quantised weights and these caches"
        raise InputError(f"{wish} does not go with {other}: {cause}")
    if _needs_torch(config) and not _has_torch():
        raise InputError("the torch back end needs PyTorch and transformers: install Forerun's extra 'torch'")
    instruction_set()


def _quant(config: LoadConfig, checkpoint: Checkpoint) -> str:
    return config.quant or ("none" if checkpoint.files.is_gguf else "q8")


def weights_bytes(config: LoadConfig, checkpoint: Checkpoint) -> int:
    """Before they are loaded. On a CPU, PyTorch may widen them to twice their files' size."""
    if not _needs_torch(config):
        try:
            return sum(part.size for part in plan_parts(checkpoint, _quant(config, checkpoint)).values())
        except UnsupportedError:
            if checkpoint.files.is_gguf or not _has_torch():
                raise
    return 2 * sum(file.size for file in weight_files(checkpoint.files))


def load_backend(config: LoadConfig, checkpoint: Checkpoint, cpu: _native.Cpu | None = None) -> Backend[Any]:
    check_backend(config, is_gguf := checkpoint.files.is_gguf, bool(checkpoint.lora))
    needs_native = native_wish(config, is_gguf, bool(checkpoint.lora))
    if _needs_torch(config):
        return _load_torch(config, checkpoint, config.device)
    if not needs_native and config.device is None and _has_gpu() and not checkpoint.settings.get("quantization_config"):
        try:
            return _load_torch(config, checkpoint, "cuda")
        except MemoryError as error:
            warnings.warn(f"{error}, so it runs on the CPU", stacklevel=4)
    try:
        return NativeBackend(
            checkpoint,
            _quant(config, checkpoint),
            instruction_set(),
            thread_count(config.threads),
            config.progress,
            converted=config.converted,
            cache_type=config.cache_type,
            cpu=cpu,
        )
    except UnsupportedError as error:
        if needs_native or not _has_torch():
            raise ModelError(f"{error}; the torch back end (the extra 'torch', with no quant) may run it") from None
    return _load_torch(config, checkpoint, "cpu")


def load_draft_model(
    target: Backend[Any], checkpoint: Checkpoint, shortlist: NDArray[np.int32], progress: bool
) -> Backend[Any]:
    """Another model on the same threads or device. Its `top_k` need only rank the tokens of the shortlist."""
    if isinstance(target, NativeBackend):
        return target.load_draft_model(checkpoint, shortlist, progress)
    from forerun.backends.pytorch import loading

    return loading.load_beside(target, checkpoint)


def _load_torch(config: LoadConfig, checkpoint: Checkpoint, device: str | None) -> Backend[Any]:
    import torch

    from forerun.backends.pytorch import loading

    if config.converted != "auto":
        warnings.warn("converted has no effect on the torch back end, which converts nothing", stacklevel=5)
    if config.threads is not None:
        torch.set_num_threads(config.threads)
    return loading.load_backend(checkpoint, loading.device_named(device))
