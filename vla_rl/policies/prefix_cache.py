"""Keeping what a policy's frozen prefix computed, so that training does not compute it again."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

PrefixOutput = dict[str, Tensor]  # from `Policy.run_frozen_prefix`; each is [B, ...]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and the dtype of each tensor of a row


def row_bytes(output: PrefixOutput) -> int:
    return sum(column[0].nbytes for column in output.values())


def split_rows(output: PrefixOutput, rows: Iterable[int]) -> list[PrefixOutput]:
    """Copy some rows of a batch to host memory, each on its own."""
    return [{name: column[row].to("cpu", copy=True) for name, column in output.items()} for row in rows]


class PrefixCache:
    """Rows in host memory, by any key. They may differ in their first axis, as prompts do in length."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, PrefixOutput] = {}
        self.layout: Layout = {}  # of the longest row
        self.used_bytes = 0

    def put(self, key: Hashable, row: PrefixOutput) -> None:
        self.rows[key] = row
        self.used_bytes += sum(tensor.nbytes for tensor in row.values())
        self.widen({name: (tuple(tensor.shape), tensor.dtype) for name, tensor in row.items()})

    def shrink(self, max_bytes: float) -> None:
        """Drop the newest rows until the rest fit."""
        while self.used_bytes > max_bytes:
            _, row = self.rows.popitem()
            self.used_bytes -= sum(tensor.nbytes for tensor in row.values())

    def widen(self, layout: Layout) -> None:
        """Make `get` return rows at least as long as these, such as another rank's."""
        for name, (shape, dtype) in layout.items():
            own_shape, _ = self.layout.get(name, (shape, dtype))
            self.layout[name] = (max(shape, own_shape), dtype)

    def get(self, keys: Sequence[Hashable], device: torch.device) -> PrefixOutput:
        """Stack rows into a batch on a device. The shorter ones are padded with zeros."""
        batch = {}
        for name, (shape, dtype) in self.layout.items():
            column = torch.zeros(len(keys), *shape, dtype=dtype, device=device)
            for index, key in enumerate(keys):
                values = self.rows[key][name]
                column[index, : len(values)] = values
            batch[name] = column
        return batch
