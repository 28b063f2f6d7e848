"""This process's place among the learner's ranks."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vla_rl.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """A lone rank needs no process group."""

    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def share(self, items: list[T]) -> list[T]:
        """A consecutive run, so that a rank's episodes belong to few tasks."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def join(self, share: list[T]) -> list[T]:
        """The inverse of `share`."""
        return [item for one in self.gather(share) for item in one]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError("CUDA was asked for, but torch finds no GPU. Use the device `cpu` or `auto`.")
    return device


def release_memory() -> None:
    """Hand back the GPU memory of models that were dropped. They hold reference cycles, so they linger otherwise."""
    gc.collect()
    torch.cuda.empty_cache()


def default_threads(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
