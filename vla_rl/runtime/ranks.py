"""This process's place among the learner's ranks, and the collectives between them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from vla_rl.display import Display
from vla_rl.runtime.devices import release_memory

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """One process of a group. A single rank needs no process group."""

    rank: int = 0
    world_size: int = 1
    device: str | None = None  # set when a cluster has chosen it
    start_worker: Any = None  # a `sim.pool.links.StartWorker`, when simulators run on other nodes
    actors: tuple[Any, ...] = ()  # Ray's handles of the rollout actors
    rendezvous_file: str = ""  # through which the group's processes find each other

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each rank its run of `rows`, and return those that arrive. Both lists count rows, by rank."""
        row_shape = rows.shape[1:]
        arrived = rows.new_empty(sum(received), *row_shape)
        row_bytes = row_shape.numel() * rows.element_size()
        if row_bytes:
            sent_bytes = [count * row_bytes for count in sent]
            received_bytes = [count * row_bytes for count in received]
            dist.all_to_all_single(_as_bytes(arrived), _as_bytes(rows), received_bytes, sent_bytes)
        return arrived

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.all_gather(None)

    def shard(self, items: list[T]) -> list[T]:
        """Return this rank's part of the items. It is consecutive, so that a rank's episodes belong to few tasks."""
        start = len(items) * self.rank // self.world_size
        stop = len(items) * (self.rank + 1) // self.world_size
        return items[start:stop]

    def concatenate(self, shard: list[T]) -> list[T]:
        """Return all ranks' shards end to end, on every rank. This undoes `shard`."""
        return [item for items in self.all_gather(shard) for item in items]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """gloo does not know every dtype. An empty tensor can have strides that forbid the view."""
    flat = tensor.contiguous().view(-1) if tensor.numel() else tensor.new_empty(0)
    return flat.view(torch.uint8)


Job = Callable[[Ranks, Display], None]  # what every rank runs
Launch = Callable[[Job, Display], None]


def run_alone(job: Job, display: Display) -> None:
    """Run a job in this process, as the only rank."""
    job(Ranks(), display)
    release_memory()


def init_process_group(store: dist.Store, ranks: Ranks, device: torch.device, timeout_s: float) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=timeout)


def inherit_timeout(groups: list[dist.ProcessGroup]) -> None:
    """Give subgroups the timeout of the whole group. torch gives them a default of its own."""
    world: Any = dist.group.WORLD
    timeout = world._get_backend(torch.device("cpu")).options._timeout
    for group in groups:
        group.set_timeout(timeout)


def use_network_interface(address: str) -> None:
    """Make gloo and NCCL use the interface that has this address. By default, gloo resolves the host's name."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
            return
