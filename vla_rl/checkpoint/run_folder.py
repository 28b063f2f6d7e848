"""A run's folder: checking it, locking it, and keeping it in step with its remote copy."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vla_rl.checkpoint import saves
from vla_rl.checkpoint.checksums import merged_model_is_whole, record_merged_model
from vla_rl.checkpoint.config_changes import check_config_changes
from vla_rl.checkpoint.inputs import INPUTS_FILE, read_inputs, record_settings
from vla_rl.checkpoint.lease import LEASE_FILE, hold_lease
from vla_rl.checkpoint.merge import report_rounding_loss, require_unchanged_base, write_merged
from vla_rl.checkpoint.metrics_file import rewind_metrics
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.snapshot import RunSnapshot
from vla_rl.checkpoint.storage import StorageError
from vla_rl.config.parsing import validate
from vla_rl.config.recipes import RUN_HEADER, as_yaml, flatten, is_run, load_config
from vla_rl.config.schema import Config
from vla_rl.config.yaml_reader import parse_yaml
from vla_rl.display import Display, Silent
from vla_rl.errors import UserError
from vla_rl.files import write_text
from vla_rl.folders import HeldFolder, has_content, lock_folder, new_folder, remove_abandoned_scratch, set_aside
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter
from vla_rl.policies.source import find_folder

_STAGE_RESULTS = ("demos", "base", "saves", "latest")  # until one of these exists, every setting may still change
_LAST_CONTACT_S = 30.0  # storage that does not answer must not hold back the error that stopped a run


def check_folder(run: Path, config: Config) -> Remote | None:
    """Refuse a folder or remote storage that holds anything but this run. Return the storage, if there is one."""
    if not is_run(run) and _has_visible_files(run):
        raise UserError(f"{run} holds files but no run. Set run.dir to a new folder.")
    if _has_stage_results(run):
        recorded = load_config(run / "config.yaml")
        check_config_changes(run, recorded, config, files_may_move=(run / INPUTS_FILE).exists())
        saves.require_one_run(run)
        _require_own_saves(run, recorded)

    remote = _open_remote(run, config)
    iterations_done = saves.saved_iteration(run)
    place: Path | str = run
    if remote is not None and remote.iteration > iterations_done:
        iterations_done = remote.iteration
        place = f"The copy of {run} in {remote.url}"
    if iterations_done > config.run.iterations:
        raise UserError(
            f"{place} has already done {iterations_done} iterations. Set run.iterations to {iterations_done} or more."
        )
    return remote


@contextmanager
def lock_run(run: Path, config: Config) -> Iterator[None]:
    """Lock a new folder, or one that holds this same run, against other processes, and make it ready to train in."""
    with lock_folder(run), ExitStack() as stack:
        (run / LEASE_FILE).unlink(missing_ok=True)  # a killed process's
        remote = check_folder(run, config)
        if remote is not None:
            stack.enter_context(hold_lease(remote.storage, run))
            remote = check_folder(run, config)  # the lease's last holder may have gone further meanwhile
        _prepare_folder(run, config, remote)
        held_folder = HeldFolder(run)
        try:
            yield
        except StorageError:
            raise
        except Exception:
            if remote is not None:
                _upload_before_stopping(run, held_folder, remote.url, config.faults.timeout_s)
            raise


def upload(run: Path, remote: Remote) -> None:
    """Bring the remote copy up to the latest save."""
    remote.upload(RunSnapshot.take(run, saves.kept_saves(run)))


def merged_model(run: Path, base: str, display: Display | None = None, base_files: WatchedFiles | None = None) -> Path:
    """Return the latest save's merged model, and merge it first if it is missing or damaged.

    It is missing with `run.merge=end`, from a save that came from remote storage, and from an older one that the run
    has gone back to. `base_files` are the base's files as they were when the command began.
    """
    saves.restore_link(run)
    save = (run / "latest").resolve()
    merged = save / "merged"
    if merged_model_is_whole(save):
        return merged
    if has_content(merged):
        kept = set_aside(merged, "damaged")
        warnings.warn(f"{merged} is not whole, so it is merged again. What was there is now {kept}.", stacklevel=1)
    if base_files:
        require_unchanged_base(base_files, Path(base))

    display = display or Silent()
    adapter = Adapter(find_folder(save / "adapter"))
    base_folder = Checkpoint.base_of(adapter, base).folder
    with new_folder(merged) as scratch:
        rounding_loss = write_merged(adapter, base_folder, scratch, display)
        record_merged_model(save, scratch)  # before it appears: one that is not listed would pass for the user's
    report_rounding_loss(rounding_loss, display)
    return merged


def _upload_before_stopping(run: Path, held_folder: HeldFolder, url: str, timeout_s: float) -> None:
    """A run that stalls or fails cuts its upload short, and the machine may not be there for another attempt."""
    try:
        held_folder.check()
        iteration = saves.saved_iteration(run)
        if not iteration:
            return
        remote = Remote(url, min(timeout_s, _LAST_CONTACT_S))
        if remote.iteration < iteration:
            warnings.warn(
                f"The run is stopping. Copying its last save to {url} first; Ctrl-C skips that.", stacklevel=1
            )
            upload(run, Remote(url, timeout_s))
    except (OSError, UserError) as error:
        warnings.warn(f"{error}\nThe copy in {url} may lack the last save.", stacklevel=1)


def _has_stage_results(run: Path) -> bool:
    return any(has_content(run / name) for name in _STAGE_RESULTS)


def _find_original(run: Path, recorded: Config) -> Path | None:
    """Return the run that this one was copied from, if that is still where it last trained."""
    original = Path(read_inputs(run).folder or recorded.run.dir or run)
    return original if is_run(original) and not original.samefile(run) else None


def _require_own_saves(run: Path, recorded: Config) -> None:
    original = _find_original(run, recorded)
    if original and (run / "saves").resolve() == (original / "saves").resolve():
        raise UserError(
            f"{run} is a copy of {original}, and a link gives both one folder of saves, in which each would delete the "
            f"other's. Replace the link {run / 'saves'} by a copy of that folder."
        )


def _has_visible_files(folder: Path) -> bool:
    return any(not path.name.startswith(".") for path in folder.glob("*"))


def _prepare_folder(run: Path, config: Config, remote: Remote | None) -> None:
    """Clean up after a crash, find the newest whole save here or in the remote copy, and record the config."""
    lost_a_save = saves.warn_if_latest_is_gone(run)
    saves.restore_link(run)
    for scratch in run.glob(".ranks.*.partial"):  # where the ranks of a killed command met
        shutil.rmtree(scratch, ignore_errors=True)
    for save in saves.kept_saves(run):
        remove_abandoned_scratch(save / "merged")
    saves.set_aside_damaged(run, has_remote_copy=remote is not None and remote.iteration > 0)
    if saves.saved_iteration(run):
        recorded = load_config(run / "config.yaml")
        _warn_of_pruning(run, recorded, config)
        _warn_of_changed_validation(run, recorded, config)
        _warn_of_shared_remote(run, recorded, config)
    write_text(run / "config.yaml", RUN_HEADER + as_yaml(config))

    if remote is not None and remote.iteration > saves.saved_iteration(run):
        if saves.saved_iteration(run):
            warnings.warn(
                f"{remote.url} is at iteration {remote.iteration}, and {run} at {saves.saved_iteration(run)}. "
                "The run goes on from the remote copy. If another copy of this run wrote that, set another run.remote.",
                stacklevel=1,
            )
        saves.clear_unfinished(run)
        remote.download(run)
        saves.point_latest(run, saves.save_path(run, remote.iteration))
        saves.set_aside_damaged(run)
        saves.restore_link(run)
    if config.run.keep_best:
        saves.point_best(run)

    iterations_done = saves.saved_iteration(run)
    had_finished = has_content(run / "eval" / "after")
    is_going_back = lost_a_save or saves.has_later_saves(run) or (had_finished and not iterations_done)
    rewind_metrics(run, iterations_done, keep_original=is_going_back)
    record_settings(run, flatten(config), iterations_done, has_results=_has_stage_results(run))


def _warn_of_pruning(run: Path, recorded: Config, config: Config) -> None:
    """Warn if the new settings keep fewer of the run's saves than the recorded ones."""
    keeps_fewer = config.run.keep_saves < recorded.run.keep_saves or recorded.run.keep_best > config.run.keep_best
    if keeps_fewer and len(saves.kept_saves(run)) >= config.run.keep_saves:
        warnings.warn(
            f"{run} had run.keep_saves={recorded.run.keep_saves} and run.keep_best={recorded.run.keep_best}. It now "
            "keeps fewer saves, and its next save removes the others.",
            stacklevel=1,
        )
    milestones = [int(save.name) for save in saves.kept_saves(run) if recorded.run.is_milestone(int(save.name))]
    if not all(map(config.run.is_milestone, milestones)):
        warnings.warn(
            f"{run} had run.keep_every={recorded.run.keep_every}. Its next save removes those that are no longer kept.",
            stacklevel=1,
        )


