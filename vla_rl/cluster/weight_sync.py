"""The trainable weights travel to rollout actors as one float32 stream, cut into buckets without regard to tensors."""

import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SENDER_RANK = 0  # the learner's main rank in the broadcast group; the actors follow it


def join_broadcast_group(rendezvous_file: str, rank: int, num_actors: int, timeout_s: float) -> Any:
    """Return the process group of the main rank and the actors.

    It uses gloo on every device, since an update is assembled in host memory anyway.
    """
    store = dist.FileStore(rendezvous_file, -1)
    return dist.ProcessGroupGloo(store, rank, 1 + num_actors, timedelta(seconds=timeout_s))


def buckets(tensors: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Yield the tensors' values in flat buckets of `size`. The last may be shorter. Each has memory of its own."""
    bucket = torch.empty(size)
    filled = 0
    for tensor in tensors:
        remaining = tensor.flatten()
        while len(remaining):
            count = min(len(remaining), size - filled)
            bucket[filled : filled + count] = remaining[:count]
            remaining = remaining[count:]
            filled += count
            if filled == size:
                yield bucket
                bucket = torch.empty(size)
                filled = 0
    if filled:
        yield bucket[:filled].clone()


class _Update(NamedTuple):
    version: int
    values: Tensor  # all the weights, end to end


class WeightReceiver:
    """One thread assembles an update with `receive`, while another acts and calls `refresh` between batches."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._version = -1  # of the weights in the parameters
        self._incoming = torch.empty(0)
        self._filled = 0
        self._complete_update: _Update | None = None
        self._lock = threading.Lock()  # guards `_complete_update`

    def receive(self, version: int, offset: int, bucket: Tensor) -> None:
        """Add the next bucket of an update. An offset of 0 begins a new one."""
        total = sum(self._sizes)
        if offset == 0:
            self._incoming = torch.empty(total)
            self._filled = 0
        end = offset + len(bucket)
        if offset != self._filled or end > len(self._incoming):
            raise RuntimeError(f"{len(bucket)} weights arrived for {offset}, after {self._filled} of {total}.")

        self._incoming[offset:end] = bucket
        self._filled = end
        if self._filled == len(self._incoming):
            with self._lock:
                self._complete_update = _Update(version, self._incoming)
            self._incoming = torch.empty(0)

    def refresh(self) -> int:
        """Copy the newest complete update into the parameters, if there is one, and return their version."""
        with self._lock:
            update = self._complete_update
            self._complete_update = None
        if update is not None:
            self._version = update.version
            for parameter, values in zip(self._parameters, update.values.split(self._sizes), strict=True):
                parameter.detach().copy_(values.view_as(parameter))
        if self._version < 0:
            raise RuntimeError("An actor was asked to act before it had been sent any weights.")
        return self._version
