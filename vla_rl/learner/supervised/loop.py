"""The supervised loop, for imitation, rewards and values. It streams the dataset, and shards the model as RL does."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple, Protocol, Self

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
from vla_rl.learner.supervised.validation import ValidationSet
from vla_rl.policies.agent import Agent
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.random_streams import Stream
from vla_rl.runtime.ranks import Ranks

VALIDATION_LOSS = "validation/loss"
_WARMUP_DIVISOR = 20  # the learning rate warms up over the first twentieth of the steps
_FINAL_LOSS_STEPS = 20  # the reported loss is the mean over this many last steps


@dataclass(frozen=True)
class SupervisedSettings:
    sft: schema.Sft
    learner: schema.Learner
    seed: int
    device: str
    lr_key: str = "sft.lr"  # where the user set `sft.lr`

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(config.sft, config.learner, config.run.seed, config.run.device)


class FitResult(NamedTuple):
    weights: dict[str, Tensor]  # those that were trained, on the main rank only
    losses: np.ndarray  # of each step

    @property
    def final_loss(self) -> float:
        return float(self.losses[-_FINAL_LOSS_STEPS:].mean())


class StepCheckpoints(Protocol):
    """Lets a fit resume. Every rank makes the same calls."""

    def resume(self, state: dict[str, Tensor]) -> int:
        """Write the latest checkpoint into these tensors, and return how many steps it had done."""

    def save_if_due(self, state: dict[str, Tensor], steps_done: int) -> None: ...


class FitLogger(Protocol):
    def begin(self, steps_done: int) -> None:
        """Forget what was logged of later steps, since those are run again."""

    def log(self, metrics: dict[str, float]) -> None: ...


@torch.enable_grad()  # the user's code may have turned it off
def fit(
    agent: Agent,
    task: SupervisedTask,
    dataset: Dataset,
    settings: SupervisedSettings,
    ranks: Ranks,
    display: Display,
    checkpoints: StepCheckpoints | None = None,
    validation: ValidationSet | None = None,
    logger: FitLogger | None = None,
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
    losses = torch.zeros(sft.steps)
    state = optimizer.state() | {"losses": losses}
    steps_done = checkpoints.resume(state) if checkpoints else 0
    batches = islice(_sample_batches(task, dataset, sft, dp_ranks, rng), steps_done, None)
    if logger:
        logger.begin(steps_done)
    log_time = time.monotonic()

    for step in range(steps_done, sft.steps):
        display.progress(task.label, step, sft.steps)
        window, examples = next(batches)
        dataset.load_window(window)
        warmup = min(1, _WARMUP_DIVISOR * (step + 1) / sft.steps)
        optimizer.scale = warmup * cosine(step / sft.steps)
        losses[step] = _accumulate_gradients(model, task, window, examples, settings.learner.micro_batch)
        grad_norm = optimizer.step()
        if grad_norm is None:
            raise UserError(
                f"The gradient is not finite at step {step}. Check the demonstrations, or lower {settings.lr_key}."
            )

        steps_done = step + 1
        if steps_done % sft.log_every == 0 or sft.validates_after(steps_done):
            recent_loss = losses[max(0, steps_done - sft.log_every) : steps_done].mean().item()
            metrics = {
                "iteration": steps_done,
                "examples": steps_done * len(examples) * dp_ranks.world_size,
                "loss": fmean(ranks.all_gather(recent_loss)),
                "grad_norm": grad_norm,
                "lr": sft.lr * optimizer.scale,
                "update_seconds": time.monotonic() - log_time,
            }
            if validation and sft.validates_after(steps_done):
                metrics[VALIDATION_LOSS] = validation.mean_loss(task, dp_ranks, ranks, settings.learner.micro_batch)
            if logger:
                logger.log(metrics)
            log_time = time.monotonic()
        if checkpoints:
            checkpoints.save_if_due(state, steps_done)
    display.progress(task.label, sft.steps, sft.steps)

    weights = optimizer.export(keep=ranks.is_main, prefix="weight/")
    return FitResult(weights, np.mean(ranks.all_gather(losses.numpy()), axis=0))


def _sample_batches(
    task: SupervisedTask, dataset: Dataset, sft: schema.Sft, dp_ranks: Ranks, rng: np.random.Generator
) -> Iterator[tuple[Window, list[Example]]]:
    """Yield this rank's shard of each batch, without end. A window gives about as many examples as it has steps."""
    batch_size = math.ceil(sft.batch_size / dp_ranks.world_size) * dp_ranks.world_size
    for window in dataset.unloaded_windows(sft.window_gib, rng):
        window_steps = sum(len(loaded.episode.observed_steps) for loaded in window)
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
