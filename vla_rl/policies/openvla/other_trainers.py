"""Saves of SimpleVLA-RL and RLinf, which leave out the files that they share with the checkpoint they started from."""

import os
import warnings
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.model_files import rlinf
from vla_rl.model_files.tensor_files import is_present
from vla_rl.policies.openvla.component_files import component_name, find_component_files
from vla_rl.policies.source import CONFIG_FILE, Source, find_folder, has_model_config
from vla_rl.sim.robot import LIBERO_ROBOT

PREPROCESSOR_FILE = "preprocessor_config.json"
TOKENIZER_FILE = "tokenizer.json"
STATISTICS_FILE = "dataset_statistics.json"
_REQUIRED_FILES = (CONFIG_FILE, PREPROCESSOR_FILE, TOKENIZER_FILE)
_RLINF_FAMILIES = {"openvla": "openvla", "openvla_oft": "openvla-oft"}


class ModelFiles:
    """Finds a checkpoint's JSON files: its adapter's, else its own, else those of the checkpoint it started from."""

    def __init__(self, source: Source, config_from: str | None) -> None:
        self._source = source
        self._origin = find_folder(config_from) if config_from else None
        self.borrowed: dict[str, Path] = {}  # those that were found in the checkpoint it started from

        lacking = [name for name in _REQUIRED_FILES if self._find_own(name) is None]
        if lacking and self._origin is None:
            self._origin = _find_origin(source)
        missing = [name for name in lacking if self.find(name) is None]
        if missing:
            raise UserError(self._explain_missing(missing))

    def find(self, name: str) -> Path | None:
        own = self._find_own(name)
        if own is None and self._origin and is_present(self._origin / name):
            self.borrowed[name] = self._origin / name
        return own or self.borrowed.get(name)

    def __getitem__(self, name: str) -> Path:
        """Return one of the files that every checkpoint has."""
        path = self.find(name)
        assert path is not None
        return path

    def _find_own(self, name: str) -> Path | None:
        source = self._source
        if name == CONFIG_FILE and source.adapter_folder and not has_model_config(source.adapter_folder):
            return source.folder / name if source.config else None
        return source.find(name)

    def _explain_missing(self, missing: list[str]) -> str:
        folder = self._source.folder
        problem = f"{folder} has no {CONFIG_FILE}" if CONFIG_FILE in missing else f"{folder / missing[0]} is missing"
        if self.find(STATISTICS_FILE) is None:
            missing = [*missing, STATISTICS_FILE]
        return (
            f"{problem}. SimpleVLA-RL and RLinf save only a part of a checkpoint. Copy {', '.join(missing)} from the "
            "base that the run started from, or name that base in policy.config_from."
        )


def rlinf_options(folder: Path) -> dict[str, Any]:
    """Return the `policy.*` keys under which RLinf ran a save, if its run's config is at hand."""
    run = rlinf.find_run_config(folder)
    if run is None or run.model_type not in _RLINF_FAMILIES:
        return {}
    options: dict[str, Any] = {"family": _RLINF_FAMILIES[run.model_type], "eval_transform": False}
    if run.unnorm_key:
        options["stats_key"] = run.unnorm_key
    if run.num_images_in_input and run.num_images_in_input <= len(LIBERO_ROBOT.cameras):
        options["cameras"] = LIBERO_ROBOT.cameras[: run.num_images_in_input]
    if run.model_type == "openvla_oft":
        options["stop_token"] = run.implement_version == "official"
        if run.num_action_chunks:
            options["chunk"] = run.num_action_chunks
    return options


def warn_of_what_the_files_cannot_tell(source: Source, oft: bool) -> None:
    shard = source.weights.files[0]
    has_critic = any(name.startswith("value_head.") for name in source.weights.specs)
    is_from_rlinf = shard.path.name == "full_weights.pt" or has_critic
    if oft and is_from_rlinf and "stop_token" not in source.options.model_fields_set:
        warnings.warn(
            f"{source.folder} was saved by RLinf, and does not say by which implement_version. Set "
            "policy.stop_token=false for its default, `rlinf`, or true for `official`, which is taken now.",
            stacklevel=1,
        )

    component_files = find_component_files(source.folder)
    in_shards = {name for file in source.weights.files if file.path not in component_files for name in file.specs}
    for path in component_files:
        if component_name(path) == "proprio_projector" and "proprio_projector.fc1.weight" in in_shards:
            warnings.warn(
                f"{path} replaces the proprio_projector that the shards hold. If it was copied from the run's base, "
                "remove it, since RL trained the one in the shards.",
                stacklevel=1,
            )


def _find_origin(source: Source) -> Path | None:
    """Return the folder that the trainer started from, if the save names one that is on this machine."""
    run = rlinf.find_run_config(source.folder)
    name = run.model_path if run else None
    if "use_proprio" in source.config:  # only SimpleVLA-RL adds this key, and only it keeps its base's statistics
        name = source.config.get("_name_or_path")
    is_here = isinstance(name, str) and os.path.isdir(name)  # noqa: PTH112  (another user's path may not be permitted)
    return Path(str(name)).resolve() if is_here else None
