"""A run's folder: checking it, locking it, and keeping it in step with its remote copy."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vla_rl.checkpoint import saves
from vla_rl.checkpoint.config_changes import check_config_changes
from vla_rl.checkpoint.merge import merge
from vla_rl.checkpoint.metrics_file import rewind_metrics
from vla_rl.checkpoint.remote import Remote
from vla_rl.config.parsing import validate
from vla_rl.config.recipes import RUN_HEADER, as_yaml, is_run, load_config
from vla_rl.config.schema import Config
from vla_rl.config.yaml_reader import parse_yaml
from vla_rl.errors import UserError
from vla_rl.files import make_folder, write_text

_STAGE_RESULTS = ("demos", "base", "saves", "latest")  # until one of these exists, every setting may still change


def check_folder(run: Path, config: Config) -> Remote | None:
    """Refuse a folder or remote storage that holds anything but this run. Return the storage, if there is one."""
    if not is_run(run) and _has_visible_files(run):
        raise UserError(f"{run} holds files but no run. Set run.dir to a new folder.")
    if any((run / name).exists() for name in _STAGE_RESULTS):
        check_config_changes(run, load_config(run / "config.yaml"), config)

    remote = _open_remote(run, config)
    iterations_done = saves.saved_iteration(run)
    if remote is not None:
        iterations_done = max(iterations_done, remote.iteration)
    if iterations_done > config.run.iterations:
        raise UserError(
            f"{run} has already done {iterations_done} iterations. Set run.iterations to {iterations_done} or more."
        )
    return remote


@contextmanager
def lock_run(run: Path, config: Config) -> Iterator[None]:
    """Lock a new folder, or one that holds this same run, against other processes, and make it ready to train in."""
    make_folder(run)
    lock = FileLock(run / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training in {run}. Wait for it, or set another run.dir.") from None
    try:
        _prepare_folder(run, config)
        yield
    finally:
        lock.release()


def upload(run: Path, remote: Remote) -> None:
    """Bring the remote copy up to the latest save, unless it is there already."""
    if saves.saved_iteration(run) != remote.iteration:
        identity = saves.run_identity(run) or ""
        remote.upload(run, saves.kept_saves(run), identity)


def merged_model(run: Path, base: str) -> Path:
    """Return the latest save's merged model, and merge it first if it is missing.

    It is missing from a save that came from remote storage, or from an older one that `latest` was pointed back at.
    """
    saves.restore_link(run)
    merged = run / "latest" / "merged"
    if not merged.exists():
        merge(run / "latest" / "adapter", merged, base)
    return merged


def _has_visible_files(folder: Path) -> bool:
    return any(not path.name.startswith(".") for path in folder.glob("*"))


def _prepare_folder(run: Path, config: Config) -> None:
    """Clean up after a crash, record the config, and fetch the remote copy if that is further on."""
    remote = check_folder(run, config)
    saves.restore_link(run)
    for scratch in run.glob(".*.*.partial"):  # left by a stage that was killed
        shutil.rmtree(scratch, ignore_errors=True)
    write_text(run / "config.yaml", RUN_HEADER + as_yaml(config))

    if remote is not None and remote.iteration > saves.saved_iteration(run):
        saves.clear_unfinished(run)  # so that a damaged save is fetched again
        newest_save = remote.download(run)
        saves.point_latest(run, newest_save)
        if config.run.keep_best:
            saves.point_best(run)
    rewind_metrics(run, saves.saved_iteration(run))


def _open_remote(run: Path, config: Config) -> Remote | None:
    """Open `run.remote`, and check that it is writable and is either empty or a copy of this run."""
    if config.run.remote is None:
        return None
    try:
        remote = Remote(config.run.remote, config.faults.timeout_s)
        remote.check_writable()
        if remote.iteration == 0:
            return remote
        source = f"{remote.url}/config.yaml"
        recorded = validate(Config, parse_yaml(remote.read_config(), source), source)
        check_config_changes(remote.url, recorded, config)
    except OSError as error:
        raise UserError(str(error)) from None

    local_identity = saves.run_identity(run)
    if local_identity is not None and local_identity != remote.identity:
        raise UserError(f"{remote.url} holds another run than {run}. Set another run.remote, or a new run.dir.")
    return remote
