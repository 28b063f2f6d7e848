"""The replay buffer, which keeps the last iterations' rollouts and deals their rows out in minibatches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.rollout.storage import RolloutStorage
from vla_rl.runtime.ranks import Ranks

# An entry of the index of rows: where the row is, and how long its episode was.
ROW = np.dtype(
    [(name, np.int64) for name in ("iteration", "episode", "chunk", "rank", "episode_actions", "episode_chunks")]
)


class Minibatch(NamedTuple):
    all_rows: np.ndarray  # of `ROW`, over all ranks
    positions: np.ndarray  # where this rank's are among them

    @property
    def rows(self) -> np.ndarray:
        return self.all_rows[self.positions]

    def split(self, size: int) -> list["Minibatch"]:
        """Cut this rank's rows into micro-batches of at most `size`.

        Every rank gets equally many, since each costs collectives. Some may therefore be empty.
        """
        most_rows = np.bincount(self.all_rows["rank"]).max()
        parts = np.array_split(self.positions, math.ceil(most_rows / size))
        return [Minibatch(self.all_rows, positions) for positions in parts]


class ReplayBuffer:
    """Keeps the last `keep` iterations.

    The algorithm gives each a column `executed`: how many of a row's actions are trained on. A row with none is never
    sampled.
    """

    def __init__(self, keep: int, memory_bytes: float, spill_dir: Path) -> None:
        self.keep = keep
        self.iterations: dict[int, RolloutStorage] = {}
        self._memory_bytes = memory_bytes
        self._spill_dir = spill_dir

    @property
    def newest(self) -> RolloutStorage:
        return self.iterations[max(self.iterations)]

    def add_iteration(self, iteration: int, max_episodes: int, max_chunks: int) -> RolloutStorage:
        """Make room for an iteration, and drop those that are too old."""
        self.iterations = {kept: storage for kept, storage in self.iterations.items() if kept > iteration - self.keep}
        storage = RolloutStorage(max_episodes, max_chunks, self._memory_bytes / self.keep, self._spill_dir)
        self.iterations[iteration] = storage
        return storage

    def sample(
        self,
        minibatches: int,
        rng: np.random.Generator,
        ranks: Ranks,
        since: int = 0,
        episodes: np.ndarray | None = None,
    ) -> Iterator[Minibatch]:
        """Make one shuffled pass over all ranks' rows, or over those of some episodes `since` an iteration.

        The minibatches are the same for any number of ranks.
        """
        rows = np.concatenate(ranks.all_gather(self._index(ranks.rank)))
        rows = rows[rows["iteration"] >= since]
        if episodes is not None:
            rows = rows[np.isin(rows["episode"], episodes)]
        rows = rows[np.lexsort((rows["chunk"], rows["episode"], rows["iteration"]))]
        rows = rows[rng.permutation(len(rows))]
        for part in np.array_split(rows, max(1, min(minibatches, len(rows)))):
            if len(part):
                in_read_order = part[np.argsort(part["iteration"], kind="stable")]
                yield Minibatch(in_read_order, np.flatnonzero(in_read_order["rank"] == ranks.rank))

    def read(self, rows: np.ndarray, columns: Sequence[str], at_least: int = 0) -> TensorDict:
        """Return the rows grouped by iteration, oldest first, and then padding whose `executed` is 0."""
        self._match_prompt_widths()
        parts = []
        for iteration in np.unique(rows["iteration"]):
            storage = self.iterations[iteration]
            selected = rows[rows["iteration"] == iteration]
            parts.append(storage.data.select(*columns)[storage.index(selected["episode"], selected["chunk"])])
        if len(rows) < at_least or not parts:
            parts.append(self._padding(at_least - len(rows), columns))
        return parts[0] if len(parts) == 1 else TensorDict.cat(parts)

    def used_bytes(self) -> int:
        """Return the size of the rows that have been written, in memory or spilled."""
        return sum(storage.used_bytes for storage in self.iterations.values())

    def export(self, columns: Sequence[str]) -> dict[str, Tensor]:
        """Return the rows that the next iteration will still sample, keyed `iteration/column`."""
        index = self._index(rank=0)
        next_iteration = max(self.iterations) + 1
        index = index[index["iteration"] > next_iteration - self.keep]
        tensors = {}
        for iteration in np.unique(index["iteration"]):
            rows = index[index["iteration"] == iteration]
            tensors[f"{iteration}/place"] = torch.from_numpy(np.stack([rows["episode"], rows["chunk"]], axis=1))
            for key, column in self.read(rows, columns).items():
                tensors[f"{iteration}/{key}"] = column
        return tensors

    def restore(self, exports: list[dict[str, Tensor]]) -> None:
        """Take over what any number of ranks exported."""
        parts: dict[int, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for export in exports:
            for name, column in export.items():
                number, _, key = name.partition("/")
                parts[int(number)][key].append(column)
        for iteration in sorted(parts):
            columns = {key: torch.cat(pieces) for key, pieces in parts[iteration].items()}
            episodes, chunks = columns.pop("place").T
            numbers, local_episodes = episodes.unique(return_inverse=True)
            storage = self.add_iteration(iteration, len(numbers), int(chunks.max()) + 1)
            storage.add_episodes(numbers.tolist())
            storage.write(list(zip(local_episodes.tolist(), chunks.tolist(), strict=True)), columns)

    def _match_prompt_widths(self) -> None:
        width = max(storage.prompt_width for storage in self.iterations.values())
        for storage in self.iterations.values():
            storage.widen_prompts(width)

    def _padding(self, count: int, columns: Sequence[str]) -> TensorDict:
        """Return copies of the newest iteration's first row, marked so that nothing is learned from them."""
        episodes = torch.zeros(count, dtype=torch.long)
        chunks = torch.zeros(count, dtype=torch.long)
        padding = self.newest.data.select(*columns)[episodes, chunks]
        padding["executed"] = torch.zeros(count, dtype=torch.long)
        return padding

    def _index(self, rank: int) -> np.ndarray:
        """List this rank's rows that are trained on."""
        indices = []
        for iteration, storage in self.iterations.items():
            executed = storage.data["executed"].numpy()
            episodes, chunks = executed.nonzero()
            index = np.empty(len(episodes), ROW)
            index["iteration"] = iteration
            index["episode"] = storage.episode_ids[episodes]
            index["chunk"] = chunks
            index["rank"] = rank
            index["episode_actions"] = executed.sum(1)[episodes]
            index["episode_chunks"] = (executed > 0).sum(1)[episodes]
            indices.append(index)
        return np.concatenate(indices)
