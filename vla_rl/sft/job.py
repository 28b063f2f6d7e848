"""What the ranks run: imitation, and writing its result."""

import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.steps import StepCheckpointManager
from vla_rl.config.schema import Config, Env
from vla_rl.display import Display
from vla_rl.folders import HeldFolder
from vla_rl.learner.supervised.imitation import Imitation
from vla_rl.learner.supervised.inputs import InputBuilder
from vla_rl.learner.supervised.loop import SupervisedSettings, fit
from vla_rl.learner.supervised.validation import ValidationSet
from vla_rl.model_files import card
from vla_rl.model_files.training_env import stage_perturbations
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.policies.agent import Agent
from vla_rl.policies.family import FromScratchFamily
from vla_rl.policies.identity import checkpoint_files
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.tuning import TuningSettings, make_trainable
from vla_rl.runtime.ranks import Ranks
from vla_rl.sft.demonstrations import Demonstrations
from vla_rl.sft.folder import (
    CHECKPOINTS,
)
from vla_rl.sft.logger import SftLogger
from vla_rl.sim.registry import episode_options, suite_name


@dataclass(frozen=True)
class SftJob:
    """It is sent to every rank, so it holds no weights. Every rank runs the methods that take `ranks`."""

    config: Config
    demonstrations: Demonstrations
    out: Path
    held_folder: HeldFolder

    def train_new_policy(self, family: FromScratchFamily, suite: str | None, ranks: Ranks, display: Display) -> None:
        config = self.config
        dataset = self.demonstrations.dataset
        data = self.demonstrations.training_set.training_data()
        instructions = [instruction for episode in dataset.episodes for instruction in episode.instructions]
        options = config.policy.parse_options(family.options, "policy.*")
        create_policy = partial(family.create, config.compact, options, data.robot, instructions, data)

        torch.manual_seed(config.run.seed)
        weights = self._imitate(Agent(create_policy()), ranks, display)
        if not ranks.is_main:
            return
        policy = create_policy()  # the trained one may be sharded
        policy.load_state_dict(weights)
        model_card = card.ModelCard(
            suite=suite,
            env=_training_env(config.env),
            perturbations=stage_perturbations(config.env.suite, config.env),
            robot=dataset.robot,
            action_units=dataset.action_units,
            square_frames=dataset.square_frames,
        )
        self.held_folder.check()
        with tempfile.TemporaryDirectory(".partial", ".model.", self.out) as scratch:
            family.save(policy, Path(scratch))
            for path in Path(scratch).iterdir():
                path.replace(self.out / path.name)
        card.write_card(self.out, model_card)

    def train_adapter(
        self, base: Checkpoint, suite: str, new_parts: tuple[str, ...], ranks: Ranks, display: Display
    ) -> None:
        config = self.config
        dataset = self.demonstrations.dataset
        base_files = WatchedFiles(checkpoint_files(base)) if ranks.is_main else None
        torch.manual_seed(config.run.seed)
        policy = base.meta_model(config.policy, suite)
        make_trainable(policy, TuningSettings.from_config(config), new_parts=new_parts)
        policy.exploration.requires_grad_(False)  # imitation does not use it
        policy.action_units = dataset.action_units
        if dataset.square_frames:
            policy.view = replace(policy.view, keep_aspect=False)

        weights = self._imitate(Agent(policy).eval(), ranks, display)
        if not ranks.is_main:
            return
        self.held_folder.check()
        exporter = Exporter(
            base,
            policy,
            config.policy,
            config.lora,
            suite,
            tasks=None,
            perturbations=stage_perturbations(suite, config.env),
            robot=dataset.robot,
            env=_training_env(config.env),
            base_files=base_files,
        )
        exporter.write(self.out, weights)

    def _imitate(self, agent: Agent, ranks: Ranks, display: Display) -> dict[str, Tensor]:
        """Train the agent, and return its policy's trained weights. Only the main rank gets them."""
        config = self.config
        demonstrations = self.demonstrations
        settings = SupervisedSettings.from_config(config)
        task = Imitation(agent, InputBuilder(agent, demonstrations.dataset, settings.learner, ranks))
        checkpoints = StepCheckpointManager(
            self.out / CHECKPOINTS, config.sft.save_every, self.held_folder, ranks, display
        )
        validation = None
        if demonstrations.held_out:
            validation = ValidationSet(demonstrations.validation_set, config.run.seed)
        with ExitStack() as stack:
            logger = None
            if ranks.is_main:
                logger = stack.enter_context(closing(SftLogger(self.out, config, self.held_folder, display)))
            dataset = demonstrations.training_set
            result = fit(agent, task, dataset, settings, ranks, display, checkpoints, validation, logger)
        display.say(f"Imitated them to a final loss of {result.final_loss:.3f}, as a mean over the last steps")
        return {name.removeprefix("policy."): tensor for name, tensor in result.weights.items()}


def _training_env(settings: Env) -> card.TrainingEnv | None:
    name = suite_name(settings.suite)
    return None if name == Env().suite else card.TrainingEnv(options=episode_options(name, settings))
