"""Training a reward model on episodes that are labelled as successes and failures."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from vla_rl.config.schema import Config
from vla_rl.demos.dataset import Dataset, Window
from vla_rl.demos.supervised import Observer, fit
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder
from vla_rl.policies.agent import Agent
from vla_rl.policies.card import Base
from vla_rl.policies.loading import Checkpoint
from vla_rl.ranks import Launch, Ranks, run_alone
from vla_rl.rewards.model import Settings, last_frames, make_judge, write_model
from vla_rl.sim.suites import suite_name

_HELD_OUT = 10  # one episode in so many
_CUT_SHORT = 1 / 3  # of the examples


def train_reward(config: Config, rollouts: Path, out: Path, display: Display, launch: Launch = run_alone) -> None:
    if config.policy.path is None:
        raise UserError(
            "A reward model is built on a policy's network. Set policy.path to the one that you will train."
        )
    base, suite = Checkpoint.trainable(config.policy.path), suite_name(config.env.suite)
    outline = base.outline(config.policy, suite)
    dataset = Dataset.open(rollouts, outline.view.cameras, config.demos)
    outline.check_fits(str(rollouts), outline.action_size, dataset.recordings[0].states.shape[1])
    successes = sum(one.success for one in dataset.recordings)
    if min(successes, len(dataset.recordings) - successes) < 2:
        raise UserError(
            f"{rollouts} has {successes} successes in {len(dataset.recordings)} episodes, and needs some of each "
            "outcome. Record them with `vla-rl collect demos.source=policy demos.keep=all`."
        )
    with new_folder(out) as folder:
        display.say(f"Learning from {len(dataset.recordings)} episodes, {successes} of them successes.")
        dataset.describe(folder)
        launch(partial(_train, config, dataset, base, suite, folder), display)
    display.say(f"Use it with reward.model={out}")


def _train(
    config: Config, dataset: Dataset, base: Checkpoint, suite: str, folder: Path, ranks: Ranks, display: Display
) -> None:
    shuffled = [
        dataset.recordings[i] for i in np.random.default_rng(config.run.seed).permutation(len(dataset.recordings))
    ]
    count = math.ceil(len(shuffled) / _HELD_OUT)
    held_out, training = replace(dataset, recordings=shuffled[:count]), replace(dataset, recordings=shuffled[count:])
    judge = make_judge(base.outline(config.policy, suite), config)
    lesson = _Judging(judge, dataset, config.reward.model_frames)
    trained, _ = fit(judge, lesson, training, config, ranks, display)
    with torch.no_grad():
        right = [
            (lesson.logits(window, np.array([[at, len(one.labels) - 1]])).item() > 0) == one.success
            for window in held_out.windows(config.sft.window_gib, None)
            for at, (one, _) in enumerate(window)
        ]
    display.say(f"It judges {sum(right)} of {len(right)} held-out episodes rightly.")
    if ranks.first:
        settings = Settings(
            base=Base.at(base.name, folder, base.fingerprint()),
            suite=suite,
            policy=base.options(config.policy, suite),
            tune=config.tune,
            lora=config.lora,
            frames=config.reward.model_frames,
            stride=judge.policy.chunk,
            validation={"episodes": len(right), "accuracy": float(np.mean(right))},
        )
        write_model(folder, settings, trained)


class _Judging:
    """An example is an episode up to some step. Cut short it is a failure, so that getting close earns nothing."""

    label = "Learning the reward"

    def __init__(self, judge: Agent, dataset: Dataset, frames: int) -> None:
        self._judge, self._observe, self._frames = judge, Observer(judge.policy, dataset), frames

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
        return self._judge.appraise(self._observe(window, moments)).view(-1, self._frames).mean(1)

    def losses(self, window: Window, examples: np.ndarray) -> Tensor:
        logits = self.logits(window, examples)
        labels = [float(window[at][0].success and end == len(window[at][0].labels) - 1) for at, end in examples]
        return binary_cross_entropy_with_logits(logits, logits.new_tensor(labels), reduction="none")
