"""The settings that a checkpoint was trained with, and that say how to treat its inputs and outputs.

openpi's files do not record them, so they come from a preset. LeRobot's config.json does.
"""

import re
from dataclasses import fields, replace
from typing import Any

from vla_rl.errors import UserError, suggest
from vla_rl.policies.clients import ClientConventions
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import PRESETS, Pi0Settings
from vla_rl.policies.source import Source

_UNSUPPORTED_LEROBOT_KEYS = ("use_relative_actions", "use_visual_memory", "use_proprioceptive_memory")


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
    if options.delta_columns is not None:
        overrides.setdefault("delta_actions", True)
    if options.cameras and settings.asset_id:
        overrides["clients"] = replace(settings.clients, camera_names=_match_slots(options.cameras, settings))
    settings = replace(settings, **overrides)

    if options.chunk and settings.chunk > settings.horizon:
        raise UserError(f"policy.chunk is {settings.chunk}, but the policy predicts only {settings.horizon} actions.")
    return replace(settings, chunk=min(settings.chunk, settings.horizon))


def _match_slots(cameras: tuple[str, ...], preset: Pi0Settings) -> dict[str, str]:
    """Return what the preset's clients call each of the user's cameras, which fill its slots in order."""
    client_cameras = preset.clients.known_cameras or preset.cameras
    names = {}
    for camera, slot in zip(cameras, preset.cameras, strict=False):
        if camera not in client_cameras and slot not in cameras:
            names[camera] = slot
    return names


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

    cameras = lerobot_cameras(config["input_features"])
    return Pi0Settings(
        cameras=tuple(cameras),
        horizon=config["chunk_size"],
        max_tokens=config["tokenizer_max_length"],
        normalization="",  # LeRobot gives each feature its own
        chunk=config["n_action_steps"],
        action_size=config["output_features"]["action"]["shape"][0],
        state_size=config["input_features"]["observation.state"]["shape"][0],
        state_in_prompt=family == "pi05",
        flow_steps=config.get("num_inference_steps", 10),
        clients=ClientConventions(camera_names=cameras),
    )


def is_lerobot_camera(key: str, feature: dict[str, Any]) -> bool:
    return feature["type"] == "VISUAL" and "empty_camera" not in key


def lerobot_cameras(input_features: dict[str, Any]) -> dict[str, str]:
    """Return LeRobot's name for each camera, in order. The cameras are `scene` and `wrist` where that is possible."""
    keys = [key for key, feature in input_features.items() if is_lerobot_camera(key, feature)]
    names = [key.rpartition(".")[2] for key in keys]
    if len(set(names)) < len(names):  # as in `observation.images.left.rgb`
        names = [key.removeprefix("observation.images.") for key in keys]

    cameras = tuple("wrist" if re.search("wrist|hand|image2", name) else "scene" for name in names)
    if len(set(cameras)) < len(cameras):
        # These are not LIBERO's pair of cameras. They keep their names, and a simulator will ask for policy.cameras.
        cameras = tuple(names)
    return dict(zip(cameras, names, strict=True))
