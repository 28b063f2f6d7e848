"""A user's gymnasium `VectorEnv` as a batch. Its arrays may be NumPy's or torch's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from vla_rl.errors import UserError
from vla_rl.sim.arrays import Array, Device, is_tensor, map_leaves, select, to_host
from vla_rl.sim.checks import as_array, read_flag, read_reward
from vla_rl.sim.gymnasium.conventions import fit_actions
from vla_rl.sim.gymnasium.instructions import INFO_NAMES, InstructionTracker
from vla_rl.sim.gymnasium.observations import ObservationReader, flatten, plain_info, to_rgb
from vla_rl.sim.gymnasium.outcomes import SuccessReader, find_entry, unpack_reset, unpack_step
from vla_rl.sim.gymnasium.seeds import start_seed
from vla_rl.sim.gymnasium.time_limits import BatchTimeLimits
from vla_rl.sim.pool.batch import Batch, Reading, Transition, info_row
from vla_rl.sim.protocol import Episode

GymVectorEnv = VectorEnv[Any, Any, Any]

_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")  # gymnasium's, and the older one that ManiSkill uses
_FINAL_KEYS = (*_FINAL_OBSERVATION_KEYS, "final_info")
_RENDER_KEY = "render()"


def has_sub_envs(env: GymVectorEnv) -> bool:
    """Whether it is one of gymnasium's own, which run a list of ordinary environments."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def declared_autoreset_mode(env: GymVectorEnv) -> AutoresetMode | None:
    # gymnasium's own write their mode into a dict that all instances of the sub-environments' class share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def find_expert(env: GymVectorEnv) -> Callable[[], Any] | None:
    """Return a function that gives an action for each environment, if it or its sub-environments have one."""
    base: Any = env.unwrapped
    for owner in (env, base):
        if hasattr(owner, "expert_action"):
            return owner.expert_action
    if has_sub_envs(env) and all(base.call("has_wrapper_attr", "expert_action")):
        return lambda: base.call("expert_action")
    return None


def batched_entries(observation: Any) -> dict[str, Array]:
    """Return a batched observation's entries [envs, ...] by their keys. Texts become arrays of objects."""
    return flatten(_texts_as_arrays(observation))


def _texts_as_arrays(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _texts_as_arrays(child) for key, child in node.items()}
    if isinstance(node, list | tuple) and all(isinstance(child, str) for child in node):
        return np.array(node, object)
    if isinstance(node, tuple):
        return tuple(_texts_as_arrays(child) for child in node)
    return node


