"""Where one iteration's observations and actions are kept. A row is one chunk of one episode."""

import mmap
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.policies.prefix_cache import PrefixCache, PrefixOutput
from vla_rl.policies.prompts import widen
from vla_rl.rollout.spill_file import SpillFile

# The large columns. They are read only where they were written: even reading a hole takes room on some file systems.
_SPILLED_COLUMNS = ("images", "choice")
ROBOT_STATE = "robot_state"  # a column only where `state` is translated between suites' statistics


class RolloutStorage:
    """One rank's episodes of one iteration, as a TensorDict [episodes, chunks + 1].

    The row after an episode's last chunk holds its final observation. Room is reserved for episodes of full length,
    but pages that are never written cost neither memory nor disk.

    The collector writes `images`, `state`, `prompt`, `choice`, `behaviour_logp`, `value` and `version`. The algorithm
    adds its own columns beside them, and changes none of these. `prefixes` has the frozen prefix's output for some
    rows, by the episode's number and the chunk.
    """

    def __init__(self, max_episodes: int, max_chunks: int, memory_bytes: float, spill_dir: Path) -> None:
        self.episode_ids = np.zeros(0, np.int64)  # their numbers within the iteration, over all ranks
        self.max_chunks = max_chunks
        self.data = TensorDict(batch_size=[max_episodes, max_chunks + 1])
        self.prefixes = PrefixCache()
        self.spilled = False
        self.used_bytes = 0
        self._memory_bytes = memory_bytes
        self._spill_dir = spill_dir
        self._spill_files: dict[str, SpillFile] = {}
        self._round_start = 0

    def add_episodes(self, numbers: list[int]) -> None:
        """Begin a round of collecting. `write` and `episode_rows` count episodes from the first of these."""
        self._round_start = len(self.episode_ids)
        self.episode_ids = np.concatenate([self.episode_ids, np.array(numbers, np.int64)])

    def write(self, positions: list[tuple[int, int]], columns: dict[str, Tensor]) -> None:
        """Put each column's rows at their (episode, chunk) positions. The first write allocates a column."""
        new_columns = {key: column[0] for key, column in columns.items() if key not in self.data}
        if new_columns:
            self._allocate(new_columns)
        if "prompt" in columns:
            self.widen_prompts(columns["prompt"].shape[1])
            columns = columns | {"prompt": widen(columns["prompt"], self.prompt_width)}
        episodes, chunks = torch.tensor(positions).T
        for key, column in columns.items():
            if key in self._spill_files:
                rows = (self._round_start + episodes) * (self.max_chunks + 1) + chunks
                for row, values in zip(rows.tolist(), column, strict=True):
                    self._spill_files[key].write(row, values)
            else:
                self.data.get(key)[self._round_start + episodes, chunks] = column
            self.used_bytes += column.nbytes

    def write_prefix(self, position: tuple[int, int], output: PrefixOutput) -> None:
        episode, chunk = position
        number = int(self.episode_ids[self._round_start + episode])
        self.prefixes.put((number, chunk), output)

    @property
    def prompt_width(self) -> int:
        return self.data["prompt"].shape[2] if "prompt" in self.data else 0

    def widen_prompts(self, width: int) -> None:
        """Make room for an instruction that is longer than the earlier ones."""
        if 0 < self.prompt_width < width:
            self.data["prompt"] = widen(self.data["prompt"], width)

    def episode_rows(self, key: str, episode: int) -> Tensor:
        """Return a view of one column for an episode of the latest round."""
        return self.data.get(key)[self._round_start + episode]

    def add_columns(self, columns: TensorDict) -> None:
        """Take this rank's part of columns [episodes, chunks] that cover all ranks' episodes."""
        for key, column in columns[torch.from_numpy(self.episode_ids)].items():
            episodes, chunks, *row_shape = column.shape
            self.data[key] = column.new_zeros(*self.data.shape, *row_shape)
            self.data[key][:episodes, :chunks] = column

    def index(self, episodes: np.ndarray, chunks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return where in `data` some rows are, from their episodes' numbers and their chunks."""
        return torch.from_numpy(np.searchsorted(self.episode_ids, episodes)), torch.from_numpy(chunks.copy())

    def _allocate(self, example_rows: dict[str, Tensor]) -> None:
        rows = self.data.numel()
        row_bytes = sum(example.nbytes for example in example_rows.values())
        self.spilled |= rows * row_bytes > self._memory_bytes
        for key, example in example_rows.items():
            if example.nbytes:
                memory = torch.frombuffer(self._map_zeros(key, rows, example.nbytes), dtype=example.dtype)
            else:  # the state of a robot that has none
                memory = example.new_empty(0)
            self.data[key] = memory.view(*self.data.shape, *example.shape)

    def _map_zeros(self, key: str, rows: int, row_bytes: int) -> mmap.mmap:
        if not (self.spilled and key in _SPILLED_COLUMNS):
            return mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE)
        self._spill_files[key] = SpillFile(self._spill_dir, rows, row_bytes)
        return self._spill_files[key].memory
