"""TensorBoard, and Weights & Biases. `metrics.jsonl` is the record, and these follow it."""

import secrets
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from vla_rl.config.recipes import flatten
from vla_rl.config.schema import Config, Log
from vla_rl.errors import UserError
from vla_rl.files import write_text


class Tracker(Protocol):
    def add(self, line: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


def open_trackers(run: Path, config: Config, iterations_done: int) -> list[Tracker]:
    """Open those that `log.*` asks for. Weights & Biases also records the whole config."""
    trackers: list[Tracker] = []
    if config.log.tensorboard:
        trackers.append(TensorBoard(run, iterations_done))
    if config.log.wandb:
        trackers.append(Wandb(run, config))
    return trackers


def check_trackers(settings: Log) -> None:
    if settings.wandb and not find_spec("wandb"):
        raise UserError("log.wandb needs vla-rl's `wandb` extra: pip install '.[wandb]'.")


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """Both tools group charts by what comes before a slash."""
    scalars = {}
    for key, value in line.items():
        name, _, unit = key.rpartition("_")
        tag = key if "/" in key else f"{unit}/{name}" if unit in ("seconds", "gib") else f"train/{key}"
        scalars[tag] = float(value)
    return scalars


class TensorBoard:
    def __init__(self, run: Path, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=done + 1)  # hides what will be run again

    def add(self, line: dict[str, Any]) -> None:
        for tag, value in _scalars(line).items():
            self._writer.add_scalar(tag, value, line["iteration"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    """A resumed run continues under the same id."""

    def __init__(self, run: Path, config: Config) -> None:
        wandb = import_module("wandb")
        if not (identity := run / "wandb_id.txt").exists():
            write_text(identity, secrets.token_hex(8))
        about = {"project": config.log.wandb, "name": run.name, "id": identity.read_text().strip()}
        try:
            self._run = wandb.init(dir=run, config=flatten(config), resume="allow", **about)
        except wandb.Error as error:
            raise UserError(f"log.wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from None
        self._run.define_metric("*", step_metric="train/iteration")  # its own steps cannot go back to a save

    def add(self, line: dict[str, Any]) -> None:
        self._run.log(_scalars(line))

    def close(self) -> None:
        self._run.finish()
