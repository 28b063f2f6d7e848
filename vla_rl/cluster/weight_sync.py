"""Sending the trainable weights to rollout actors: one float32 stream, cut into buckets without regard to tensors."""

import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def buckets(tensors: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Each has `size` values, the last perhaps fewer, and memory of its own."""
    bucket, filled = torch.empty(size), 0
    for tensor in tensors:
        rest = tensor.flatten()
        while len(rest):
            count = min(len(rest), size - filled)
            bucket[filled : filled + count], rest, filled = rest[:count], rest[count:], filled + count
            if filled == size:
                yield bucket
                bucket, filled = torch.empty(size), 0
    if filled:
        yield bucket[:filled].clone()


class WeightReceiver:
    """One thread puts an update together, while another acts and calls `refresh` between batches."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters, self._lock = list(parameters), threading.Lock()
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._arriving, self._filled = torch.empty(0), 0
        self._complete: tuple[int, Tensor] | None = None
        self._version = -1

    def receive(self, version: int, offset: int, bucket: Tensor) -> None:
        if offset == 0:
            self._arriving, self._filled = torch.empty(sum(self._sizes)), 0
        if offset != self._filled or offset + len(bucket) > len(self._arriving):
            raise RuntimeError(
                f"{len(bucket)} weights arrived for {offset}, after {self._filled} of {sum(self._sizes)}."
            )
        self._arriving[offset : offset + len(bucket)] = bucket
        self._filled += len(bucket)
        if self._filled == len(self._arriving):
            with self._lock:
                self._complete, self._arriving = (version, self._arriving), torch.empty(0)

    def refresh(self) -> int:
        """Take over the newest complete update, if there is one. Returns the version of the weights."""
        with self._lock:
            update, self._complete = self._complete, None
        if update:
            self._version, values = update
            for parameter, part in zip(self._parameters, values.split(self._sizes), strict=True):
                parameter.detach().copy_(part.view_as(parameter))
        if self._version < 0:
            raise RuntimeError("An actor was asked to act before it had been sent any weights.")
        return self._version
