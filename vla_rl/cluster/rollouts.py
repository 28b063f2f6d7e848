"""Rollout actors, which collect with a copy of the policy while the ranks update, and a rank's dealings with them."""

import math
import secrets
import tempfile
from collections.abc import Callable
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import torch.distributed as dist

from vla_rl.cluster.member import CONTROL, ClusterActor, results
from vla_rl.cluster.weight_sync import WeightReceiver, buckets
from vla_rl.learner.sharding import full_tensor
from vla_rl.policies.agent import Agent
from vla_rl.rollout.collector import Progress
from vla_rl.rollout.rollouts import RolloutSpec
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import release_memory
from vla_rl.runtime.profiling import Seconds, timing
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.pool.base import Usage
from vla_rl.sim.protocol import Episode


def _broadcast_group(meeting: str, member: int, members: int, timeout_s: float) -> Any:
    """The first rank and the actors. gloo on every device, since an update is put together in host memory anyway."""
    return dist.ProcessGroupGloo(dist.FileStore(meeting, -1), member, members, timedelta(seconds=timeout_s))


class _Packed(NamedTuple):
    """A tensor as bytes. Ray copies NumPy much faster than torch, and NumPy has no bfloat16."""

    content: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Packed":
        return cls(tensor.flatten().view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))

    def unpack(self) -> torch.Tensor:
        return torch.tensor(self.content).view(self.dtype).view(self.shape)


class RolloutActor(ClusterActor):
    def open(self, spec: RolloutSpec, build_agent: Callable[[], Agent]) -> Exception | None:
        def work() -> None:
            agent = build_agent()
            agent.read_weights(torch.device(self.ranks.device or "cpu"))
            self._inbox = WeightReceiver(agent.acting_weights())
            self._collector, self._pool = spec.open_collector(agent, self.ranks)
            self._settings = spec.settings
            self._chunk = agent.policy.chunk

        return self.attempt(work)

    def join(self, meeting: str, timeout_s: float) -> None:
        self._group = _broadcast_group(meeting, 1 + self.ranks.rank, 1 + self.ranks.world_size, timeout_s)

    @ray.method(concurrency_group=CONTROL)
    def receive(self, version: int, offset: int, bucket: np.ndarray | int) -> None:
        """A number is the size of a bucket that is being broadcast."""
        if isinstance(bucket, int):
            self._group.broadcast(values := torch.empty(bucket), 0).wait()
        else:
            values = torch.tensor(bucket)
        self._inbox.receive(version, offset, values)

    def collect(self, episodes: list[Episode]) -> Any:
        """The trajectories, the places and columns of their rows, and their cost."""

        def work() -> tuple[list[Trajectory], list[tuple[int, int]], dict[str, _Packed], Usage]:
            chunks = math.ceil(max(episode.max_steps for episode in episodes) / self._chunk)
            storage = RolloutStorage(len(episodes), chunks, math.inf, Path(tempfile.gettempdir()))
            storage.add_episodes(list(range(len(episodes))))
            played = self._collector.collect(
                episodes, self._settings.temperature, storage, refresh_weights=self._inbox.refresh
            )
            places = [(index, chunk) for index, one in enumerate(played) for chunk in range(len(one.chunks) + 1)]
            rows = storage.data[tuple(torch.tensor(places).T)]
            return (
                played,
                places,
                {key: _Packed.of(column) for key, column in rows.items()},
                self._collector.pop_usage(),
            )

        return self.attempt(work)

    def close(self) -> None:
        self._pool.close()
        del self._collector, self._inbox
        release_memory()


class ActorRollouts:
    """`rollout.rollouts.Rollouts`. Frames go from an actor to the rank that trains on them, not through the driver."""

    def __init__(self, spec: RolloutSpec, agent: Agent, build_agent: Callable[[], Agent], ranks: Ranks) -> None:
        self._parameters, self._ranks, self._actors = agent.acting_weights(), ranks, ranks.actors
        self._timeout_s, self._bucket = spec.pool.faults.timeout_s, int(spec.settings.bucket_mib * 2**18)
        self._pending: dict[tuple[Episode, ...], list[Any]] = {}
        self._group, self._seconds, self._usages = None, Seconds(float), list[Usage]()
        if ranks.is_main:
            results([actor.open.remote(spec, build_agent) for actor in self._actors], self._timeout_s)
            if spec.settings.sync == "broadcast":
                meeting = f"{ranks.rendezvous_file}-{secrets.token_hex(4)}"
                joined = [actor.join.remote(meeting, self._timeout_s) for actor in self._actors]
                self._group = _broadcast_group(meeting, 0, 1 + len(self._actors), self._timeout_s)
                results(joined, self._timeout_s)

    def sync_weights(self, version: int) -> None:
        """Returns when every actor holds the whole update, so that none can begin another batch without it."""
        tensors, offset = (full_tensor(parameter) for parameter in self._parameters), 0
        for bucket in buckets(tensors, self._bucket) if self._ranks.is_main else ():
            content = len(bucket) if self._group else ray.put(bucket.numpy())
            received = [actor.receive.remote(version, offset, content) for actor in self._actors]
            if self._group:
                self._group.broadcast(bucket, 0).wait()
            results(received, self._timeout_s)
            offset += len(bucket)
        for _ in tensors:  # the other ranks only take part in gathering them
            pass
        self._ranks.barrier()

    def prefetch(self, episodes: list[Episode]) -> None:
        if tuple(episodes) not in self._pending:
            mine = self._ranks.shard(list(range(len(episodes))))
            parts = groupby(mine, lambda index: self._actors[index * len(self._actors) // len(episodes)])
            self._pending[tuple(episodes)] = [
                actor.collect.remote([episodes[index] for index in part]) for actor, part in parts
            ]

    def collect(self, episodes: list[Episode], storage: RolloutStorage, progress: Progress) -> list[Trajectory]:
        self.prefetch(episodes)
        trajectories, total = list[Trajectory](), len(self._ranks.shard(episodes))
        for part in self._pending.pop(tuple(episodes)):
            progress(len(trajectories), total)
            with timing(self._seconds, "idle"):
                ((played, places, columns, usage),) = results([part], self._timeout_s)
            self._usages.append(usage)
            places = [(len(trajectories) + index, chunk) for index, chunk in places]
            storage.write(places, {key: column.unpack() for key, column in columns.items()})
            trajectories += [_owning_its_arrays(one) for one in played]
        progress(total, total)
        return trajectories

    def finish_iteration(self) -> Usage:
        """Times are the actors' mean, except that `idle` is this rank's wait for them."""
        usages, serving = self._usages, max(1, len(self._actors) / self._ranks.world_size)
        seconds = {name: sum(one.seconds[name] for one in usages) / serving for name in usages[0].seconds}
        seconds |= self._seconds
        self._seconds, self._usages = Seconds(float), []
        return Usage(seconds, max(one.simulator_bytes for one in usages))

    def close(self) -> None:
        if self._ranks.is_main:
            results([actor.close.remote() for actor in self._actors], self._timeout_s)


def _owning_its_arrays(trajectory: Trajectory) -> Trajectory:
    """As they arrive, they are read-only and pin the frames in the object store."""
    trajectory.chunks = [chunk.copy() for chunk in trajectory.chunks]
    return trajectory
