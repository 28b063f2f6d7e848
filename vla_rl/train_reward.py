"""Training a reward model on episodes that are labelled as successes and failures."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vla_rl.config.schema import Config
from vla_rl.data.dataset import Dataset
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder
from vla_rl.learner.supervised.loop import SupervisedSettings, fit
from vla_rl.learner.supervised.success import SuccessClassification
from vla_rl.model_files.card import BaseReference
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.tuning import TuningSettings
from vla_rl.rewards.model import RewardModelConfig, make_reward_network, write_reward_model
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.registry import suite_name
from vla_rl.sim.robot import assumed_robot

_HELD_OUT = 10  # one episode in so many


def train_reward(config: Config, rollouts: Path, out: Path, display: Display, launch: Launch = run_alone) -> None:
    if config.policy.path is None:
        raise UserError(
            "A reward model is built on a policy's network. Set policy.path to the one that you will train."
        )
    base, suite = Checkpoint.trainable(config.policy.path), suite_name(config.env.suite)
    outline = base.meta_model(config.policy, suite)
    dataset = Dataset.open(rollouts, outline.view.cameras, config.demos)
    outline.check_robot(str(rollouts), assumed_robot(outline.action_size, dataset.robot.state_size))
    successes = sum(one.success for one in dataset.episodes)
    if min(successes, len(dataset.episodes) - successes) < 2:
        raise UserError(
            f"{rollouts} has {successes} successes in {len(dataset.episodes)} episodes, and needs some of each "
            "outcome. Record them with `vla-rl collect demos.source=policy demos.keep=all`."
        )
    with new_folder(out) as folder:
        display.say(f"Learning from {len(dataset.episodes)} episodes, {successes} of them successes.")
        dataset.write_summary(folder)
        launch(partial(_train, config, dataset, base, suite, folder), display)
    display.say(f"Use it with reward.model={out}")


def _train(
    config: Config, dataset: Dataset, base: Checkpoint, suite: str, folder: Path, ranks: Ranks, display: Display
) -> None:
    shuffled = [dataset.episodes[i] for i in np.random.default_rng(config.run.seed).permutation(len(dataset.episodes))]
    count = math.ceil(len(shuffled) / _HELD_OUT)
    held_out, training = replace(dataset, episodes=shuffled[:count]), replace(dataset, episodes=shuffled[count:])
    judge = make_reward_network(
        base.meta_model(config.policy, suite), TuningSettings.from_config(config), config.run.seed
    )
    lesson = SuccessClassification(judge, dataset, config.reward.model_frames)
    trained, _ = fit(judge, lesson, training, SupervisedSettings.from_config(config), ranks, display)
    with torch.no_grad():
        right = [
            (lesson.logits(window, np.array([[at, len(one.labels) - 1]])).item() > 0) == one.success
            for window in held_out.windows(config.sft.window_gib, None)
            for at, (one, _) in enumerate(window)
        ]
    display.say(f"It judges {sum(right)} of {len(right)} held-out episodes rightly.")
    if ranks.is_main:
        settings = RewardModelConfig(
            base=BaseReference.at(base.name, folder, base.fingerprint()),
            suite=suite,
            policy=base.options(config.policy, suite),
            tune=config.tune,
            lora=config.lora,
            frames=config.reward.model_frames,
            stride=judge.policy.chunk,
            validation={"episodes": len(right), "accuracy": float(np.mean(right))},
        )
        write_reward_model(folder, settings, trained)
