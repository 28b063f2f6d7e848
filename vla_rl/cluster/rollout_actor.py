"""A rollout actor, which collects episodes with its own copy of the policy while the ranks update."""

import itertools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import ray
import torch

from vla_rl.cluster.actor import CONTROL_GROUP, ClusterActor
from vla_rl.cluster.weight_sync import SENDER_RANK, WeightReceiver, join_broadcast_group
from vla_rl.policies.agent import Agent
from vla_rl.policies.prefix_cache import PrefixOutput
from vla_rl.rollout.rollouts import RolloutSpec
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import release_memory
from vla_rl.sim.pool.base import Usage
from vla_rl.sim.protocol import Episode

_PIECE_BYTES = 64 * 2**20


class PackedTensor(NamedTuple):
    """A tensor as bytes. Ray copies NumPy arrays much faster than tensors, and NumPy has no bfloat16."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def pack(cls, tensor: torch.Tensor) -> Self:
        data = tensor.flatten().view(torch.uint8).numpy()
        return cls(data, tensor.dtype, tuple(tensor.shape))

    def unpack(self) -> torch.Tensor:
        if not self.data.size:  # the state of a robot that has none
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.tensor(self.data).view(self.dtype).view(self.shape)


class RolloutBatch(NamedTuple):
    """What an actor sends back for one call of `collect`."""

    trajectories: list[Trajectory]
    positions: list[tuple[int, int]]  # of each row: the index of its episode in this batch, and of its chunk
    columns: dict[str, PackedTensor]  # each [rows, ...]
    number: int  # for `pop_prefixes`
    usage: Usage


class RolloutActor(ClusterActor):
    """The ranks call these methods remotely, through `rollouts.ActorRollouts`."""

    def open(self, spec: RolloutSpec, build_agent: Callable[[], Agent]) -> Exception | None:
        """Load the agent and start the simulators."""
        return self.try_call(self._open, spec, build_agent)

    def _open(self, spec: RolloutSpec, build_agent: Callable[[], Agent]) -> None:
        agent = build_agent()
        agent.read_weights(self.device)
        self._receiver = WeightReceiver(agent.acting_weights())
        self._collector, self._pool = spec.open_collector(agent, self.ranks)
        self._temperature = spec.settings.temperature
        self._chunk_size = agent.policy.chunk
        self._batch_numbers = itertools.count()
        self._prefixes: dict[int, dict[Any, PrefixOutput]] = {}  # by batch, until its rank has fetched them

    def join_broadcast(self, rendezvous_file: str, timeout_s: float) -> None:
        group_rank = 1 + self.ranks.rank  # the sender comes first
        self._broadcast_group = join_broadcast_group(rendezvous_file, group_rank, self.ranks.world_size, timeout_s)

    @ray.method(concurrency_group=CONTROL_GROUP)
    def receive_bucket(self, version: int, offset: int, bucket: np.ndarray) -> None:
        """Take a bucket of weights from Ray's object store."""
        self._receiver.receive(version, offset, torch.tensor(bucket))

    @ray.method(concurrency_group=CONTROL_GROUP)
    def receive_broadcast(self, version: int, offset: int, size: int) -> None:
        """Take a bucket of `size` weights that the main rank is broadcasting."""
        bucket = torch.empty(size)
        self._broadcast_group.broadcast(bucket, SENDER_RANK).wait()
        self._receiver.receive(version, offset, bucket)

    def collect(self, episodes: list[Episode]) -> RolloutBatch | Exception:
        return self.try_call(self._collect, episodes)

    def _collect(self, episodes: list[Episode]) -> RolloutBatch:
        max_steps = max(episode.max_steps for episode in episodes)
        max_chunks = math.ceil(max_steps / self._chunk_size)
        storage = RolloutStorage(len(episodes), max_chunks, math.inf, Path(tempfile.gettempdir()))
        storage.add_episodes(list(range(len(episodes))))
        trajectories = self._collector.collect(
            episodes, self._temperature, storage, refresh_weights=self._receiver.refresh
        )

        # Only the rows that were written are sent: one for each chunk, and one for the final observation.
        positions = []
        for index, trajectory in enumerate(trajectories):
            positions += [(index, chunk) for chunk in range(len(trajectory.chunks) + 1)]
        episode_indices, chunk_indices = torch.tensor(positions).T
        rows = storage.data[episode_indices, chunk_indices]
        columns = {key: PackedTensor.pack(column) for key, column in rows.items()}
        number = next(self._batch_numbers)
        self._prefixes[number] = storage.prefixes.rows
        return RolloutBatch(trajectories, positions, columns, number, self._collector.pop_usage())

    def evaluate(self, episodes: list[Episode], temperature: float) -> list[Trajectory] | Exception:
        return self.try_call(self._evaluate, episodes, temperature)

    def _evaluate(self, episodes: list[Episode], temperature: float) -> list[Trajectory]:
        trajectories = self._collector.collect(episodes, temperature, refresh_weights=self._receiver.refresh)
        self._collector.pop_usage()  # so that it is not counted as training's
        return trajectories

    @ray.method(concurrency_group=CONTROL_GROUP)
    def pop_prefixes(self, number: int) -> dict[Any, dict[str, PackedTensor]]:
        """Hand over some of a batch's stored prefixes by position, or none once all are gone.

        Together they can be many times the size of Ray's object store.
        """
        remaining = self._prefixes[number]
        piece = {}
        piece_bytes = 0
        while remaining and piece_bytes < _PIECE_BYTES:
            position, output = remaining.popitem()
            piece[position] = {name: PackedTensor.pack(tensor) for name, tensor in output.items()}
            piece_bytes += sum(tensor.nbytes for tensor in output.values())
        if not piece:
            del self._prefixes[number]
        return piece

    def close(self) -> None:
        """Stop the simulators and free the agent. The actor can be opened again for the next job."""
        self._pool.close()
        del self._collector, self._receiver, self._prefixes
        release_memory()
