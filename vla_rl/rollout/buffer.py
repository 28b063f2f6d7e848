"""The replay buffer. A row is one chunk: what the policy saw, what it chose and how that turned out."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.ranks import Ranks


class Steps:
    """One rank's episodes of one iteration, as a TensorDict [episodes, chunks].

    Room is reserved for episodes of full length, but pages that are never written cost neither memory nor disk.
    """

    def __init__(self, episodes: list[int], chunks: int, memory_bytes: float, spill_dir: Path) -> None:
        self.episodes = episodes  # their numbers within the iteration, over all ranks
        self.data = TensorDict(batch_size=[len(episodes), chunks])
        self.spilled = False
        self._memory_bytes, self._spill_dir = memory_bytes, spill_dir

    def write(self, places: list[tuple[int, int]], columns: dict[str, Tensor]) -> None:
        """Put each column's rows at their (episode, chunk) places. The first write sets shapes and dtypes."""
        if new := {key: column[0] for key, column in columns.items() if key not in self.data}:
            self._reserve(new)
        index = tuple(torch.tensor(places).T)
        for key, column in columns.items():
            self.data.get(key)[index] = column

    def index(self, places: np.ndarray) -> tuple[Tensor, Tensor]:
        """Where in `data` some (episode number, chunk) pairs are."""
        return torch.from_numpy(np.searchsorted(self.episodes, places[:, 0])), torch.tensor(places[:, 1])

    def _reserve(self, examples: dict[str, Tensor]) -> None:
        rows = self.data.numel()
        self.spilled |= rows * sum(example.nbytes for example in examples.values()) > self._memory_bytes
        for key, example in examples.items():
            memory = torch.frombuffer(self._map(rows * example.nbytes), dtype=example.dtype)
            self.data[key] = memory.view(*self.data.shape, *example.shape)

    def _map(self, size: int) -> mmap.mmap:
        """Zeroed memory. A spill file has no name, so it goes when the tensor or the process does."""
        if not self.spilled:
            return mmap.mmap(-1, size)
        with tempfile.TemporaryFile(dir=self._spill_dir) as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)


class Minibatch(NamedTuple):
    rows: np.ndarray  # this rank's: [n, 3] of iteration, episode and chunk
    chunks: int  # over all ranks
    actions: int  # that were executed, over all ranks
    largest_share: int  # the most rows that any rank has


class ReplayBuffer:
    """Keeps the last `keep` iterations. Rows whose `executed` count is 0 are never sampled."""

    def __init__(self, keep: int, memory_bytes: float, spill_dir: Path) -> None:
        self.keep = keep
        self.iterations: dict[int, Steps] = {}
        self._memory_bytes, self._spill_dir = memory_bytes, spill_dir

    def begin(self, iteration: int, episodes: list[int], chunks: int) -> Steps:
        """Make room for an iteration, dropping those that are too old."""
        self.iterations = {number: steps for number, steps in self.iterations.items() if number > iteration - self.keep}
        self.iterations[iteration] = Steps(episodes, chunks, self._memory_bytes / self.keep, self._spill_dir)
        return self.iterations[iteration]

    def sample(self, minibatches: int, rng: np.random.Generator, ranks: Ranks, since: int = 0) -> Iterator[Minibatch]:
        """One shuffled pass over every rank's rows. The minibatches are the same for any number of ranks."""
        table = np.concatenate(ranks.gather(self._table(ranks.rank)))
        table = table[table[:, 0] >= since]
        table = table[np.lexsort(table[:, 2::-1].T)]
        for part in np.array_split(rng.permutation(table), minibatches):
            if len(part):
                executed, owner = part[:, 3], part[:, 4]
                yield Minibatch(
                    part[owner == ranks.rank, :3], len(part), int(executed.sum()), int(np.bincount(owner).max())
                )

    def split(self, minibatch: Minibatch, size: int) -> list[np.ndarray]:
        """This rank's rows in micro-batches. Every rank gets equally many, since each costs collectives, so some may
        be empty."""
        return np.array_split(minibatch.rows, math.ceil(minibatch.largest_share / size))

    def read(self, rows: np.ndarray, at_least: int = 1) -> TensorDict:
        """Grouped by iteration, oldest first, and then filled up with rows of no weight."""
        parts = []
        for iteration in np.unique(rows[:, 0]):
            steps = self.iterations[iteration]
            parts.append(steps.data[steps.index(rows[rows[:, 0] == iteration, 1:])])
        if len(rows) < at_least:
            corner = torch.zeros(at_least - len(rows), dtype=torch.long)
            parts.append(self.iterations[max(self.iterations)].data[corner, corner])
            parts[-1]["executed"].zero_()
        return parts[0] if len(parts) == 1 else TensorDict.cat(parts)

    def _table(self, rank: int) -> np.ndarray:
        """[n, 5]: iteration, episode, chunk, executed actions and rank."""
        rows = [
            (iteration, steps.episodes[episode], chunk, executed, rank)
            for iteration, steps in self.iterations.items()
            for episode, counts in enumerate(steps.data["executed"].tolist())
            for chunk, executed in enumerate(counts)
            if executed
        ]
        return np.array(rows, np.int64).reshape(-1, 5)

    def export(self) -> dict[str, Tensor]:
        """The rows that the next iteration will still sample, keyed `iteration/column`."""
        table, tensors = self._table(0), {}
        for iteration in np.unique(table[table[:, 0] > max(self.iterations) + 1 - self.keep, 0]):
            rows = table[table[:, 0] == iteration, :3]
            tensors[f"{iteration}/place"] = torch.tensor(rows[:, 1:])
            tensors |= {f"{iteration}/{key}": column for key, column in self.read(rows).items()}
        return tensors

    def restore(self, exports: list[dict[str, Tensor]]) -> None:
        """Take over what any number of ranks exported."""
        for iteration in sorted({int(key.split("/")[0]) for export in exports for key in export}):
            prefix = f"{iteration}/"
            parts = [{k.removeprefix(prefix): v for k, v in one.items() if k.startswith(prefix)} for one in exports]
            rows = TensorDict.cat([TensorDict(part, batch_size=len(part["place"])) for part in parts if part])
            place = rows.pop("place")
            episodes, local = place[:, 0].unique(return_inverse=True)
            steps = self.begin(iteration, episodes.tolist(), int(place[:, 1].max()) + 1)
            steps.write(list(zip(local.tolist(), place[:, 1].tolist(), strict=True)), dict(rows.items()))
