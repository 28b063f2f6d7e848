"""Sends metrics to TensorBoard and to Weights & Biases. `metrics.jsonl` is the record, and these mirror it."""

import secrets
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from vla_rl.checkpoint.metrics_file import INITIAL_VALIDATION_SUCCESS
from vla_rl.config.recipes import flatten
from vla_rl.config.schema import Config, Log
from vla_rl.errors import UserError
from vla_rl.files import write_text


class Tracker(Protocol):
    def add(self, metrics: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def open_trackers(run: Path, config: Config, iterations_done: int) -> list[Tracker]:
    """Open the trackers that `log.*` asks for. Weights & Biases also records the whole config."""
    trackers: list[Tracker] = []
    if config.log.tensorboard:
        trackers.append(TensorBoardTracker(run, iterations_done))
    if config.log.wandb:
        trackers.append(WandbTracker(run, config))
    return trackers


def check_trackers(settings: Log) -> None:
    if settings.wandb and not find_spec("wandb"):
        raise UserError("log.wandb needs vla-rl's `wandb` extra: pip install '.[wandb]'.")


def _tag(key: str) -> str:
    """Return a metric's name in a tracker. Both tools group their charts by what comes before a slash."""
    if "/" in key:
        return key
    name, _, unit = key.rpartition("_")
    if unit in ("seconds", "gib"):
        return f"{unit}/{name}"
    return f"train/{key}"


def _tagged_scalars(metrics: dict[str, Any]) -> dict[str, float]:
    return {_tag(key): float(value) for key, value in metrics.items() if key != INITIAL_VALIDATION_SUCCESS}


class TensorBoardTracker:
    def __init__(self, run: Path, iterations_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the iterations since the last save, which a resumed run repeats.
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=iterations_done + 1 if iterations_done else 0)

    def add(self, metrics: dict[str, Any]) -> None:
        for tag, value in _tagged_scalars(metrics).items():
            self._writer.add_scalar(tag, value, metrics["iteration"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WandbTracker:
    """A resumed run continues under the same id, which its folder keeps."""

    def __init__(self, run: Path, config: Config) -> None:
        wandb = import_module("wandb")
        id_file = run / "wandb_id.txt"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(8))
        run_id = id_file.read_text().strip()
        try:
            self._run = wandb.init(
                project=config.log.wandb, name=run.name, id=run_id, dir=run, config=flatten(config), resume="allow"
            )
        except wandb.Error as error:
            raise UserError(f"log.wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        self._run.define_metric("*", step_metric="train/iteration")  # wandb's own step cannot go back to a save

    def add(self, metrics: dict[str, Any]) -> None:
        self._run.log(_tagged_scalars(metrics))

    def close(self) -> None:
        self._run.finish()
