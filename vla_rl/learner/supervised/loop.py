"""The supervised loop, for imitation and for reward models: streamed, and sharded as in RL."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.data.dataset import Dataset, Window
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.learner.optimizer import Optimizer, cosine
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs, Policy
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class SupervisedSettings:
    sft: schema.Sft
    learner: schema.Learner
    seed: int
    device: str

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(config.sft, config.learner, config.run.seed, config.run.device)


class SupervisedTask(Protocol):
    """An example is a pair: an episode's place in the window, and a step."""

    label: str

    def draw(self, window: Window, count: int, rng: np.random.Generator) -> np.ndarray: ...

    def losses(self, window: Window, examples: np.ndarray) -> Tensor:
        """One for each example."""


class InputBuilder:
    """Makes a policy's inputs from recorded moments."""

    def __init__(self, policy: Policy, dataset: Dataset) -> None:
        instructions = sorted({one.instruction for one in dataset.episodes})
        self._policy, self._prompts = policy, dict(zip(instructions, policy.prompts(instructions), strict=True))

    def __call__(self, window: Window, moments: Sequence[tuple[int, int]] | np.ndarray) -> Inputs:
        view = self._policy.view
        images = np.array(
            [[view.apply(window[at][1][camera][step]) for camera in view.cameras] for at, step in moments]
        )
        states = np.array([window[at][0].states[step] for at, step in moments], np.float32)
        prompts = torch.stack([self._prompts[window[at][0].instruction] for at, _ in moments])
        return Inputs(torch.from_numpy(images), torch.from_numpy(states), prompts).to(self._policy.device)


def fit(
    agent: Agent, lesson: SupervisedTask, dataset: Dataset, config: SupervisedSettings, ranks: Ranks, display: Display
) -> tuple[dict[str, Tensor], float]:
    """Returns the trained tensors, on the first rank, and the mean loss of the last steps."""
    sft, rng = config.sft, np.random.default_rng([config.seed, 4])
    layout = ParallelModel(agent, config.learner, ranks.world_size, choose_device(ranks.device or config.device))
    sharing = Ranks(ranks.rank // layout.tp_size, layout.dp_size)
    torch.manual_seed(config.seed + sharing.rank)  # flow matching draws noise
    settings = config.learner.model_copy(update={"warmup_steps": 0})
    optimizer = Optimizer(agent.trainable(), {"policy": sft.lr, "value_head": sft.lr}, settings, ranks)

    size = math.ceil(sft.batch_size / sharing.world_size) * sharing.world_size

    def batches() -> Iterator[tuple[Window, np.ndarray]]:
        """From each window, as many examples as it has steps."""
        for window in dataset.windows(sft.window_gib, rng):
            for _ in range(math.ceil(sum(len(one.labels) for one, _ in window) / size)):
                yield window, np.array(sharing.shard(list(lesson.draw(window, size, rng))))

    losses = []
    for step, (window, examples) in zip(range(sft.steps), batches(), strict=False):
        display.progress(lesson.label, step, sft.steps)
        optimizer.scale = min(1, 20 * (step + 1) / sft.steps) * cosine(step / sft.steps)
        losses.append(0.0)
        for part in np.array_split(examples, math.ceil(len(examples) / config.learner.micro_batch)):
            loss = lesson.losses(window, part).sum() / len(examples)
            loss.backward()
            losses[-1] += loss.item()
        if optimizer.step() is None:
            raise UserError(f"The gradient is not finite at step {step}. Check the demonstrations, or lower sft.lr.")
    display.progress(lesson.label, sft.steps, sft.steps)
    return optimizer.export(keep=ranks.is_main, prefix="weight/"), float(np.mean(ranks.all_gather(losses[-20:])))
