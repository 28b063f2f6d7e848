"""One episode on a remote robot: the requests that play it, and what the robot's replies mean."""

from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.network.messages import MAX_IMAGE_SIDE, MAX_PROMPT_CHARACTERS
from vla_rl.sim.checks import observe_frame, read_expert_action, read_flag
from vla_rl.sim.episode_runner import ending_info
from vla_rl.sim.gymnasium.instructions import InstructionTracker
from vla_rl.sim.gymnasium.observations import RENDERED_CAMERA, ObservationReader, flatten, plain_info, to_rgb
from vla_rl.sim.gymnasium.seeds import start_seed
from vla_rl.sim.pool.base import PoolSettings, StepResult
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.remote.description import Description
from vla_rl.sim.remote.messages import Reply, refusing_malformed


class RemoteEpisode:
    def __init__(
        self, slot: int, episode: Episode, description: Description, view: View, settings: PoolSettings
    ) -> None:
        self.slot = slot
        self.last_result: StepResult | None = None  # None until a robot has been reset for it
        self.is_aborted = False
        self._episode = episode
        self._description = description
        self._view = view
        self._image_shape = view.shape(description.robot)[1:]
        self._cameras = tuple(dict.fromkeys(view.cameras + settings.frame_cameras))
        self._asks_expert = settings.asks_expert
        self._actions_sent = 0
        self._was_rewarded = False
        self._instructions: InstructionTracker | None = None

    def reset_request(self) -> dict[str, Any]:
        """The seeds are those that `gym:` gives. A second one is for an environment that refuses the first."""
        episode = self._episode
        seeds = [start_seed(episode, large_seeds=True)]
        if episode.init_state is not None:
            seeds.append(start_seed(episode, large_seeds=False))
        is_rendered = RENDERED_CAMERA not in self._description.declared_reader.image_keys
        return {
            "type": "reset",
            "task": self._description.tasks[episode.task].name,
            "seeds": seeds,
            "max_steps": episode.max_steps,
            "render": is_rendered and RENDERED_CAMERA in self._cameras,
            "expert": self._asks_expert,
            "success_key": self._description.options.success_key,
        }

    def step_request(self, chunk: np.ndarray) -> dict[str, Any]:
        assert self.last_result
        if not np.isfinite(chunk).all():
            raise ValueError(f"The actions {chunk} are not finite.")
        actions = chunk[: self._episode.max_steps - self.last_result.steps]
        self._actions_sent = len(actions)
        return {"type": "step", "actions": actions.tolist()}

    def read(self, reply: Reply) -> StepResult:
        """Return the result of the latest request. A `UserError` names what is wrong with the reply."""
        previous = self.last_result
        if len(reply.rewards) > self._actions_sent:
            raise UserError(f"It sent {len(reply.rewards)} rewards for {self._actions_sent} actions.")
        steps = previous.steps + len(reply.rewards) if previous else 0
        is_aborted = read_flag(reply.info.get("abort"), "info['abort']")
        ending = None
        if previous:
            ending = Ending.FAULT if is_aborted else self._read_ending(reply, steps)
        if ending not in (None, Ending.FAULT):
            self._description.success.note_episode_end()
            stated_limit = self._description.tasks[self._episode.task].max_steps
            self._description.truncations.note_end(ending, steps, self._episode.max_steps, stated_limit)

        with refusing_malformed("observation"):
            reader = self._description.reader(reply)
            frames = {camera: self._read_frame(reader, reply, camera) for camera in self._cameras}
            images = [
                observe_frame(self._view, frames[camera], camera, self._image_shape) for camera in self._view.cameras
            ]
            if previous is None or self._instructions is None:
                self._instructions = InstructionTracker(reader.instruction_source)
            instruction = _read_instruction(self._instructions, reply)
        with refusing_malformed("state"):
            state = reader.state(reply.observation)
        with refusing_malformed("info"):
            info = plain_info(reply.info)

        standing_instruction = (previous or self._description.tasks[self._episode.task]).instruction
        self.last_result = StepResult(
            slot=self.slot,
            steps=steps,
            ending=ending,
            images=np.stack(images) if images else np.zeros(self._view.shape(), np.uint8),
            state=state,
            instruction=instruction or standing_instruction,
            reward=sum(reply.rewards, 0.0),
            info=info | ending_info(ending),
            frames=frames,
            expert_action=self._read_expert_action(reply) if self._asks_expert and not ending else None,
        )
        self.is_aborted = is_aborted
        return self.last_result

    def lost_result(self) -> StepResult:
        """Return the end of an episode that cannot go on. It shows what the robot last showed."""
        assert self.last_result
        return self.last_result._replace(ending=Ending.FAULT, reward=0.0, info=ending_info(Ending.FAULT))

    def _read_ending(self, reply: Reply, steps: int) -> Ending | None:
        """A person may end an episode between two actions. One that ends before its first has no outcome."""
        *earlier_rewards, last_reward = reply.rewards or [0.0]
        self._was_rewarded |= any(reward > 0 for reward in earlier_rewards)
        success = self._description.success
        ending = success.read_ending(last_reward, reply.terminated, reply.truncated, reply.info, self._was_rewarded)
        self._was_rewarded |= last_reward > 0
        if ending and steps == 0:
            return Ending.FAULT
        if ending is None and len(reply.rewards) < self._actions_sent:
            raise UserError(f"It sent {len(reply.rewards)} rewards for {self._actions_sent} actions.")
        if ending is None and steps >= self._episode.max_steps:
            return Ending.TIME_LIMIT
        return ending

    def _read_frame(self, reader: ObservationReader, reply: Reply, camera: str) -> np.ndarray:
        if camera in reader.image_keys:
            frame = reader.image(reply.observation, camera)
        elif reply.render is None:
            raise UserError(f"The camera '{camera}' is its render(), which needs render_mode='rgb_array'.")
        else:
            frame = to_rgb(reply.render, "render()")

        size = frame.shape[:2]
        if max(size) > MAX_IMAGE_SIDE:
            raise UserError(f"Its camera '{camera}' has the size {size}. Send up to {MAX_IMAGE_SIDE} pixels a side.")
        expected_size = self._description.frame_sizes.setdefault(camera, size)
        if size != expected_size:
            raise UserError(f"Its camera '{camera}' has the size {size}, and should have {expected_size}.")
        return frame

    def _read_expert_action(self, reply: Reply) -> np.ndarray:
        return read_expert_action(reply.expert_action, self._description.robot.action_size)


def _read_instruction(tracker: InstructionTracker, reply: Reply) -> str | None:
    """Follow a chunk's steps, and return the episode's latest instruction."""
    for step in reply.texts:
        tracker.read(flatten(step.observation), step.info)
    instruction = tracker.read(flatten(reply.observation), reply.info)
    if instruction and len(instruction) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"Its instruction is longer than {MAX_PROMPT_CHARACTERS} characters.")
    return instruction