def _warn_of_changed_validation(run: Path, recorded: Config, config: Config) -> None:
    if recorded.eval.every and config.run.keep_best and not config.eval.validates_like(recorded.eval):
        warnings.warn(
            f"{run} was validated with other settings so far. Those scores still count for {run / 'best'}.",
            stacklevel=1,
        )


def _warn_of_shared_remote(run: Path, recorded: Config, config: Config) -> None:
    original = _find_original(run, recorded)
    if original and config.run.remote and config.run.remote == recorded.run.remote:
        warnings.warn(
            f"{run} is a copy of {original}, and its saves will replace that run's in {config.run.remote}. "
            "To keep both, set another run.remote.",
            stacklevel=1,
        )


def _open_remote(run: Path, config: Config) -> Remote | None:
    """Open `run.remote`, and check that it is writable and is either empty or a copy of this run."""
    if config.run.remote is None:
        return None
    try:
        remote = Remote(config.run.remote, config.faults.timeout_s)
        if remote.storage.is_folder(run):
            raise UserError(f"run.remote is the run's own folder, {run}. Name another place, or unset it.")
        if remote.iteration:
            _check_remote_config(remote, config)
        local_identity = saves.run_identity(run)
        if remote.iteration and local_identity is not None and local_identity != remote.identity:
            raise UserError(f"{remote.url} holds another run than {run}. Set another run.remote, or a new run.dir.")
        remote.check_writable()
    except OSError as error:
        raise UserError(str(error)) from None
    return remote


def _check_remote_config(remote: Remote, config: Config) -> None:
    source = f"{remote.url}/config.yaml"
    content = remote.read("config.yaml")
    if not content:
        raise UserError(f"{source} is missing. Restore it, or set another run.remote.")
    recorded = validate(Config, parse_yaml(content, source), source)
    check_config_changes(remote.url, recorded, config, files_may_move=remote.read(INPUTS_FILE) is not None)
