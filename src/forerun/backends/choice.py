"""Which back end runs a model.

A GPU comes first: llama.cpp's library for a GGUF file, and PyTorch for safetensors. Then comes the native core, and
what that cannot run goes to the same two on the CPU.
"""

import os
import platform
import sys
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.llama import library
from forerun.backends.llama.device_check import without_the_gpu
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.backends.native.plan import plan_parts
from forerun.checkpoint.safetensors_file import weight_files
from forerun.config import LLAMA, EngineConfig, LoadConfig
from forerun.core.protocols import Backend
from forerun.errors import DeviceError, InputError, ModelError, UnreadError, UnsupportedError
from forerun.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from forerun.backends.llama.loading import LlamaPlan

# NVIDIA's, AMD's, Windows's for Linux, NVIDIA's on Windows, and Apple's
_GPU_DRIVERS = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg", os.path.expandvars("${SYSTEMROOT}/System32/nvcuda.dll")]
_GPU_DRIVERS += ["/System/Library/Frameworks/Metal.framework"] * (platform.machine() == "arm64")
_HOW = "see 'On a GPU' in docs/install.md"


class Choice(NamedTuple):
    """It is made before any weights are loaded."""

    llama: "LlamaPlan | None" = None
    why: str = ""  # if the options alone have not decided
    advice: str = ""  # on how to use a GPU that is left idle


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def _has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def _has_cuda() -> bool:
    if not (_has_gpu_driver() and sys.platform != "darwin" and _has_torch()):
        return False  # and the seconds that PyTorch takes to import are saved
    import torch

    return torch.cuda.is_available()


def _only_native(config: LoadConfig, has_peft: bool) -> str:
    """What only the native core has, if any such thing is asked for."""
    wishes = {
        "a LoRA that is not a GGUF file": has_peft,
        "disk_cache_gb": isinstance(config, EngineConfig) and config.disk_cache_gb,
        "the native back end": config.backend == "native",
        f"the quant {config.quant}": config.quant not in (None, "none"),
    }
    return next((name for name, wished in wishes.items() if wished), "")


def beyond_torch(config: LoadConfig, is_gguf: bool, has_adapter: bool = False) -> str:
    """What PyTorch lacks, if any such thing is asked for."""
    wishes = {"a GGUF file": is_gguf, "a LoRA": has_adapter or config.lora is not None, "cache_type": config.cache_type}
    return next((name for name, wished in wishes.items() if wished), _only_native(config, False))


def _needs_other_device(config: LoadConfig) -> bool:
    return config.device not in (None, "cpu")


def _needs_llama(config: LoadConfig, is_gguf: bool) -> bool:
    return config.backend == LLAMA or (config.backend == "auto" and is_gguf and _needs_other_device(config))


def _needs_torch(config: LoadConfig, is_gguf: bool) -> bool:
    return config.backend == "torch" or (_needs_other_device(config) and not _needs_llama(config, is_gguf))


def check_backend(config: LoadConfig, is_gguf: bool | None, checkpoint: Checkpoint | None = None) -> None:
    """Refuses what cannot work, before any weights are downloaded. `is_gguf` is None if the name does not tell."""
    lora, named = checkpoint and checkpoint.lora, f"the device {config.device}"
    if _needs_llama(config, bool(is_gguf)):
        named = "the llama back end" if config.backend == LLAMA else named
        if wish := _only_native(config, bool(lora and not lora.files.is_gguf)):
            raise InputError(f"{wish} does not go with {named}: only the native core, on the CPU, has that")
        if missing := library.lack():
            raise InputError(f"{'a GGUF file on ' * (config.backend != LLAMA)}{named} needs {missing}; {_HOW}")
        if is_gguf is False:
            raise InputError(f"the llama back end runs GGUF files, and {config.model} is none")
    elif _needs_torch(config, bool(is_gguf)) and (is_gguf is not None or config.backend != "auto"):
        if wish := beyond_torch(config, bool(is_gguf), bool(lora)):
            named = "the torch back end" if config.backend == "torch" else named
            cause = "PyTorch is given no GGUF files, adapters, quantised weights or caches of these kinds"
            raise InputError(f"{wish} does not go with {named}: {cause}")
        if not _has_torch():
            raise InputError("the torch back end needs PyTorch and transformers: install Forerun's extra 'torch'")
    instruction_set()


def _quant(config: LoadConfig, checkpoint: Checkpoint) -> str:
    return config.quant or ("none" if checkpoint.files.is_gguf else "q8")


def _native_wish(config: LoadConfig, checkpoint: Checkpoint) -> str:
    return _only_native(config, bool(checkpoint.lora and not checkpoint.lora.files.is_gguf))


def check_runs(config: LoadConfig, checkpoint: Checkpoint) -> bool:
    """Refuses a GGUF file that is unsound, or that nothing here can run. False if only llama.cpp's library may."""
    if not checkpoint.files.is_gguf or _needs_llama(config, True):
        return True
    try:
        plan_parts(checkpoint, _quant(config, checkpoint))
    except (UnsupportedError, UnreadError) as error:
        if (wish := _native_wish(config, checkpoint)) or (missing := library.lack()):
            way = f"cannot run it with {wish}" if wish else f"may run it, with {missing}"
            raise ModelError(f"{error}; llama.cpp's library {way}") from None
        return False
    return True