class GymBatch(Batch):
    """Actions are clipped to the environment's bounds. `large_seeds` says whether it takes seeds above 32 bits."""

    def __init__(
        self,
        env: GymVectorEnv,
        reader: ObservationReader,
        success: SuccessReader,
        cameras: tuple[str, ...],
        large_seeds: bool,
    ) -> None:
        self._env = env
        self._reader = reader
        self._success = success
        self._cameras = cameras
        self._large_seeds = large_seeds
        self._mode = declared_autoreset_mode(env) or AutoresetMode.NEXT_STEP
        image_keys = [reader.image_keys[camera] for camera in cameras if camera in reader.image_keys]
        self._wanted_keys = [*reader.state_keys, *image_keys]
        self.renders_on_demand = len(image_keys) < len(cameras)
        if self.renders_on_demand and self._mode is AutoresetMode.SAME_STEP:
            env.close()
            raise UserError(
                "With the autoreset mode SAME_STEP, render() cannot show the end of an episode. "
                "Choose another mode, or put the images in the observation."
            )

        # Any other environment might ignore a `reset_mask` and reset everything, and so might a wrapper's own state.
        is_known = has_sub_envs(env) and (env is env.unwrapped or self._mode is AutoresetMode.DISABLED)
        self.partial_resets = env.metadata.get("partial_resets", is_known)
        self.seeds_each_start = env.metadata.get("seed_per_env", has_sub_envs(env))

        self._entries: dict[str, Array] = {}
        self._info: Mapping[str, Any] = {}
        self._done: Array = None  # whose episode the environment itself ended in the last step
        self._was_rewarded: Array = None  # whose episode has had a positive reward
        self._instructions = np.full(env.num_envs, None, object)
        self._trackers = [InstructionTracker(reader.instruction_source) for _ in range(env.num_envs)]
        self._time_limits = BatchTimeLimits(env)
        self._max_steps = [0] * env.num_envs  # of each one's latest episode

    def reset(self, episodes: Mapping[int, Episode]) -> None:
        num_envs = self._env.num_envs
        seed: Any
        if self.seeds_each_start:
            seeds = {env: start_seed(episode, self._large_seeds) for env, episode in episodes.items()}
            seed = [seeds.get(env) for env in range(num_envs)]
        else:
            seed = start_seed(next(iter(episodes.values())), self._large_seeds, num_envs)
        for env, episode in episodes.items():
            self._max_steps[env] = episode.max_steps
            self._trackers[env] = InstructionTracker(self._reader.instruction_source)
        self._time_limits.allow(self._max_steps)
        starting = np.isin(np.arange(num_envs), list(episodes))
        is_partial = self.partial_resets and bool(self._entries) and not starting.all()
        result = self._env.reset(seed=seed, options={"reset_mask": starting} if is_partial else None)
        observation, self._info = unpack_reset(result)

        self._entries = batched_entries(observation)
        self.device = Device(next(filter(is_tensor, self._entries.values()), None))
        still_done = to_host(self._done) & ~starting if is_partial else np.zeros(num_envs, bool)
        self._done = self.device.flags(still_done)
        still_rewarded = to_host(self._was_rewarded) & ~starting if is_partial else np.zeros(num_envs, bool)
        self._was_rewarded = self.device.flags(still_rewarded)
        self._instructions[starting] = None
        self._note_instructions(list(episodes))

    def upload(self, actions: np.ndarray) -> Array:
        return self.device.upload(fit_actions(actions, self._env.single_action_space))

    def step(self, actions: Array) -> Transition:
        if self._mode is AutoresetMode.DISABLED and self.partial_resets and self._done.any():
            # Such an environment may refuse to step one whose episode has ended.
            self._env.reset(options={"reset_mask": to_host(self._done)})
        observation, rewards, terminated, truncated, self._info = unpack_step(self._env.step(actions))
        rewards = self._read_rewards(rewards)
        terminated = self._read_flags(terminated, "`terminated`")
        truncated = self._read_flags(truncated, "`truncated`")
        self._done = terminated | truncated
        self._entries = self._with_final_observations(batched_entries(observation))
        self._note_instructions(range(self._env.num_envs))

        ended_with_reward = self._success.succeeds_by_reward(rewards, terminated, self._was_rewarded)
        self._was_rewarded = self._was_rewarded | (rewards > 0)
        succeeded = self._read_success(self._info, ended_with_reward)
        if "final_info" in self._info:
            succeeded = select(self._done, self._read_success(self._final_info(), ended_with_reward), succeeded)
        return Transition(rewards, succeeded, terminated, truncated)

    def observation(self) -> dict[str, Array]:
        arrays = {key: self._entries[key] for key in self._wanted_keys}
        if self.renders_on_demand:
            frames: Any = self._env.render()
            if frames is None or frames[0] is None:
                raise UserError(
                    "The camera 'scene' is the environment's render(), which needs render_mode='rgb_array'."
                )
            arrays[_RENDER_KEY] = np.stack(list(map(to_host, frames))) if isinstance(frames, list | tuple) else frames
        return arrays

    def info(self) -> dict[str, Any]:
        current = {key: value for key, value in self._info.items() if str(key).removeprefix("_") not in _FINAL_KEYS}
        return {
            "current": current,
            "final": self._final_info() if "final_info" in self._info else None,
            "done": self._done,
            "has_final_observation": any(key in self._info for key in _FINAL_OBSERVATION_KEYS),
            "instructions": self._instructions,
        }

    def read(self, env: int, observation: dict[str, np.ndarray], info: dict[str, Any]) -> Reading:
        is_done = info["done"][env]
        if is_done and self._mode is AutoresetMode.SAME_STEP and not info["has_final_observation"]:
            raise UserError(
                "The environment's autoreset mode is SAME_STEP, but it ended an episode without info['final_obs']. "
                "Add that, or correct its metadata['autoreset_mode']."
            )
        frames = []
        for camera in self._cameras:
            if camera in self._reader.image_keys:
                frames.append(self._reader.image(observation, camera))
            else:
                frames.append(to_rgb(observation[_RENDER_KEY], _RENDER_KEY))
        batched_info = info["final"] if is_done and info["final"] is not None else info["current"]
        own_info = plain_info(info_row(batched_info, env, self._env.num_envs))
        return Reading(frames, self._reader.state(observation), info["instructions"][env], own_info)

    def note_episode_end(self) -> None:
        self._success.note_episode_end()

    def expert_actions(self) -> Array:
        expert = find_expert(self._env)
        return expert() if expert else super().expert_actions()

    def close(self) -> None:
        self._env.close()

    def _final_info(self) -> Mapping[str, Any]:
        final_info = self._info["final_info"]
        if not isinstance(final_info, Mapping):
            raise UserError("info['final_info'] should be a dict of batched values, as it is since gymnasium 1.1.")
        return final_info

    def _read_success(self, info: Mapping[str, Any], default: Array) -> Array:
        """Follow `SuccessReader.read_ending`, for all environments at once."""
        succeeded = default
        for key in reversed(self._success.stated_keys(info)):
            values, mask = find_entry(info, key)
            stated = self._read_flags(values, f"info['{key}']")
            succeeded = stated if mask is None else select(self.device.flags(mask), stated, succeeded)
        return succeeded

    def _read_flags(self, values: Any, name: str) -> Array:
        """Booleans need no check, and so stay on their device."""
        rows = self._rows(values, name)
        if not str(rows.dtype).endswith("bool"):
            rows = np.array([read_flag(row, name) for row in to_host(rows)])
        return self.device.flags(rows)

    def _read_rewards(self, values: Any) -> Array:
        """The pool checks that they are finite, for the steps that count."""
        rows = self._rows(values, "reward")
        if not is_tensor(rows) and rows.dtype.kind not in "biuf":
            rows = np.array([read_reward(row) for row in rows])
        return self.device.numbers(rows)

    def _rows(self, values: Any, name: str) -> Array:
        rows = (values if is_tensor(values) else as_array(values)).reshape(-1)
        if len(rows) != self._env.num_envs:
            raise UserError(f"Its {name} is {values!r:.60}. It should have one value for each environment.")
        return rows

    def _with_final_observations(self, entries: dict[str, Array]) -> dict[str, Array]:
        """Where the step has already reset an environment, put back the observation that ended its episode."""
        final = next((self._info[key] for key in _FINAL_OBSERVATION_KEYS if key in self._info), None)
        if final is None:
            return entries
        keys = entries.keys() & {*self._wanted_keys, *self._instruction_keys(entries)}
        if isinstance(final, np.ndarray) and final.dtype == object:  # an observation or None for each environment
            some_observation = next((row for row in final if row is not None), None)
            if some_observation is None:
                return entries
            rows = [flatten(some_observation if row is None else row) for row in final]
            final_entries = {key: np.stack([to_host(row[key]) for row in rows]) for key in keys}
        else:
            final_entries = batched_entries(final)
        return {key: select(self._done, final_entries[key], entries[key]) for key in keys}

    def _instruction_keys(self, entries: dict[str, Array]) -> list[str]:
        """Return the observation's entries that may give an instruction. A tensor holds no text."""
        source = self._reader.instruction_source
        return [key for key, values in entries.items() if source.may_read(key) and not is_tensor(values)]

    def _instruction_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Return the part of `info` that may give an instruction, with its masks, on the host."""
        names = set(INFO_NAMES)
        entry = self._reader.instruction_source.entry
        if entry and entry.source == "info":
            names |= {entry.key, entry.key.partition(".")[0]}
        part = {key: value for key, value in info.items() if key in names or str(key).removeprefix("_") in names}
        return map_leaves(to_host, part)

    def _note_instructions(self, envs: range | list[int]) -> None:
        """An instruction may be given only once, in the middle of a chunk. Texts are on the host in any case."""
        keys = self._instruction_keys(self._entries)
        current_info = self._instruction_info(self._info)
        final_info = self._instruction_info(self._final_info()) if "final_info" in self._info else None
        if not (keys or current_info or final_info):
            return
        done = to_host(self._done) if final_info is not None else None
        for env in envs:
            info = final_info if final_info is not None and done is not None and done[env] else current_info
            entries = {key: self._entries[key][env] for key in keys}
            self._instructions[env] = self._trackers[env].read(entries, info_row(info, env, self._env.num_envs))
