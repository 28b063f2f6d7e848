"""Read the demonstrations, prepare the base, imitate, and write the model. A job that was stopped goes on."""

import shutil
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vla_rl.checkpoint.job import SFT_JOB_FILE, JobRecord, decisive_settings
from vla_rl.checkpoint.merge import merge
from vla_rl.config.schema import Config, Env
from vla_rl.data.dataset import Dataset
from vla_rl.data.matching import match_environment, match_policy, named_environment
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.folders import HeldFolder, has_content, is_content, lock_folder, new_folder, require_new, set_aside
from vla_rl.model_files import card
from vla_rl.model_files.save_info import warn_if_part_of_run
from vla_rl.policies.identity import checkpoint_checksums, checkpoint_identity
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.policies.registry import from_scratch_family
from vla_rl.reporting.trackers import check_trackers
from vla_rl.runtime.ranks import Launch, run_alone
from vla_rl.sft.demonstrations import Demonstrations
from vla_rl.sft.folder import (
    DATASET_SUMMARY,
    LOG_FILES,
    TENSORBOARD,
    is_trained,
    marked_unfinished,
    record_start,
    remove_unfinished,
)
from vla_rl.sft.job import SftJob
from vla_rl.sim.registry import suite_name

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
            job = SftJob(config, demonstrations, out.resolve(), HeldFolder(out))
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
            job = SftJob(config, demonstrations, out.resolve(), HeldFolder(out))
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


def _report_dataset(demonstrations: Demonstrations, folder: Path, display: Display) -> None:
    training_set = demonstrations.training_set
    conventions = training_set.write_summary(folder)
    display.say(
        f"Imitating {len(training_set.episodes)} demonstrations ({conventions}). preview.png shows them as read."
    )
    if demonstrations.held_out:
        display.say(f"Holding out {len(demonstrations.held_out)} more, for the validation loss.")
