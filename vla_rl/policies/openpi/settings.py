"""The settings that a checkpoint was trained with, and that say how to treat its inputs and outputs.

openpi's files do not record them, so they come from a preset. LeRobot's config.json does.
"""

import re
from dataclasses import dataclass, fields, replace
from typing import Any

from vla_rl.errors import UserError, suggest
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.source import Source
from vla_rl.sim.robot import LIBERO_ROBOT

_UNSUPPORTED_LEROBOT_KEYS = ("use_relative_actions", "use_visual_memory", "use_proprioceptive_memory")


@dataclass(frozen=True)
class Pi0Settings:
    """Each field has the name of the `policy.*` key that overrides it."""

    horizon: int
    max_tokens: int
    normalization: str
    chunk: int = 5
    cameras: tuple[str, ...] = LIBERO_ROBOT.cameras
    action_size: int | None = None  # None takes it from the length of the statistics
    delta_actions: bool = False
    state_in_prompt: bool = False
    flow_steps: int = 10


# The presets of each family, by name.
PRESETS = {
    "pi0": {
        "pi0_libero": Pi0Settings(
            horizon=50,
            max_tokens=48,
            normalization="zscore",
            action_size=LIBERO_ROBOT.action_size,
            # LIBERO's actions are deltas already, but these checkpoints were trained with the state subtracted again.
            delta_actions=True,
        ),
        "pi0_default": Pi0Settings(horizon=50, max_tokens=48, normalization="zscore"),
    },
    "pi05": {
        "pi05_libero": Pi0Settings(
            horizon=10, max_tokens=200, normalization="quantile", action_size=LIBERO_ROBOT.action_size
        ),
        "pi05_default": Pi0Settings(horizon=50, max_tokens=200, normalization="quantile", state_in_prompt=True),
    },
}


def is_lerobot(source: Source) -> bool:
    """Return whether the checkpoint is in LeRobot's layout, whose config.json names the family as its `type`."""
    return source.config.get("type") in PRESETS


def uses_libero_preset(options: Pi0Options) -> bool:
    return options.preset is not None and options.preset.endswith("_libero")


def read_settings(source: Source, options: Pi0Options, family: str) -> Pi0Settings:
    """Return the checkpoint's settings, with the user's overrides."""
    if is_lerobot(source):
        settings = _read_lerobot_settings(source, options, family)
    else:
        settings = _read_preset(source, options, family)
    return apply_overrides(settings, options)


def apply_overrides(settings: Pi0Settings, options: Pi0Options) -> Pi0Settings:
    """Replace the settings whose `policy.*` keys are set, and keep the chunk within the horizon."""
    overrides = {}
    for field in fields(settings):
        value = getattr(options, field.name, None)  # only pi0.5's options have `state_in_prompt`
        if value is not None:
            overrides[field.name] = value
    settings = replace(settings, **overrides)

    if options.chunk and settings.chunk > settings.horizon:
        raise UserError(f"policy.chunk is {settings.chunk}, but the policy predicts only {settings.horizon} actions.")
    return replace(settings, chunk=min(settings.chunk, settings.horizon))


def _read_preset(source: Source, options: Pi0Options, family: str) -> Pi0Settings:
    """Return the preset that `policy.preset` names, with the horizon of config.json if that has one."""
    presets = PRESETS[family]
    name = options.preset
    if name is None:
        raise UserError(
            f"The files in {source.folder} do not say how its inputs and actions are scaled. "
            f"Set policy.preset to one of: {', '.join(presets)}."
        )
    if name not in presets:
        raise UserError(f"{source.folder} holds {family}, which has no preset '{name}'. {suggest(name, presets)}")

    preset = presets[name]
    # The first key is openpi's, and the second is transformers'.
    horizon = source.config.get("action_horizon") or source.config.get("chunk_size") or preset.horizon
    return replace(preset, horizon=horizon)


def _read_lerobot_settings(source: Source, options: Pi0Options, family: str) -> Pi0Settings:
    config = source.config
    for name in ("preset", "stats_path", "stats_key", "normalization"):
        if getattr(options, name):
            raise UserError(
                f"{source.folder} is in LeRobot's layout, whose files hold its conventions. Remove policy.{name}."
            )
    unsupported = [key for key in _UNSUPPORTED_LEROBOT_KEYS if config.get(key)]
    if unsupported:
        raise UserError(f"{source.folder} sets {', '.join(unsupported)}, which is not supported.")

    return Pi0Settings(
        cameras=_lerobot_cameras(config["input_features"]),
        horizon=config["chunk_size"],
        max_tokens=config["tokenizer_max_length"],
        normalization="",  # LeRobot gives each feature its own
        chunk=config["n_action_steps"],
        action_size=config["output_features"]["action"]["shape"][0],
        state_in_prompt=family == "pi05",
        flow_steps=config.get("num_inference_steps", 10),
    )


def _lerobot_cameras(input_features: dict[str, Any]) -> tuple[str, ...]:
    """Return the cameras of LeRobot's image features in order, as `scene` and `wrist` where that is possible."""
    names = []
    for key, feature in input_features.items():
        if feature["type"] == "VISUAL" and "empty_camera" not in key:
            names.append(key.rpartition(".")[2])

    cameras = tuple("wrist" if re.search("wrist|hand|image2", name) else "scene" for name in names)
    if len(set(cameras)) < len(cameras):
        # These are not LIBERO's pair of cameras. They keep their names, and a simulator will ask for policy.cameras.
        return tuple(names)
    return cameras
