"""The replay buffer, which keeps the last iterations' rollouts and deals their rows out in minibatches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.policies.prefix_cache import PrefixCache, PrefixOutput
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.runtime.ranks import Ranks

# An entry of the index of rows: where the row is, how long its episode was, and whether its frozen prefix is stored.
_ROW_NUMBERS = ("iteration", "episode", "chunk", "rank", "episode_actions", "episode_chunks")
ROW = np.dtype([*((name, np.int64) for name in _ROW_NUMBERS), ("has_prefix", bool)], align=True)


class Minibatch(NamedTuple):
    all_rows: np.ndarray  # of `ROW`, over all ranks
    positions: np.ndarray  # where those that this rank holds are among them
    epoch_has_prefix: np.ndarray  # `has_prefix` of all the rows in the buffer

    @property
    def rows(self) -> np.ndarray:
        return self.all_rows[self.positions]

    def first(self, count: int) -> "Minibatch":
        return Minibatch(self.all_rows[:count], self.positions[self.positions < count], self.epoch_has_prefix)

    def select(self, indices: np.ndarray) -> "Minibatch":
        """Keep the rows at ascending `indices` of `all_rows`."""
        positions = np.flatnonzero(np.isin(indices, self.positions))
        return Minibatch(self.all_rows[indices], positions, self.epoch_has_prefix)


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
        for storage in self.iterations.values():
            storage.prefixes = PrefixCache()  # a save holds none, and a resumed run must compute as this one does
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
        epoch_has_prefix = rows["has_prefix"]
        self._match_shapes(ranks)
        rows = rows[rows["iteration"] >= since]
        if episodes is not None:
            rows = rows[np.isin(rows["episode"], episodes)]
        rows = rows[np.lexsort((rows["chunk"], rows["episode"], rows["iteration"]))]
        rows = rows[rng.permutation(len(rows))]
        for part in np.array_split(rows, max(1, min(minibatches, len(rows)))):
            if len(part):
                in_read_order = part[np.argsort(part["iteration"], kind="stable")]
                yield Minibatch(in_read_order, np.flatnonzero(in_read_order["rank"] == ranks.rank), epoch_has_prefix)

    def read(self, rows: np.ndarray, columns: Sequence[str]) -> TensorDict:
        """Return some of this rank's rows, in their order."""
        self._widen_prompts(self._prompt_width())
        if not len(rows):
            return self.newest.data.select(*columns)[:0, 0].clone()
        parts = []
        changes_of_iteration = np.flatnonzero(np.diff(rows["iteration"])) + 1
        for selected in np.split(rows, changes_of_iteration):
            storage = self.iterations[selected["iteration"][0]]
            parts.append(storage.data.select(*columns)[storage.index(selected["episode"], selected["chunk"])])
        return parts[0] if len(parts) == 1 else TensorDict.cat(parts)

    def read_prefixes(self, rows: np.ndarray, device: torch.device) -> PrefixOutput:
        """Return the frozen prefix's output for some of this rank's rows that have `has_prefix`."""
        return self.newest.prefixes.get(rows[["episode", "chunk"]].tolist(), device)

    def used_bytes(self) -> int:
        """Return the size of the rows that have been written, in memory or spilled."""
        return sum(storage.used_bytes + storage.prefixes.used_bytes for storage in self.iterations.values())

    def export(self, columns: Sequence[str]) -> dict[str, Tensor]:
        """Return the rows that the next iteration will still sample, keyed `iteration/column`."""
        if not self.iterations:  # as in a fork's first save
            return {}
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
            # A save of format 1 has no such column, and had no actor that could lag.
            columns.setdefault("version", torch.full_like(episodes, iteration - 1))
            numbers, local_episodes = episodes.unique(return_inverse=True)
            storage = self.add_iteration(iteration, len(numbers), int(chunks.max()) + 1)
            storage.add_episodes(numbers.tolist())
            storage.write(list(zip(local_episodes.tolist(), chunks.tolist(), strict=True)), columns)

    def _prompt_width(self) -> int:
        return max(storage.prompt_width for storage in self.iterations.values())

    def _widen_prompts(self, width: int) -> None:
        for storage in self.iterations.values():
            storage.widen_prompts(width)

    def _match_shapes(self, ranks: Ranks) -> None:
        """Give rows the same shape on every rank, so that one rank can run another's."""
        prefixes = self.newest.prefixes
        for prompt_width, layout in ranks.all_gather((self._prompt_width(), dict(prefixes.layout))):
            self._widen_prompts(prompt_width)
            prefixes.widen(layout)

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
            index["has_prefix"] = [key in storage.prefixes.rows for key in index[["episode", "chunk"]].tolist()]
            indices.append(index)
        return np.concatenate(indices)
