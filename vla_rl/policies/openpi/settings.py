"""The settings that a checkpoint was trained with, and that say how to treat its inputs and outputs.

openpi's files record few of them, so they come from a preset. LeRobot's are read in `lerobot/`.
"""

from dataclasses import fields, replace

from vla_rl.errors import UserError, suggest
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import PRESETS, Pi0Settings
from vla_rl.policies.openpi.recorded import apply_config, warn_of_disagreements
from vla_rl.policies.source import Source


def uses_libero_preset(options: Pi0Options) -> bool:
    return options.preset is not None and options.preset.endswith("_libero")


def read_settings(source: Source, options: Pi0Options, family: str) -> Pi0Settings:
    """Return the settings of a checkpoint that is not in LeRobot's layout, with the user's overrides."""
    if options.lerobot_version:
        raise UserError(f"{source.folder} is not in LeRobot's layout. Remove policy.lerobot_version.")
    preset = _find_preset(source, options, family)
    settings = apply_overrides(apply_config(preset, source), options)
    warn_of_disagreements(source, options, settings)
    return settings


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


def _find_preset(source: Source, options: Pi0Options, family: str) -> Pi0Settings:
    presets = PRESETS[family]
    name = options.preset
    if name is None:
        raise UserError(
            f"The files in {source.folder} do not say how its inputs and actions are scaled. "
            f"Set policy.preset to one of: {', '.join(presets)}."
        )
    if name not in presets:
        raise UserError(f"{source.folder} holds {family}, which has no preset '{name}'. {suggest(name, presets)}")
    return presets[name]
