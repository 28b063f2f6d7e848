"""How a checkpoint's inputs and outputs are to be treated: from a preset for openpi's files, which do not say, and
from the files for LeRobot's."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import MissingStatistics, UserError, suggest
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.source import STATISTICS_FILE, Source
from vla_rl.sim.robot import LIBERO_ROBOT

LIBERO_ASSET = "physical-intelligence/libero"
_LEROBOT_MODES = {"MEAN_STD": "zscore", "QUANTILES": "quantile", "QUANTILE10": "decile", "MIN_MAX": "bounds"}
_LEROBOT_UNSUPPORTED = ("use_relative_actions", "use_visual_memory", "use_proprioceptive_memory")


@dataclass(frozen=True)
class Conventions:
    """The fields are named as the `policy.*` keys that override them."""

    horizon: int
    max_tokens: int
    normalization: str
    chunk: int = 5
    cameras: tuple[str, ...] = LIBERO_ROBOT.cameras
    action_size: int | None = None  # None: as long as the statistics
    delta_actions: bool = False
    state_in_prompt: bool = False
    flow_steps: int = 10


PRESETS = {
    "pi0": {
        # LIBERO's actions are changes already, but these checkpoints were trained with the state taken off once more.
        "pi0_libero": Conventions(50, 48, "zscore", action_size=LIBERO_ROBOT.action_size, delta_actions=True),
        "pi0_default": Conventions(50, 48, "zscore"),
    },
    "pi05": {
        "pi05_libero": Conventions(10, 200, "quantile", action_size=LIBERO_ROBOT.action_size),
        "pi05_default": Conventions(50, 200, "quantile", state_in_prompt=True),
    },
}


@dataclass(frozen=True)
class Statistics:
    state: Normalizer
    actions: Normalizer
    key: str | None = None
    borrowed: Path | None = None  # the file, if it lies outside the checkpoint


def is_lerobot(source: Source) -> bool:
    return source.config.get("type") in PRESETS


def read_conventions(source: Source, options: Pi0Options, family: str) -> tuple[Conventions, Statistics]:
    conventions = choose_conventions(source, options, family)
    if is_lerobot(source):
        return conventions, _lerobot_statistics(source, conventions)
    return conventions, _openpi_statistics(source, options, conventions)


def choose_conventions(source: Source, options: Pi0Options, family: str) -> Conventions:
    found = _lerobot_conventions(source, options, family) if is_lerobot(source) else _preset(source, options, family)
    return overridden(found, options)


def overridden(found: Conventions, options: Pi0Options) -> Conventions:
    chosen = {name: value for name in vars(found) if (value := getattr(options, name, None)) is not None}
    conventions = replace(found, **chosen)
    if options.chunk and conventions.chunk > conventions.horizon:
        raise UserError(
            f"policy.chunk is {conventions.chunk}, but the policy predicts only {conventions.horizon} actions."
        )
    return replace(conventions, chunk=min(conventions.chunk, conventions.horizon))


def _preset(source: Source, options: Pi0Options, family: str) -> Conventions:
    presets, name = PRESETS[family], options.preset
    if name is None:
        raise UserError(
            f"The files in {source.folder} do not say how its inputs and actions are scaled. "
            f"Set policy.preset to one of: {', '.join(presets)}."
        )
    if name not in presets:
        raise UserError(f"{source.folder} holds {family}, which has no preset '{name}'. {suggest(name, presets)}")
    horizon = source.config.get("action_horizon") or source.config.get("chunk_size")
    return replace(presets[name], horizon=horizon or presets[name].horizon)


def _openpi_statistics(source: Source, options: Pi0Options, conventions: Conventions) -> Statistics:
    key, named = None, options.stats_path
    path = Path(named) if named else source.find(STATISTICS_FILE)
    if path and options.stats_key:
        raise UserError(f"The statistics come from {path}, which has no keys. Remove policy.stats_key.")
    if path is None:
        # openpi keeps them in assets/<id>/, and RLinf in <id>/.
        paths = {
            str(p.parent.relative_to(source.folder)).removeprefix("assets/"): p
            for p in source.folder.rglob(STATISTICS_FILE)
        }
        if not paths:
            raise MissingStatistics(
                f"{source.folder} has no {STATISTICS_FILE}. Name the one that it was trained with in policy.stats_path."
            )
        for_libero = (options.preset or "").endswith("_libero") and (source.suite or "libero").startswith("libero")
        key = source.choose_statistics(sorted(paths), sorted(paths), [LIBERO_ASSET] if for_libero else [])
        path = paths[key]
    statistics, mode = read_json(path)["norm_stats"], conventions.normalization
    # Lists may be padded with zeros to the network's width.
    state = Normalizer.of(statistics["state"], mode, 1e-6, str(path), _unpadded(statistics["state"], conventions))
    actions = Normalizer.of(
        statistics["actions"], mode, 1e-6, str(path), conventions.action_size or _used(statistics["actions"])
    )
    return Statistics(state, actions, key, path if named else None)


def _unpadded(statistics: dict[str, Any], conventions: Conventions) -> int:
    return (
        LIBERO_ROBOT.state_size
        if conventions.action_size == LIBERO_ROBOT.action_size and _used(statistics) <= LIBERO_ROBOT.state_size
        else _used(statistics)
    )


def _used(statistics: dict[str, Any]) -> int:
    return len(np.trim_zeros(np.abs(statistics["mean"]) + np.abs(statistics["std"]), "b"))


def _lerobot_conventions(source: Source, options: Pi0Options, family: str) -> Conventions:
    config = source.config
    for name in ("preset", "stats_path", "stats_key", "normalization"):
        if getattr(options, name):
            raise UserError(
                f"{source.folder} is in LeRobot's layout, whose files hold its conventions. Remove policy.{name}."
            )
    if unsupported := [key for key in _LEROBOT_UNSUPPORTED if config.get(key)]:
        raise UserError(f"{source.folder} sets {', '.join(unsupported)}, which is not supported.")
    images = [
        key
        for key, feature in config["input_features"].items()
        if feature["type"] == "VISUAL" and "empty_camera" not in key
    ]
    names = [key.rpartition(".")[2] for key in images]
    cameras = tuple("wrist" if re.search("wrist|hand|image2", name) else "scene" for name in names)
    if len(set(cameras)) < len(cameras):  # not LIBERO's pair: the simulators will ask for policy.cameras
        cameras = tuple(names)
    return Conventions(
        config["chunk_size"],
        config["tokenizer_max_length"],
        normalization="",  # each feature has its own
        chunk=config["n_action_steps"],
        cameras=cameras,
        action_size=config["output_features"]["action"]["shape"][0],
        state_in_prompt=family == "pi05",
        flow_steps=config.get("num_inference_steps", 10),
    )


def _lerobot_statistics(source: Source, conventions: Conventions) -> Statistics:
    def scaling(processor: str, feature: str, kind: str, size: int | None) -> Normalizer:
        path, name = source.folder / f"policy_{processor}.json", source.config["normalization_mapping"][kind]
        if name == "IDENTITY":
            return Normalizer(np.zeros(size or 0), np.ones(size or 0))
        files = [
            SafetensorsFile(source.folder / Path(step["state_file"]).name)
            for step in read_json(path)["steps"]
            if step.get("state_file")
        ]
        values = {
            key.rpartition(".")[2]: file.read(key).tolist()
            for file in files
            for key in file.specs
            if key.rpartition(".")[0] == feature
        }
        if not values:
            raise MissingStatistics(
                f"{path} has no statistics for {feature}. A base model needs fine-tuning before it can act."
            )
        return Normalizer.of(values, _LEROBOT_MODES[name], 1e-8, str(path), size)

    state_size = source.config["input_features"]["observation.state"]["shape"][0]
    return Statistics(
        scaling("preprocessor", "observation.state", "STATE", state_size),
        scaling("postprocessor", "action", "ACTION", conventions.action_size),
    )
