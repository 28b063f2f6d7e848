"""Which runs a sweep has: their settings, and the names of their folders."""

import hashlib
import itertools
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config.commands import check_installed, warn_of_unread_keys
from vla_rl.config.recipes import Overrides, flatten, load_config, override_keys
from vla_rl.config.schema import Config
from vla_rl.errors import UserError

MAX_RUNS = 1000
RUNS_FOLDER = "runs"
_MAX_NAME_LENGTH = 120


class PlannedRun(NamedTuple):
    name: str
    folder: Path
    config: Config

    @property
    def settings_checksum(self) -> str:
        """It is the same wherever the sweep is moved, and however many runs share the machine."""
        return _checksum(flatten(self.config.changed("run", dir=None, threads=None)))


def plan_runs(
    recipe: str | Path, settings: Overrides, over: Mapping[str, Sequence[Any]], out: Path
) -> list[PlannedRun]:
    """Check every combination. They come seed by seed, so that a sweep that is cut short has tried every setting."""
    settings = settings if isinstance(settings, Mapping) else list(settings)
    _check_axes(over, override_keys(settings))
    keys = sorted(over, key=lambda key: key != "run.seed")

    runs: dict[str, PlannedRun] = {}  # by the checksum of their settings
    for values in itertools.product(*(over[key] for key in keys)):
        combination = dict(zip(keys, values, strict=True))
        config = load_config(recipe, combination, defaults=settings)
        check_installed("train", config)
        name = _name_run(config, sorted(over))
        checksum = _checksum(flatten(config))
        if checksum in runs:
            raise UserError(f"Two combinations have the same settings, {name}. Name each value once.")
        folder = out / RUNS_FOLDER / name
        remote = config.run.remote and f"{config.run.remote.rstrip('/')}/{name}"
        runs[checksum] = PlannedRun(name, folder, config.changed("run", dir=str(folder), remote=remote))

    planned = list(runs.values())
    if "run.dir" in override_keys(settings):
        warnings.warn(f"`vla-rl sweep` does not read run.dir. Its runs are in {out / RUNS_FOLDER}.", stacklevel=1)
    if "policy.path" not in over:
        warn_of_unread_keys("train", [*override_keys(settings), *over], planned[0].config)
    return planned


def _check_axes(over: Mapping[str, Sequence[Any]], fixed_keys: list[str]) -> None:
    if not over:
        raise UserError("Name a key to vary, as in --over run.seed=0,1,2.")
    for key, values in over.items():
        if isinstance(values, str) or not len(values) or any(isinstance(value, str) and not value for value in values):
            raise UserError(f"{key} needs a list of values, none of them empty, as in --over {key}=A,B.")
        if key in fixed_keys:
            raise UserError(f"{key} is both set and varied. Leave it to --over.")
        if key in ("run.dir", "run.remote"):
            raise UserError(f"A sweep gives each run its own {key}, so it cannot vary that.")
    count = math.prod(len(values) for values in over.values())
    if count > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, above the limit of {MAX_RUNS:,}.")


def _name_run(config: Config, keys: list[str]) -> str:
    """Name it by its checked values, so that 1e-3 and 0.001 find one folder. What cannot be in a name is hashed."""
    content = config.model_dump(mode="json")
    words = []
    for key in keys:
        section, name, *entry = key.split(".", maxsplit=2)
        value = content[section][name][entry[0]] if entry else content[section][name]
        words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    exact = ",".join(words)
    safe = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]+", "_", word) for word in words)
    if safe == exact and len(safe) <= _MAX_NAME_LENGTH:
        return safe
    return f"{safe[:_MAX_NAME_LENGTH]}-{_checksum(words)[:8]}"


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
