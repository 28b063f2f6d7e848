"""Running one chunk of actions on a batch, with the bookkeeping on the batch's own device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.arrays import Array, copy_in_place, map_leaves, select, to_host
from vla_rl.sim.pool.batch import Batch, Reading
from vla_rl.sim.protocol import Ending


class ChunkOutcome(NamedTuple):
    """How a chunk went for one environment."""

    steps: int
    reward: float
    ending: Ending | None
    reading: Reading  # after the last of those steps


class Recording:
    """Keeps, for each environment, the observation and `info` of the last step that counted for it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._observation: dict[str, Array] = {}
        self._infos: dict[int, dict[str, Any]] = {}  # by the number of steps before it

    def add(self, steps: int, active: Array) -> None:
        for key, values in self._batch.observation().items():
            earlier = self._observation.get(key)
            self._observation[key] = copy_in_place(values) if earlier is None else select(active, values, earlier)
        self._infos[steps] = map_leaves(copy_in_place, self._batch.info())

    def read(self, envs: list[int], steps: Sequence[int]) -> list[Reading]:
        """Copy to the host what the given environments showed, each after its own number of steps."""
        observation = {key: to_host(values[envs]) for key, values in self._observation.items()}
        infos = {count: map_leaves(to_host, self._infos[count]) for count in set(steps)}
        readings = []
        for row, env in enumerate(envs):
            entries = {key: values[row] for key, values in observation.items()}
            readings.append(self._batch.read(env, entries, infos[steps[row]]))
        return readings


def read_starts(batch: Batch, envs: list[int]) -> list[Reading]:
    """Return what some environments show after a reset."""
    recording = Recording(batch)
    recording.add(0, active=None)
    return recording.read(envs, [0] * len(envs))


def run_chunk(batch: Batch, actions: np.ndarray, steps_left: np.ndarray) -> dict[int, ChunkOutcome]:
    """Apply actions [steps, envs, action size]. Return the outcome for each environment that had `steps_left`."""
    device = batch.device
    device_actions = batch.upload(actions[: steps_left.max()])
    limits = device.numbers(steps_left)
    active = limits > 0
    zeros = limits * 0
    steps = zeros
    rewards = zeros
    succeeded = terminated = zeros > 0
    recording = Recording(batch)

    # Asking a GPU whether any episode has ended makes the host wait for it. That is worth it only to save a frame.
    watches_flags = device.is_numpy or batch.renders_on_demand
    for count, step_actions in enumerate(device_actions, start=1):
        transition = batch.step(step_actions)
        steps = steps + active
        rewards = rewards + select(active, transition.rewards, zeros)
        succeeded = succeeded | (active & transition.succeeded)
        terminated = terminated | (active & transition.terminated)
        ended = active & (transition.succeeded | transition.terminated | transition.truncated | (limits <= count))

        if count == len(device_actions) or not watches_flags or ended.any():
            recording.add(count, active)
        active = active & ~ended
        if device.is_numpy and not active.any():
            break

    envs = np.flatnonzero(steps_left).tolist()
    steps, rewards, succeeded, terminated, active = map(to_host, (steps, rewards, succeeded, terminated, active))
    readings = recording.read(envs, [int(steps[env]) for env in envs])
    outcomes = {}
    for env, reading in zip(envs, readings, strict=True):
        ending = None if active[env] else _ending(succeeded[env], terminated[env])
        outcomes[env] = ChunkOutcome(int(steps[env]), float(rewards[env]), ending, reading)
    return outcomes


def _ending(succeeded: bool, terminated: bool) -> Ending:
    if succeeded:
        return Ending.SUCCESS
    return Ending.LOST if terminated else Ending.TIME_LIMIT
