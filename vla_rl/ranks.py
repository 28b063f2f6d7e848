"""This process's place among the learner's ranks."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from vla_rl.display import Display
from vla_rl.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """A lone rank needs no process group."""

    rank: int = 0
    size: int = 1
    device: str | None = None  # where a cluster has decided it
    start_worker: Any = None  # a `sim.links.StartWorker`, where its simulators are not to be child processes
    actors: tuple[Any, ...] = ()  # Ray's handles of the rollout actors
    meeting: str = ""  # the file through which the group's processes find each other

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

    def wait(self) -> None:
        """Until every rank has come this far."""
        self.gather(None)

    def share(self, items: list[T]) -> list[T]:
        """A consecutive run, so that a rank's episodes belong to few tasks."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def join(self, share: list[T]) -> list[T]:
        """The inverse of `share`."""
        return [item for one in self.gather(share) for item in one]


Job = Callable[[Ranks, Display], None]  # what every rank runs
Launch = Callable[[Job, Display], None]


def run_alone(job: Job, display: Display) -> None:
    job(Ranks(), display)
    release_memory()


def join_group(store: dist.Store, ranks: Ranks, device: torch.device, timeout_s: float) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=timeout)


def talk_through(address: str) -> None:
    """Choose the network interface that has this address. Left alone, gloo goes by what the host's name resolves to."""
    names = [name for name, found in psutil.net_if_addrs().items() if address in [one.address for one in found]]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if names else ():
        os.environ.setdefault(variable, names[0])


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


def keep_freed_memory() -> None:
    """glibc would give each batch's activations back to the kernel, and pay for faulting them in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(trim_threshold, 128 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)


def default_threads(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """None is one for each core."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or default_threads(1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
