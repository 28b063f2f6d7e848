"""What the supervised loop needs of a task."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from vla_rl.data.dataset import Window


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