def choose(config: LoadConfig, checkpoint: Checkpoint, memory: float | None = None) -> Choice:
    """`memory` is what llama.cpp's library may take of the CPU's."""
    check_backend(config, is_gguf := checkpoint.files.is_gguf, checkpoint)
    if _needs_llama(config, is_gguf):
        return Choice(_llama_plan(config, checkpoint, memory))
    if not check_runs(config, checkpoint):
        lacked = "a feature of this file" if checkpoint.has_native_family else "its family"
        return Choice(_llama_plan(config, checkpoint, memory), f"the native core lacks {lacked}")
    wish, missing = _native_wish(config, checkpoint), library.lack()
    if config.device or config.backend != "auto":
        return Choice()
    idle = "this machine's GPU is idle: " if _has_gpu_driver() else ""
    if missing or not is_gguf:
        way = f"{missing} runs GGUF files on it; {_HOW}" if missing else "only a GGUF file can run on it"
        return Choice(advice=idle and idle + way)
    try:
        if not library.gpus():
            advice = f"{idle}llama.cpp's library was built without it; {_HOW}"
            return Choice(why="llama.cpp's library has no GPU", advice=idle and advice)
        if wish:
            return Choice(why=f"{wish} rules out the GPU")
        planned = _llama_plan(config, checkpoint, memory)
    except ModelError as error:
        return Choice(why=f"the GPU is idle: {error}")
    if planned.placement.beats_the_cpu:
        return Choice(planned, "the GPU can hold it")
    return Choice(why=f"the GPU would hold only {planned.placement.offloaded_share:.0%} of it")


def _llama_plan(config: LoadConfig, checkpoint: Checkpoint, memory: float | None) -> "LlamaPlan":
    from forerun.backends.llama import loading  # slow to import

    return loading.plan(config, checkpoint, library.gpus(config.device), memory)


def weights_bytes(config: LoadConfig, checkpoint: Checkpoint) -> int:
    """On the native core or PyTorch, before they are loaded. On a CPU, PyTorch may widen them to twice their size."""
    if not _needs_torch(config, checkpoint.files.is_gguf):
        try:
            return sum(part.size for part in plan_parts(checkpoint, _quant(config, checkpoint)).values())
        except UnsupportedError:
            if checkpoint.files.is_gguf or not _has_torch():
                raise
    return 2 * sum(file.size for file in weight_files(checkpoint.files))


def load_backend(
    config: LoadConfig, checkpoint: Checkpoint, choice: Choice, cpu: _native.Cpu | None = None
) -> tuple[Backend[Any], Choice]:
    """With the choice as it has turned out."""
    if choice.llama:
        from forerun.backends.llama import loading

        try:
            return loading.load(config, checkpoint, choice.llama), choice
        except DeviceError as error:
            config = without_the_gpu(config, error)
        return load_backend(config, checkpoint, choose(config, checkpoint, choice.llama.wish.memory), cpu)
    needs_native = beyond_torch(config, is_gguf := checkpoint.files.is_gguf, bool(checkpoint.lora))
    if _needs_torch(config, is_gguf):
        return _load_torch(config, checkpoint, config.device), choice
    if not (needs_native or config.device or checkpoint.settings.get("quantization_config")) and _has_cuda():
        try:
            return _load_torch(config, checkpoint, "cuda"), Choice()
        except MemoryError as error:
            warnings.warn(f"{error}, so it runs on the CPU", stacklevel=4)
    try:
        quant, threads = _quant(config, checkpoint), thread_count(config.threads)
        options: dict[str, Any] = {"converted": config.converted, "cache_type": config.cache_type, "cpu": cpu}
        return NativeBackend(checkpoint, quant, instruction_set(), threads, config.progress, **options), choice
    except UnsupportedError as error:
        if needs_native or not _has_torch():
            raise ModelError(f"{error}; the torch back end (the extra 'torch', with no quant) may run it") from None
    return _load_torch(config, checkpoint, "cpu"), choice


def load_draft_model(
    target: Backend[Any], checkpoint: Checkpoint, shortlist: NDArray[np.int32], progress: bool
) -> Backend[Any]:
    """Another model on the same threads or device. Its `top_k` need only rank the tokens of the shortlist."""
    if isinstance(target, NativeBackend):
        return target.load_draft_model(checkpoint, shortlist, progress)
    if target.name == LLAMA:
        from forerun.backends.llama.loading import load_beside

        return load_beside(target, checkpoint, shortlist, progress)
    if checkpoint.files.is_gguf:
        raise ModelError(f"the draft model {checkpoint.files.name} is a GGUF file, which PyTorch is not given")
    from forerun.backends.pytorch import loading

    return loading.load_beside(target, checkpoint)


def _load_torch(config: LoadConfig, checkpoint: Checkpoint, device: str | None) -> Backend[Any]:
    import torch

    from forerun.backends.pytorch import loading

    if config.converted != "auto":
        warnings.warn("converted has no effect on the torch back end, which converts nothing", stacklevel=5)
    if config.threads is not None:
        torch.set_num_threads(config.threads)
    return loading.load_backend(checkpoint, loading.device_named(device), getattr(config, "cache_gb", None))
