"""Learning to tell successes from failures, for a reward model."""

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from vla_rl.data.dataset import Dataset, Window
from vla_rl.learner.supervised.loop import InputBuilder
from vla_rl.policies.agent import Agent
from vla_rl.rewards.model import last_frames

_CUT_SHORT = 1 / 3  # of the examples


class SuccessClassification:
    """An example is an episode up to some step. Cut short it is a failure, so that getting close earns nothing."""

    label = "Learning the reward"

    def __init__(self, judge: Agent, dataset: Dataset, frames: int) -> None:
        self._judge, self._observe, self._frames = judge, InputBuilder(judge.policy, dataset), frames

    def draw(self, window: Window, count: int, rng: np.random.Generator) -> np.ndarray:
        places = rng.integers(len(window), size=count)
        lasts = np.array([len(window[at][0].labels) - 1 for at in places])
        earlier = rng.integers(np.maximum(1, lasts - self._judge.policy.chunk))
        return np.stack([places, np.where(rng.random(count) < _CUT_SHORT, earlier, lasts)], axis=1)

    def logits(self, window: Window, examples: np.ndarray) -> Tensor:
        stride = self._judge.policy.chunk
        # In a run, the last observation follows the one before it by as many actions as the last chunk ran.
        moments = [
            (at, step)
            for at, end in examples
            for step in [*last_frames(end - 1 - end % stride, self._frames - 1, stride), end]
        ]
        return self._judge.value(self._observe(window, moments)).view(-1, self._frames).mean(1)

    def losses(self, window: Window, examples: np.ndarray) -> Tensor:
        logits = self.logits(window, examples)
        labels = [float(window[at][0].success and end == len(window[at][0].labels) - 1) for at, end in examples]
        return binary_cross_entropy_with_logits(logits, logits.new_tensor(labels), reduction="none")
