"""Copies to a device, and its memory."""

import gc
from typing import Any

import torch
from torch import Tensor


def sent(numbers: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Only CUDA has read its source by the time that a copy returns early. MPS would read freed memory."""
    return torch.tensor(numbers, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def give_back(device: torch.device) -> None:
    """PyTorch keeps what it has freed from every other program, and from llama.cpp's library."""
    gc.collect()
    if release := getattr(getattr(torch, device.type, None), "empty_cache", None):
        release()


def free_bytes(device: torch.device) -> int | None:
    """None if the device has no memory of its own."""
    if device.type == "cpu":
        return None
    give_back(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    ask = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return int(ask(device)[0]) if ask else None
