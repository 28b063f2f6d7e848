"""The replay buffer. A row is one chunk: what the policy saw, what it chose and how that turned out."""

import math
import mmap
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.ranks import Ranks


class Steps:
    """One rank's episodes of one iteration, as a TensorDict [episodes, chunks + 1]. The row after an episode's last
    chunk holds its final observation.

    Room is reserved for episodes of full length, but pages that are never written cost neither memory nor disk.
    """

    def __init__(self, episodes: list[int], chunks: int, memory_bytes: float, spill_dir: Path, room: int = 0) -> None:
        self.episodes = list(episodes)  # their numbers within the iteration, over all ranks
        self.chunks, self.data = chunks, TensorDict(batch_size=[max(room, len(episodes)), chunks + 1])
        self.spilled, self.used_bytes = False, 0
        self._memory_bytes, self._spill_dir, self._first = memory_bytes, spill_dir, 0

    def extend(self, episodes: list[int]) -> None:
        """Take more episodes into the spare `room`. `write` then counts from the first of them."""
        self._first = len(self.episodes)
        self.episodes += episodes

    def write(self, places: list[tuple[int, int]], columns: dict[str, Tensor]) -> None:
        """Put each column's rows at their (episode, chunk) places. The first write sets shapes and dtypes."""
        if new := {key: column[0] for key, column in columns.items() if key not in self.data}:
            self._reserve(new)
        episodes, chunks = torch.tensor(places).T
        for key, column in columns.items():
            self.data.get(key)[self._first + episodes, chunks] = column
            self.used_bytes += column.nbytes

    def assign(self, columns: TensorDict) -> None:
        """Take this rank's part of columns [episodes, chunks] that cover all ranks' episodes."""
        for key, column in columns[self.episodes].items():
            self.data[key] = column.new_zeros(*self.data.shape, *column.shape[2:])
            self.data[key][: len(column), : column.shape[1]] = column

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
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with tempfile.TemporaryFile(dir=self._spill_dir) as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)


class Minibatch(NamedTuple):
    rows: np.ndarray  # this rank's: [n, 3] of iteration, episode and chunk
    chunks: int  # over all ranks
    actions: int  # that were executed, over all ranks
    largest_share: int  # the most rows that any rank has
    places: np.ndarray  # where this rank's rows are among all ranks'
    lengths: np.ndarray  # [chunks, 2]: for all ranks' rows, the actions and the chunks of the row's episode


class ReplayBuffer:
    """Keeps the last `keep` iterations. Rows whose `executed` count is 0 are never sampled."""

    def __init__(self, keep: int, memory_bytes: float, spill_dir: Path) -> None:
        self.keep = keep
        self.iterations: dict[int, Steps] = {}
        self._memory_bytes, self._spill_dir = memory_bytes, spill_dir

    def begin(self, iteration: int, episodes: list[int], chunks: int, room: int = 0) -> Steps:
        """Make room for an iteration, dropping those that are too old."""
        self.iterations = {number: steps for number, steps in self.iterations.items() if number > iteration - self.keep}
        self.iterations[iteration] = Steps(episodes, chunks, self._memory_bytes / self.keep, self._spill_dir, room)
        return self.iterations[iteration]

    def sample(
        self, minibatches: int, rng: np.random.Generator, ranks: Ranks, since: int = 0, only: np.ndarray | None = None
    ) -> Iterator[Minibatch]:
        """One shuffled pass over every rank's rows, or `only` those of some episodes. The minibatches are the same for
        any number of ranks."""
        table = np.concatenate(ranks.gather(self._table(ranks.rank)))
        table = table[(table[:, 0] >= since) & (only is None or np.isin(table[:, 1], only))]
        table = table[np.lexsort(table[:, 2::-1].T)]
        for part in np.array_split(rng.permutation(table), minibatches):
            if len(part):
                part = part[np.argsort(part[:, 0], kind="stable")]  # the order in which `read` gives them
                mine, share = np.flatnonzero(part[:, 4] == ranks.rank), int(np.bincount(part[:, 4]).max())
                yield Minibatch(part[mine, :3], len(part), int(part[:, 3].sum()), share, mine, part[:, 5:])

    def split(self, minibatch: Minibatch, size: int) -> list[np.ndarray]:
        """This rank's rows in micro-batches. Every rank gets equally many, since each costs collectives, so some may
        be empty."""
        return np.array_split(minibatch.rows, math.ceil(minibatch.largest_share / size))

    def read(self, rows: np.ndarray, at_least: int = 1, columns: Sequence[str] = ()) -> TensorDict:
        """Grouped by iteration, oldest first, and then filled up with rows of no weight. By default, every column."""
        data = {
            number: steps.data.select(*columns) if columns else steps.data for number, steps in self.iterations.items()
        }
        parts = [
            data[iteration][self.iterations[iteration].index(rows[rows[:, 0] == iteration, 1:])]
            for iteration in np.unique(rows[:, 0])
        ]
        if len(rows) < at_least or not parts:
            corner = torch.zeros(at_least - len(rows), dtype=torch.long)
            parts.append(data[max(data)][corner, corner])
            parts[-1]["executed"].zero_()
        return parts[0] if len(parts) == 1 else TensorDict.cat(parts)

    def used_bytes(self) -> int:
        """Of the rows that have been written, in memory or spilled."""
        return sum(steps.used_bytes for steps in self.iterations.values())

    def _table(self, rank: int) -> np.ndarray:
        """[n, 7]: iteration, episode, chunk, executed actions, rank, and the episode's actions and chunks."""
        tables = []
        for iteration, steps in self.iterations.items():
            executed = steps.data["executed"].numpy()
            episode, chunk = executed.nonzero()
            numbers, totals = np.array(steps.episodes, np.int64), (executed.sum(1), (executed > 0).sum(1))
            columns = iteration, numbers[episode], chunk, executed[episode, chunk], rank, *(t[episode] for t in totals)
            tables.append(np.stack(np.broadcast_arrays(*columns), axis=1))
        return np.concatenate(tables)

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
