"""Read the demonstrations, prepare the base, imitate, and write the model. A job that was stopped goes on."""

import shutil
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.job import SFT_JOB_FILE, JobRecord, decisive_settings
from vla_rl.checkpoint.merge import merge
from vla_rl.checkpoint.steps import StepCheckpointManager
from vla_rl.config.schema import Config, Env
from vla_rl.data.dataset import Dataset
from vla_rl.data.matching import match_environment, match_policy, named_environment
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.folders import HeldFolder, has_content, is_content, lock_folder, new_folder, require_new, set_aside
from vla_rl.learner.supervised.imitation import Imitation
from vla_rl.learner.supervised.inputs import InputBuilder
from vla_rl.learner.supervised.loop import SupervisedSettings, fit
from vla_rl.learner.supervised.validation import ValidationSet
from vla_rl.model_files import card
from vla_rl.model_files.save_info import warn_if_part_of_run
from vla_rl.model_files.training_env import stage_perturbations
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.policies.agent import Agent
from vla_rl.policies.family import FromScratchFamily
from vla_rl.policies.identity import checkpoint_checksums, checkpoint_files, checkpoint_identity
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.policies.registry import from_scratch_family
from vla_rl.policies.tuning import TuningSettings, make_trainable
from vla_rl.reporting.trackers import check_trackers
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sft.demonstrations import Demonstrations
from vla_rl.sft.folder import (
    CHECKPOINTS,
    DATASET_SUMMARY,
    LOG_FILES,
    TENSORBOARD,
    is_trained,
    marked_unfinished,
    record_start,
    remove_unfinished,
)
from vla_rl.sft.logger import SftLogger
from vla_rl.sim.registry import episode_options, suite_name

_DECISIVE_PREFIXES = ("compact.", "sft.steps", "sft.lr", "sft.statistics", "sft.validation_share")


def fine_tune(config: Config, demos: Sequence[Path], out: Path, display: Display, launch: Launch = run_alone) -> Path:
    """Return the model's folder: `out` itself without `policy.path`, and else `out/merged`, beside `out/adapter`."""
    check_trackers(config.log)
    with lock_folder(out):
        remove_unfinished(out)
        if not (out / SFT_JOB_FILE).exists():
            require_new(out)
        if config.policy.path:
            _write_adapter(config, demos, out, display, launch)
            return out / "merged"
        _write_new_policy(config, demos, out, display, launch)
        return out


def make_starting_policy(config: Config, demos: Path, out: Path, display: Display, launch: Launch) -> None:
    """Make `out` a whole checkpoint, from nothing or from the bare model at `policy.path`.

    The job runs in `imitation/` beside it, where its logs stay.
    """
    work = out.with_name("imitation")
    if has_content(work) and not (work / SFT_JOB_FILE).exists():  # the logs of a base that has been removed
        set_aside(work, "earlier")
    model = fine_tune(config.changed("log", wandb=None), [demos], work, display, launch)
    logs = {*LOG_FILES, TENSORBOARD}
    model_files = [path for path in model.iterdir() if is_content(path.name) and path.name not in logs]
    with new_folder(out) as folder:
        for path in {*model_files, *(work / name for name in DATASET_SUMMARY)}:
            copy = shutil.copytree if path.is_dir() else shutil.copyfile
            copy(path, folder / path.name)

    (work / SFT_JOB_FILE).unlink()  # without its model, it is no job to go on with
    for path in work.iterdir():
        if path.name not in (*logs, *DATASET_SUMMARY):
            remove = shutil.rmtree if path.is_dir() else Path.unlink
            remove(path)
    display.say(f"Model: {out}")


@dataclass(frozen=True)
class _Job:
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
        display.say(f"Imitated them to a final loss of {result.final_loss:.3f}")
        return {name.removeprefix("policy."): tensor for name, tensor in result.weights.items()}


def _write_new_policy(config: Config, demos: Sequence[Path], out: Path, display: Display, launch: Launch) -> None:
    family = from_scratch_family(config.policy)
    if family is None:
        raise UserError(f"{config.policy.family} cannot start from nothing. Set policy.path.")
    env = named_environment(config.env)
    datasets = [Dataset.open(path, config.compact.cameras, config.demos, env.robot if env else None) for path in demos]
    demonstrations = Demonstrations.of(_match_environment(datasets, config), config)

    _claim_folder(out, config, None, demonstrations)
    with marked_unfinished(out):
        if not is_trained(out):
            _report_dataset(demonstrations, out, display)
            job = _Job(config, demonstrations, out.resolve(), HeldFolder(out))
            launch(partial(job.train_new_policy, family, env.name if env else None), display)


