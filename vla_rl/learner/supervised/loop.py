"""The supervised loop, for imitation and for reward models. It streams the dataset, and shards the model as RL does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vla_rl.config import schema
from vla_rl.data.dataset import Dataset, Window
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.learner.optimizer import Optimizer, cosine
from vla_rl.learner.sharding import ParallelModel
from vla_rl.learner.supervised.task import Example, SupervisedTask
from vla_rl.policies.agent import Agent
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.random_streams import Stream
from vla_rl.runtime.ranks import Ranks

_WARMUP_DIVISOR = 20  # the learning rate warms up over the first twentieth of the steps
_FINAL_LOSS_STEPS = 20  # the reported loss is the mean over this many last steps


@dataclass(frozen=True)
class SupervisedSettings:
    sft: schema.Sft
    learner: schema.Learner
    seed: int
    device: str

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(config.sft, config.learner, config.run.seed, config.run.device)


class FitResult(NamedTuple):
    weights: dict[str, Tensor]  # those that were trained, on the main rank only
    final_loss: float


@torch.enable_grad()  # the user's code may have turned it off
def fit(
    agent: Agent, task: SupervisedTask, dataset: Dataset, settings: SupervisedSettings, ranks: Ranks, display: Display
) -> FitResult:
    """Train the agent on the task for `sft.steps` optimizer steps. Every rank runs this."""
    sft = settings.sft
    device = choose_device(ranks.device or settings.device)
    model = ParallelModel(agent, settings.learner, ranks.world_size, device)
    dp_ranks = Ranks(ranks.rank // model.tp_size, model.dp_size)  # ranks that split layers run the same examples
    torch.manual_seed(settings.seed + dp_ranks.rank)  # flow matching draws noise

    without_warmup = settings.learner.model_copy(update={"warmup_steps": 0})  # the schedule below has its own
    optimizer = Optimizer(agent.trainable(), {"policy": sft.lr, "value_head": sft.lr}, without_warmup, ranks)
    rng = np.random.default_rng([settings.seed, Stream.SUPERVISED_BATCHES])
    batches = _sample_batches(task, dataset, sft, dp_ranks, rng)

    losses = []
    for step in range(sft.steps):
        window, examples = next(batches)
        display.progress(task.label, step, sft.steps)
        warmup = min(1, _WARMUP_DIVISOR * (step + 1) / sft.steps)
        optimizer.scale = warmup * cosine(step / sft.steps)
        losses.append(_accumulate_gradients(model, task, window, examples, settings.learner.micro_batch))
        grad_norm = optimizer.step()
        if grad_norm is None:
            raise UserError(f"The gradient is not finite at step {step}. Check the demonstrations, or lower sft.lr.")
    display.progress(task.label, sft.steps, sft.steps)

    weights = optimizer.export(keep=ranks.is_main, prefix="weight/")
    final_losses = ranks.all_gather(losses[-_FINAL_LOSS_STEPS:])
    return FitResult(weights, float(np.mean(final_losses)))


def _sample_batches(
    task: SupervisedTask, dataset: Dataset, sft: schema.Sft, dp_ranks: Ranks, rng: np.random.Generator
) -> Iterator[tuple[Window, list[Example]]]:
    """Yield this rank's shard of each batch, without end. A window gives about as many examples as it has steps."""
    batch_size = math.ceil(sft.batch_size / dp_ranks.world_size) * dp_ranks.world_size
    for window in dataset.windows(sft.window_gib, rng):
        window_steps = sum(loaded.episode.steps for loaded in window)
        for _ in range(math.ceil(window_steps / batch_size)):
            batch = task.sample(window, batch_size, rng)
            yield window, dp_ranks.shard(batch)


def _accumulate_gradients(
    model: ParallelModel, task: SupervisedTask, window: Window, examples: list[Example], micro_batch: int
) -> float:
    """Backpropagate the examples' mean loss, in micro-batches of nearly equal size, and return it."""
    micro_batches = np.array_split(np.arange(len(examples)), math.ceil(len(examples) / micro_batch))
    mean_loss = 0.0
    for indices in model.accumulate_gradients(micro_batches):
        losses = task.losses(window, [examples[index] for index in indices])
        loss = losses.sum() / len(examples)
        loss.backward()
        mean_loss += loss.item()
    return mean_loss
