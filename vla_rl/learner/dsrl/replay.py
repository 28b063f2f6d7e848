"""The replay buffer. A transition is one chunk: an observation, its noise, a reward and the next observation."""

from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.policies.flow import FlowPolicy
from vla_rl.policies.steering import SteeringObservation
from vla_rl.rewards.experience import Experience
from vla_rl.sim.protocol import Ending


class Transitions(NamedTuple):
    observation: SteeringObservation
    noise: Tensor
    reward: Tensor
    terminated: Tensor
    next_observation: SteeringObservation


class TransitionBuffer:
    """Has a row for each observation, in the order of time. Every row but an episode's last starts a transition."""

    def __init__(self, capacity: int) -> None:
        self.rows: TensorDict | None = None
        self._capacity = capacity
        self._starts = torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, episodes: list[TensorDict]) -> None:
        """Append the rows of some episodes, and drop the oldest beyond the capacity."""
        if not episodes:
            return
        earlier = [] if self.rows is None else [self.rows]
        self.rows = TensorDict.cat([*earlier, *episodes])[-self._capacity :]
        self._starts = self.rows["starts_transition"].nonzero()[:, 0]

    def has_reward(self) -> bool:
        """Return whether any transition that is kept earned a reward."""
        return self.rows is not None and bool(self.rows["earned"][self._starts].any())

    def vectors(self) -> Tensor:
        assert self.rows is not None
        return self.rows["vector"][self._starts]

    def sample(self, count: int, generator: torch.Generator, device: torch.device) -> Transitions:
        assert self.rows is not None
        starts = self._starts[torch.randint(len(self), (count,), generator=generator)]
        rows = self.rows[starts].to(device)
        next_rows = self.rows.select("vector", "pixels")[starts + 1].to(device)
        return Transitions(
            observation=SteeringObservation(rows["vector"], rows["pixels"]),
            noise=rows["noise"],
            reward=rows["earned"],
            terminated=rows["terminated"],
            next_observation=SteeringObservation(next_rows["vector"], next_rows["pixels"]),
        )


def episode_rows(experience: Experience, index: int, policy: FlowPolicy) -> TensorDict:
    """Return an episode's rows for the buffer. One that ended in a fault loses only its last chunk."""
    trajectory = experience.trajectories[index]
    reward = experience.rewards[index]
    assert trajectory.ending
    chunks = len(trajectory.chunks)
    observations = chunks if trajectory.ending is Ending.FAULT else chunks + 1

    earned = torch.zeros(chunks + 1)
    earned[:chunks] = torch.from_numpy(reward.by_chunk)
    earned[chunks - 1] += reward.outcome
    terminated = torch.zeros(chunks + 1, dtype=torch.bool)
    terminated[chunks - 1] = trajectory.ending.terminal or reward.conclusive

    stored = experience.storage.data[index, :observations]
    observation = policy.steering_observation(stored["features"], stored["state"], stored["images"])
    columns = {
        "vector": observation.vector,
        "pixels": observation.pixels,
        "noise": policy.steered_noise(stored["choice"]),
        "earned": earned[:observations],
        "terminated": terminated[:observations],
        "starts_transition": torch.arange(observations) < observations - 1,
    }
    return TensorDict(columns, [observations])
