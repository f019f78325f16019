"""Which back end runs a model: a GPU if there is one, else the native core, else PyTorch on the CPU."""

import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.backends.native.plan import QUANTS
from forerun.checkpoint.model import Checkpoint
from forerun.core.protocols import Backend
from forerun.errors import InputError, ModelError, UnsupportedError

BACKENDS = ("auto", "native", "torch")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and Windows's for Linux


def _has_torch() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def _has_gpu() -> bool:
    if not (any(map(os.path.exists, _GPU_DRIVERS)) and _has_torch()):
        return False  # and the seconds that PyTorch takes to import are saved
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True)
class Choice:
    """The user's wishes, checked before anything is downloaded. None leaves a matter open."""

    backend: str = "auto"
    device: str | None = None
    quant: str | None = None
    threads: int | None = None
    gguf: bool = False

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise InputError(f"unknown backend {self.backend!r}; choose from {', '.join(BACKENDS)}")
        if self.quant not in (None, *QUANTS):
            raise InputError(f"unknown quant {self.quant!r}; choose from {', '.join(QUANTS)}")
        if self.needs_native and self._needs_torch:
            wish = "the native back end" if self.backend == "native" else f"the quant {self.quant}"
            wish = "a GGUF file" if self.gguf else wish
            other = "the torch back end" if self.backend == "torch" else f"the device {self.device}"
            cause = "only the native core runs GGUF files and quantised weights, and only on the CPU"
            raise InputError(f"{wish} does not go with {other}: {cause}")
        if self._needs_torch and not _has_torch():
            raise InputError("the torch back end needs PyTorch and transformers: install Forerun's extra 'torch'")
        instruction_set(), thread_count(self.threads)

    @property
    def needs_native(self) -> bool:
        return self.backend == "native" or self.gguf or self.quant not in (None, "none")

    @property
    def _needs_torch(self) -> bool:
        return self.backend == "torch" or self.device not in (None, "cpu")

    def load(self, checkpoint: Checkpoint, progress: bool) -> Backend:
        if self._needs_torch:
            return self._torch(checkpoint, self.device)
        if not self.needs_native and self.device is None and _has_gpu():
            try:
                return self._torch(checkpoint, "cuda")
            except MemoryError as error:
                warnings.warn(f"{error}, so it runs on the CPU", stacklevel=4)
        try:
            quant = self.quant or ("none" if self.gguf else "q8")
            return NativeBackend(checkpoint, quant, instruction_set(), thread_count(self.threads), progress)
        except UnsupportedError as error:
            if self.needs_native or not _has_torch():
                raise ModelError(f"{error}; the torch back end (the extra 'torch', with no quant) may run it") from None
        return self._torch(checkpoint, "cpu")

    def _torch(self, checkpoint: Checkpoint, device: str | None) -> Backend:
        import torch

        from forerun.backends.pytorch.loading import device_named, load_backend

        if self.threads is not None:
            torch.set_num_threads(self.threads)
        return load_backend(checkpoint, device_named(device))
