"""A run's folder: its lock, its recorded config and its metrics."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from vla_rl.checkpoint.saves import restore_link, saved_iteration
from vla_rl.config.recipes import flatten, load_config
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.files import check_format, make_folder, write_text

METRICS_FORMAT = 1
_HEADER = "# The settings of this vla-rl run. It is rewritten whenever the run resumes.\n"
# These say how long, where and how fast a run goes, not what it learns, so they may change when it resumes.
_MAY_CHANGE = (
    "run.dir", "run.iterations", "run.save_every", "run.keep_saves", "run.device", "run.threads",
    "env.workers", "env.episodes_per_worker", "env.assets", "env.stepping",
    "rollout.batch_size", "rollout.spill_gib",
    "learner.ranks", "learner.micro_batch", "learner.activation_checkpointing", "policy.attention", "eval.",
)  # fmt: skip


@contextmanager
def claim(run: Path, config: Config) -> Iterator[None]:
    """Take a new folder, or one that holds this same run, and keep other processes out of it."""
    make_folder(run)
    recorded = run / "config.yaml"
    ours = recorded.is_file() and recorded.read_bytes().startswith(_HEADER.encode())
    if not ours and any(not path.name.startswith(".") for path in run.iterdir()):
        raise UserError(f"{run} holds files but no run. Set run.dir to a new folder.")
    lock = FileLock(run / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training in {run}. Wait for it, or set another run.dir.") from None
    try:
        if any((run / name).exists() for name in ("demos", "base", "saves", "latest")):
            _refuse_conflicts(run, load_config(str(recorded)), config)
        restore_link(run)
        done = saved_iteration(run)
        for scratch in run.glob(".*.*.partial"):  # what a killed stage left
            shutil.rmtree(scratch, ignore_errors=True)
        if done > config.run.iterations:
            raise UserError(f"{run} has already done {done} iterations. Set run.iterations to {done} or more.")
        write_text(
            recorded, _HEADER + yaml.safe_dump(config.model_dump(mode="json", exclude=_unset(config)), sort_keys=False)
        )
        # Lines after the last save belong to iterations that will be run again.
        write_text(run / "metrics.jsonl", "".join(f"{line}\n" for line in _lines(run)[:done]))
        yield
    finally:
        lock.release()


def _unset(config: Config) -> dict[str, Any]:
    """Policy keys that were left to the checkpoint stay out of the file, so that it reads back as the same config."""
    return {"policy": type(config.policy).model_fields.keys() - config.policy.model_fields_set}


def _refuse_conflicts(run: Path, recorded: Config, config: Config) -> None:
    was, now = flatten(recorded), flatten(config)
    if was["policy.path"] and now["policy.path"]:
        del now["policy.path"]  # the base may move: saves record its fingerprint
    changed = [
        f"{key} was {was[key]} and is now {now[key]}"
        for key in now
        if was[key] != now[key] and not key.startswith(_MAY_CHANGE)
    ]
    if changed:
        raise UserError(
            f"{run} holds a run with other settings: {'; '.join(changed)}. Restore them, or set another run.dir."
        )


def _lines(run: Path) -> list[str]:
    path = run / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def append_metrics(run: Path, metrics: dict[str, Any]) -> None:
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"format": METRICS_FORMAT} | metrics) + "\n")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    lines = [json.loads(line) for line in _lines(run)]
    for line in lines:
        check_format(line.get("format"), METRICS_FORMAT, run / "metrics.jsonl")
    return lines
