"""A rank's side of collecting through rollout actors: it sends them weights and episodes, and gets their rows back."""

import secrets
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any

import ray
from torch import Tensor

from vla_rl.cluster.actor import get_results
from vla_rl.cluster.rollout_actor import RolloutBatch
from vla_rl.cluster.weight_sync import SENDER_RANK, buckets, join_broadcast_group
from vla_rl.learner.sharded_tensors import full_tensor
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Progress
from vla_rl.rollout.rollouts import RolloutSpec
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.profiling import Seconds, timing
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.base import Usage
from vla_rl.sim.protocol import Episode

_FLOATS_PER_MIB = 2**20 // 4


class ActorRollouts:
    """Implements `Rollouts`. Frames go from an actor straight to the rank that trains on them, not via the driver."""

    def __init__(self, spec: RolloutSpec, agent: Agent, build_agent: Callable[[], Agent], ranks: Ranks) -> None:
        self._parameters = agent.acting_weights()
        self._ranks = ranks
        self._actors = ranks.actors
        self._timeout_s = spec.pool.faults.timeout_s
        self._episodes_per_iteration = spec.settings.episodes
        self._bucket_size = int(spec.settings.bucket_mib * _FLOATS_PER_MIB)
        self._broadcast_group: Any = None
        self._pending: dict[tuple[Episode, ...], list[Any]] = {}  # the actors and calls for this rank's shard
        self._seconds = Seconds(float)
        self._actor_usages: list[Usage] = []
        if ranks.is_main:
            get_results([actor.open.remote(spec, build_agent) for actor in self._actors], self._timeout_s)
            if spec.settings.sync == "broadcast":
                self._open_broadcast_group()

    def _open_broadcast_group(self) -> None:
        rendezvous_file = f"{self._ranks.rendezvous_file}-{secrets.token_hex(4)}"
        calls = [actor.join_broadcast.remote(rendezvous_file, self._timeout_s) for actor in self._actors]
        self._broadcast_group = join_broadcast_group(rendezvous_file, SENDER_RANK, len(self._actors), self._timeout_s)
        get_results(calls, self._timeout_s)

    def sync_weights(self, version: int) -> None:
        """Return only when every actor holds the whole update, so that none can begin another batch without it."""
        if self._ranks.is_main:
            tensors = (full_tensor(parameter) for parameter in self._parameters)
            offset = 0
            for bucket in buckets(tensors, self._bucket_size):
                self._send_bucket(version, offset, bucket)
                offset += len(bucket)
        else:
            for parameter in self._parameters:
                full_tensor(parameter)  # gathering is a collective, so every rank must take part
        self._ranks.barrier()

    def _send_bucket(self, version: int, offset: int, bucket: Tensor) -> None:
        if self._broadcast_group is None:
            stored_bucket = ray.put(bucket.numpy())
            calls = [actor.receive_bucket.remote(version, offset, stored_bucket) for actor in self._actors]
        else:
            calls = [actor.receive_broadcast.remote(version, offset, len(bucket)) for actor in self._actors]
            self._broadcast_group.broadcast(bucket, SENDER_RANK).wait()
        get_results(calls, self._timeout_s)

    def prefetch(self, episodes: list[Episode]) -> None:
        key = tuple(episodes)
        if key not in self._pending:
            self._pending[key] = [(actor, actor.collect.remote(part)) for actor, part in self._assign(episodes)]

    def _assign(self, episodes: list[Episode]) -> Iterator[tuple[Any, list[Episode]]]:
        """Yield this rank's shard, by actor. All ranks' episodes are split over the actors in even runs."""

        def actor_index(episode_index: int) -> int:
            return episode_index * len(self._actors) // len(episodes)

        shard_indices = self._ranks.shard(list(range(len(episodes))))
        for actor, indices in groupby(shard_indices, actor_index):
            yield self._actors[actor], [episodes[index] for index in indices]

    def evaluate(
        self, episodes: list[Episode], temperature: float, version: int, progress: Progress
    ) -> list[Trajectory]:
        """Evaluate in batches of an iteration's size, so that each finishes within `faults.timeout_s`."""
        self.sync_weights(version)
        trajectories: list[Trajectory] = []
        for first in range(0, len(episodes), self._episodes_per_iteration):
            progress(first, len(episodes))
            piece = episodes[first : first + self._episodes_per_iteration]
            calls = [actor.evaluate.remote(part, temperature) for actor, part in self._assign(piece)]
            trajectories += chain.from_iterable(get_results(calls, self._timeout_s))
        progress(len(episodes), len(episodes))
        return trajectories

    def collect(self, episodes: list[Episode], storage: RolloutStorage, progress: Progress) -> list[Trajectory]:
        self.prefetch(episodes)
        total = len(self._ranks.shard(episodes))
        trajectories: list[Trajectory] = []
        for actor, call in self._pending.pop(tuple(episodes)):
            progress(len(trajectories), total)
            with timing(self._seconds, "idle"):
                (batch,) = get_results([call], self._timeout_s)
            self._actor_usages.append(batch.usage)
            _write_rows(batch, storage, first_episode=len(trajectories))
            self._fetch_prefixes(actor, batch, storage, first_episode=len(trajectories))
            for trajectory in batch.trajectories:
                # The arrays that arrive are read-only, and would pin the batch's frames in the object store.
                trajectory.chunks = [chunk.copy() for chunk in trajectory.chunks]
                trajectories.append(trajectory)
        progress(total, total)
        return trajectories

    def _fetch_prefixes(self, actor: Any, batch: RolloutBatch, storage: RolloutStorage, first_episode: int) -> None:
        while piece := ray.get(actor.pop_prefixes.remote(batch.number), timeout=self._timeout_s):
            for (episode, chunk), packed in piece.items():
                output = {name: tensor.unpack() for name, tensor in packed.items()}
                storage.write_prefix((first_episode + episode, chunk), output)

    def finish_iteration(self) -> Usage:
        """Return the actors' mean times, except that `idle` is how long this rank waited for them."""
        usages = self._actor_usages
        actors_per_rank = max(1, len(self._actors) / self._ranks.world_size)
        seconds = {}
        for phase in usages[0].seconds:
            seconds[phase] = sum(usage.seconds[phase] for usage in usages) / actors_per_rank
        seconds |= self._seconds
        simulator_bytes = max(usage.simulator_bytes for usage in usages)

        self._seconds = Seconds(float)
        self._actor_usages = []
        return Usage(seconds, simulator_bytes)

    def close(self) -> None:
        if self._ranks.is_main:
            get_results([actor.close.remote() for actor in self._actors], self._timeout_s)


def _write_rows(batch: RolloutBatch, storage: RolloutStorage, first_episode: int) -> None:
    """Store a batch's rows. `first_episode` is the index of its first episode in this rank's shard."""
    positions = [(first_episode + episode, chunk) for episode, chunk in batch.positions]
    columns = {key: column.unpack() for key, column in batch.columns.items()}
    storage.write(positions, columns)
