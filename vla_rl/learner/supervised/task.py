"""What the supervised loop needs of a task, and how a recorded step becomes a policy's input."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vla_rl.data.dataset import Dataset, Window
from vla_rl.data.episodes import instruction_at
from vla_rl.policies.base import Inputs, Policy
from vla_rl.policies.prompts import PromptCache


class Example(NamedTuple):
    """A step of one of a window's episodes."""

    episode_index: int  # in the window
    step: int


class SupervisedTask(Protocol):
    label: str  # of its progress bar

    def sample(self, window: Window, count: int, rng: np.random.Generator) -> list[Example]:
        """Draw `count` examples from the window."""

    def losses(self, window: Window, examples: Sequence[Example]) -> Tensor:
        """Return a loss for each example."""


class InputBuilder:
    """Makes a policy's inputs from what was observed at recorded steps."""

    def __init__(self, policy: Policy, dataset: Dataset) -> None:
        instructions = sorted({instruction for episode in dataset.episodes for instruction in episode.instructions})
        self._policy = policy
        self._prompts = PromptCache(policy, instructions)

    def __call__(self, window: Window, examples: Sequence[Example]) -> Inputs:
        images = []
        states = []
        prompts = []
        for episode_index, step in examples:
            episode, frames = window[episode_index]
            images.append([self._preprocess(frames[camera][step]) for camera in self._policy.view.cameras])
            states.append(episode.states[step])
            prompts.append(self._prompts.get(instruction_at(episode, step)))

        image_batch = torch.from_numpy(np.array(images))
        state_batch = torch.from_numpy(np.array(states, np.float32))
        return Inputs(image_batch, state_batch, torch.stack(prompts)).to(self._policy.device)

    def _preprocess(self, frame: np.ndarray) -> np.ndarray:
        """A frame that is not square is treated as a pool would treat it."""
        view = self._policy.view
        is_square = frame.shape[0] == frame.shape[1]
        return view.apply(frame) if is_square else view.observe(frame)
