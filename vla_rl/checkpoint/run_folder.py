"""A run's folder: its lock, its recorded config and its remote copy."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vla_rl.checkpoint.merge import merge
from vla_rl.checkpoint.metrics_file import rewind_metrics
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.saves import (
    clear_unfinished,
    kept_saves,
    point_best,
    point_latest,
    restore_link,
    run_identity,
    saved_iteration,
)
from vla_rl.config import schema
from vla_rl.config.options import OpenSection, Trait
from vla_rl.config.parsing import parse_yaml, validate
from vla_rl.config.recipes import RUN_HEADER, as_yaml, flatten, is_run, load_config
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.files import make_folder, write_text

# These say how long, where and how fast a run goes, not what it learns, so they may change when it resumes.
_MAY_CHANGE = (
    "run.dir", "run.iterations", "run.save_every", "run.keep_", "run.patience", "run.remote", "run.device",
    "run.threads",
    "env.workers", "env.episodes_per_worker",
    "rollout.batch_size", "rollout.spill_gib", "rollout.actors", "rollout.sync", "rollout.bucket_mib",
    "learner.ranks", "learner.replicas", "learner.tensor_parallel", "learner.offload",
    "learner.micro_batch", "learner.activation_checkpointing", "learner.compile", "learner.reuse_vision",
    "cluster.", "faults.", "log.", "eval.",
)  # fmt: skip


def check_folder(run: Path, config: Config) -> Remote | None:
    """Refuse a folder, or remote storage, that holds something else than this run. Returns that storage."""
    if not is_run(run) and any(not path.name.startswith(".") for path in run.glob("*")):
        raise UserError(f"{run} holds files but no run. Set run.dir to a new folder.")
    if any((run / name).exists() for name in ("demos", "base", "saves", "latest")):
        _refuse_conflicts(run, load_config(run / "config.yaml"), config)
    remote = _open_remote(run, config)
    if (done := max(saved_iteration(run), remote.iteration if remote else 0)) > config.run.iterations:
        raise UserError(f"{run} has already done {done} iterations. Set run.iterations to {done} or more.")
    return remote


@contextmanager
def lock_run(run: Path, config: Config) -> Iterator[None]:
    """Take a new folder, or one that holds this same run, and keep other processes out of it."""
    make_folder(run)
    lock = FileLock(run / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training in {run}. Wait for it, or set another run.dir.") from None
    try:
        remote = check_folder(run, config)
        restore_link(run)
        for scratch in run.glob(".*.*.partial"):  # what a killed stage left
            shutil.rmtree(scratch, ignore_errors=True)
        write_text(run / "config.yaml", RUN_HEADER + as_yaml(config))
        if remote and remote.iteration > saved_iteration(run):
            clear_unfinished(run)  # so that a damaged save is fetched anew
            point_latest(run, remote.download(run))
            if config.run.keep_best:
                point_best(run)
        rewind_metrics(run, saved_iteration(run))
        yield
    finally:
        lock.release()


def _open_remote(run: Path, config: Config) -> Remote | None:
    if config.run.remote is None:
        return None
    try:
        remote = Remote(config.run.remote, config.faults.timeout_s)
        remote.check_writable()
        if remote.iteration:
            source = f"{remote.url}/config.yaml"
            _refuse_conflicts(remote.url, validate(Config, parse_yaml(remote.config(), source), source), config)
    except OSError as error:
        raise UserError(str(error)) from None
    if remote.iteration and run_identity(run) not in (None, remote.identity):
        raise UserError(f"{remote.url} holds another run than {run}. Set another run.remote, or a new run.dir.")
    return remote


def upload(run: Path, remote: Remote) -> None:
    if saved_iteration(run) != remote.iteration:
        remote.upload(run, kept_saves(run), run_identity(run) or "")


def merged_model(run: Path, base: str) -> Path:
    """Merges it anew for a save that came from remote storage, or that `latest` was turned back to."""
    restore_link(run)
    if not (merged := run / "latest" / "merged").exists():
        merge(run / "latest" / "adapter", merged, base)
    return merged


def _refuse_conflicts(run: Path | str, recorded: Config, config: Config) -> None:
    was, now = flatten(recorded), flatten(config)
    if was["policy.path"] and now["policy.path"]:
        del was["policy.path"], now["policy.path"]  # the base may move: saves record its fingerprint
    owned: dict[str, type[OpenSection]] = {"policy": schema.Policy, "env": schema.Env, "algo": schema.Algo}
    may_change = {f"{name}.{key}" for name, section in owned.items() for key in section.keys_with(Trait.MAY_CHANGE)}
    changed = [
        f"{key} was {was.get(key)} and is now {now.get(key)}"
        for key in now | was
        if was.get(key) != now.get(key) and not key.startswith(_MAY_CHANGE) and key not in may_change
    ]
    if changed:
        raise UserError(
            f"{run} holds a run with other settings: {'; '.join(changed)}. Restore them, or set another run.dir."
        )