def _write_adapter(config: Config, demos: Sequence[Path], out: Path, display: Display, launch: Launch) -> None:
    base = Checkpoint.to_train(config.policy)
    suite = suite_name(config.env.suite)
    _warn_of_default_suite(config.env, base.card)
    warn_if_part_of_run(base.folder, "the new adapter")
    env = named_environment(config.env)
    known_cameras = _known_cameras(base, config, suite)
    datasets = [Dataset.open(path, known_cameras, config.demos, env.robot if env else None) for path in demos]
    demonstrations = Demonstrations.of(datasets, config)
    preparation = Preparation(base, config.policy, suite, config.sft.statistics, demonstrations.dataset.robot)

    _claim_folder(out, config, base, demonstrations)
    with marked_unfinished(out):
        if preparation.needed and has_content(out / "start"):
            base = Checkpoint.find(out / "start")
        elif preparation.needed:
            base = preparation.write(out / "start", demonstrations.training_set.training_data(), config.run.seed)
            record_start(out)
            display.say(f"Computed the dataset's statistics, for env.suite={suite}.")

        if not is_trained(out):
            meta_model = base.meta_model(config.policy, suite)
            if meta_model.view.cameras != known_cameras:
                datasets = [dataset.with_cameras(meta_model.view.cameras, config.demos) for dataset in datasets]
            demonstrations = Demonstrations.of(_match_environment(datasets, config), config)
            dataset = match_policy(demonstrations.dataset, meta_model, has_own_statistics=not preparation.needed)
            demonstrations = replace(demonstrations, dataset=dataset)
            _report_dataset(demonstrations, out, display)
            job = _Job(config, demonstrations, out.resolve(), HeldFolder(out))
            launch(partial(job.train_adapter, base, suite, preparation.new_parts), display)
        if not has_content(out / "merged"):
            merge(out / "adapter", out / "merged", base.name)


def _claim_folder(out: Path, config: Config, base: Checkpoint | None, demonstrations: Demonstrations) -> None:
    base_checksum = checkpoint_identity(checkpoint_checksums(base)) if base else None
    job = JobRecord(base_checksum, demonstrations.checksum(), decisive_settings(config, _DECISIVE_PREFIXES))
    job.claim(out / SFT_JOB_FILE)


def _match_environment(datasets: list[Dataset], config: Config) -> list[Dataset]:
    env = named_environment(config.env)
    if env is None:
        return datasets
    return [match_environment(dataset, env, config.policy.allow_mismatch) for dataset in datasets]


def _warn_of_default_suite(settings: Env, base_card: card.ModelCard) -> None:
    if "suite" not in settings.model_fields_set and base_card.suite not in (None, settings.suite):
        warnings.warn(
            f"The base was trained on {base_card.suite}, but the new model is recorded as one for {settings.suite}, "
            "where `vla-rl eval` will run it. Name the dataset's suite in env.suite.",
            stacklevel=1,
        )


def _known_cameras(base: Checkpoint, config: Config, suite: str) -> tuple[str, ...]:
    """Return the base's cameras. If it cannot be loaded before it is prepared, only those that are named are known."""
    bare_view = base.bare_view(config.policy, suite)
    if bare_view:
        return bare_view.cameras
    try:
        return base.meta_model(config.policy, suite).view.cameras
    except UserError:  # any other cause comes up again when the prepared base is loaded
        return getattr(base.options(config.policy, suite), "cameras", None) or ()


def _training_env(settings: Env) -> card.TrainingEnv | None:
    name = suite_name(settings.suite)
    return None if name == Env().suite else card.TrainingEnv(options=episode_options(name, settings))


def _report_dataset(demonstrations: Demonstrations, folder: Path, display: Display) -> None:
    training_set = demonstrations.training_set
    conventions = training_set.write_summary(folder)
    display.say(
        f"Imitating {len(training_set.episodes)} demonstrations ({conventions}). preview.png shows them as read."
    )
    if demonstrations.held_out:
        display.say(f"{len(demonstrations.held_out)} more are held out, for the validation loss.")
