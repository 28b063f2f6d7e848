"""Choosing a device, and managing this process's threads and memory."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from vla_rl.errors import UserError
from vla_rl.runtime.cuda_support import explain_missing_gpu

# The numbers of glibc's `mallopt` parameters.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"CUDA was asked for, but torch finds no GPU. {explain_missing_gpu()} Or use the device `cpu` or `auto`."
        )
    return device


def release_memory() -> None:
    """Free the GPU memory of models that were dropped. They hold reference cycles, so they linger otherwise."""
    gc.collect()
    torch.cuda.empty_cache()


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's activations to the kernel, and paying to fault them in again."""
    with suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def default_threads(processes: int) -> int:
    """Share this machine's cores between some processes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // processes)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Set torch's thread count inside the block. None means one for each core."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count or default_threads(1))
    try:
        yield
    finally:
        torch.set_num_threads(previous)
