"""Supervised fine-tuning: a new compact policy from scratch, or adapters on any checkpoint."""

import math
from pathlib import Path

import numpy as np
import torch

from vla_rl.checkpoint.export import Exporter
from vla_rl.config.schema import Config
from vla_rl.demos.hdf5 import Demonstration, read_demonstrations
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder
from vla_rl.policies.base import Inputs, Policy
from vla_rl.policies.compact.policy import CompactConfig, CompactPolicy, split_words
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.source import refuse_options
from vla_rl.policies.tuning import make_trainable
from vla_rl.ranks import choose_device
from vla_rl.sim.suites import suite_name

_SMALLEST_STATE_SCALE = np.array(
    [0.02] * 3 + [0.3] * 3 + [0.01] * 2
)  # so that a joint that hardly moved is not magnified


def fine_tune(config: Config, demos: Path, out: Path, display: Display) -> None:
    """Without `policy.path`, `out` becomes a compact checkpoint. With it, `out` gets `adapter/` and `merged/`."""
    device = choose_device(config.run.device)
    torch.manual_seed(config.run.seed)
    with new_folder(out) as folder:
        if config.policy.path is None:
            if config.policy.family not in (None, "compact"):
                raise UserError(
                    f"Only a compact policy can start from nothing. Set policy.path for {config.policy.family}."
                )
            refuse_options(config.policy, "a new compact policy")
            demonstrations = read_demonstrations(demos, config.compact.cameras)
            compact = _new_compact(config, demonstrations)
            loss = _imitate(compact.to(device), demonstrations, config, display)
            compact.save(folder)
        else:
            base = Checkpoint.trainable(config.policy.path)
            suite = suite_name(config.env.suite)
            outline = base.outline(config.policy, suite)
            demonstrations = read_demonstrations(demos, outline.view.cameras)
            sizes = demonstrations[0].labels.shape[1], demonstrations[0].states.shape[1]
            outline.check_fits(str(demos), *sizes)
            policy = base.load(config.policy, suite, device)
            make_trainable(policy, config)
            loss = _imitate(policy, demonstrations, config, display)
            trained = {name: p.detach().cpu() for name, p in policy.named_parameters() if p.requires_grad}
            Exporter(base, policy, config, suite, None).write(folder, trained)
    display.say(f"Imitated {len(demonstrations)} demonstrations (final loss {loss:.3f}) into {out}")


def _new_compact(config: Config, demonstrations: list[Demonstration]) -> CompactPolicy:
    states = np.concatenate([demo.states for demo in demonstrations])
    smallest = _SMALLEST_STATE_SCALE if states.shape[1] == len(_SMALLEST_STATE_SCALE) else 0.01
    settings = CompactConfig(
        action_size=demonstrations[0].labels.shape[1],
        vocabulary=tuple(sorted({word for demo in demonstrations for word in split_words(demo.instruction)})),
        state_mean=states.mean(0).tolist(),
        state_scale=np.maximum(states.std(0), smallest).tolist(),
        **config.compact.model_dump(),
    )
    return CompactPolicy(settings)


class _Chunks:
    """Every step of every demonstration starts a chunk."""

    def __init__(self, policy: Policy, demonstrations: list[Demonstration]) -> None:
        self._policy, self._demonstrations = policy, demonstrations
        self._prompts = policy.prompts([demo.instruction for demo in demonstrations])
        self.starts = np.array([(i, step) for i, demo in enumerate(demonstrations) for step in range(len(demo.labels))])

    def batch(self, starts: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """A chunk that runs past the end repeats the last action."""
        view, images, states, actions = self._policy.view, [], [], []
        for index, step in starts:
            demo = self._demonstrations[index]
            images.append([view.apply(demo.images[camera][step]) for camera in view.cameras])
            states.append(demo.states[step])
            actions.append(demo.labels.take(range(step, step + self._policy.horizon), axis=0, mode="clip"))
        inputs = Inputs(
            torch.from_numpy(np.array(images)), torch.from_numpy(np.array(states)).float(), self._prompts[starts[:, 0]]
        )
        return inputs, np.array(actions)


def _imitate(policy: Policy, demonstrations: list[Demonstration], config: Config, display: Display) -> float:
    """Returns the mean loss of the last steps."""
    sft, chunks, rng = config.sft, _Chunks(policy, demonstrations), np.random.default_rng([config.run.seed, 4])
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, sft.lr, weight_decay=config.learner.weight_decay, foreach=True)
    losses = []
    for step in range(sft.steps):
        display.progress("Imitating", step, sft.steps)
        warmup, cosine = min(1, 20 * (step + 1) / sft.steps), (1 + math.cos(math.pi * step / sft.steps)) / 2
        optimizer.param_groups[0]["lr"] = sft.lr * warmup * cosine
        losses.append(0.0)
        starts = rng.choice(chunks.starts, sft.batch_size)
        for part in np.array_split(starts, math.ceil(sft.batch_size / config.learner.micro_batch)):
            inputs, actions = chunks.batch(part)
            loss = policy.imitation_loss(inputs.to(policy.device), actions).mean(1).sum() / sft.batch_size
            loss.backward()
            losses[-1] += loss.item()
        if not torch.nn.utils.clip_grad_norm_(parameters, config.learner.max_grad_norm).isfinite():
            raise UserError(f"The gradient is not finite at step {step}. Check the demonstrations, or lower sft.lr.")
        optimizer.step()
        optimizer.zero_grad()
    display.progress("Imitating", sft.steps, sft.steps)
    return float(np.mean(losses[-20:]))
