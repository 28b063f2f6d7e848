"""The few settings that are recorded beside weights in openpi's, RLinf's or transformers' layout.

openpi's converter and transformers write a config.json. openpi's trainer writes its whole config into metadata.pt,
and RLinf keeps its own beside a run's saves.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from vla_rl.config.parsing import validate
from vla_rl.errors import UserError
from vla_rl.model_files.rlinf import find_run_config
from vla_rl.policies.flow_config import FlowConfig
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.presets import Pi0Settings
from vla_rl.policies.options import MAX_HORIZON
from vla_rl.policies.source import Source
from vla_rl.policies.unknown_keys import warn_of_unknown_keys

_METADATA_FILE = "metadata.pt"
# The keys of openpi's and RLinf's configs, and the `policy.*` keys that mean the same.
_TRAINERS_KEYS = {
    "num_steps": "flow_steps",
    "num_action_chunks": "chunk",
    "action_horizon": "horizon",
    "max_token_len": "max_tokens",
    "discrete_state_input": "state_in_prompt",
    "extra_delta_transform": "delta_actions",
    "use_delta_joint_actions": "delta_actions",
    "adapt_to_pi": "adapt_to_pi",
}
_KEYS_WITHOUT_EFFECT = {
    # The tensors' shapes tell these, or `check_architecture` compares them.
    "action_dim", "paligemma_variant", "action_expert_variant", "max_state_dim", "max_action_dim",
    "model_type", "architectures", "vlm_config", "dit_config", "tie_word_embeddings",
    # How it was trained and saved.
    "precision", "dtype", "torch_dtype", "loss_reduction", "use_cache", "transformers_version",
}  # fmt: skip
# What transformers' config says of a stack of layers, and no tensor's shape does.
_ARCHITECTURE_KEYS = (
    "num_attention_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "layer_norm_eps",
    "rope_parameters",
)


class _Config(FlowConfig):
    action_horizon: int | None = Field(None, ge=1, le=MAX_HORIZON)  # openpi's
    chunk_size: int | None = Field(None, ge=1, le=MAX_HORIZON)  # transformers'


def apply_config(preset: Pi0Settings, source: Source) -> Pi0Settings:
    """Return the preset with what config.json records."""
    where = str(source.find("config.json"))
    warn_of_unknown_keys(source.config.keys() - {*_Config.model_fields, *_KEYS_WITHOUT_EFFECT}, where)
    config = validate(_Config, source.config, where)
    return replace(
        preset,
        horizon=config.action_horizon or config.chunk_size or preset.horizon,
        flow_steps=config.num_inference_steps,
        periods=config.periods,
        time_sampling=config.time_sampling,
    )


def check_architecture(source: Source, built: Any) -> None:
    """Refuse a config.json from transformers that describes other layers than those that were `built`."""
    stacks = {
        ("vlm_config", "vision_config"): built.vlm_config.vision_config,
        ("vlm_config", "text_config"): built.vlm_config.text_config,
        ("dit_config",): built.dit_config,
    }
    for location, stack in stacks.items():
        recorded = _section(source.config, *location)
        for key in _ARCHITECTURE_KEYS:
            supported = getattr(stack, key, None)
            if supported is not None and recorded.get(key, supported) != supported:
                raise UserError(
                    f"The config.json of {source.folder} sets {'.'.join(location)}.{key} to {recorded[key]}. "
                    f"Only {supported} is supported."
                )


def warn_of_disagreements(source: Source, options: Pi0Options, settings: Pi0Settings) -> None:
    """Name the settings in which the preset differs from the trainer's config, unless the user chose them."""
    recorded = _read_openpi_config(source.folder) | _read_rlinf_config(source.folder)
    trained_with = recorded.get("config_name", options.preset)
    if trained_with != options.preset:
        warnings.warn(
            f"RLinf trained {source.folder} with its config {trained_with}, and policy.preset is {options.preset}. "
            "Check that the horizon, the deltas and the prompt agree.",
            stacklevel=1,
        )
    corrections = []
    for recorded_key, key in _TRAINERS_KEYS.items():
        value = recorded.get(recorded_key)
        is_open = key in type(options).model_fields and getattr(options, key) is None
        if is_open and isinstance(value, int) and value != getattr(settings, key):
            corrections.append(f"policy.{key}={str(value).lower()}")
    if corrections:
        warnings.warn(
            f"The trainer of {source.folder} recorded other settings than the preset {options.preset} has. "
            f"To run the policy as it was trained, set {' '.join(corrections)}.",
            stacklevel=1,
        )


def _read_openpi_config(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA_FILE
    if not path.is_file():
        return {}
    config = _section(_read_metadata(path), "config")
    return _section(config, "model") | _section(config, "data")


def _read_rlinf_config(folder: Path) -> dict[str, Any]:
    run = find_run_config(folder)
    if run is None:
        return {}
    if run.openpi.get("state_indices"):
        raise UserError(f"RLinf trained {folder} on a part of the state (state_indices), which is not supported.")
    # A value such as `${..num_steps}` refers to the key of the model.
    resolved = {key: value for key, value in run.openpi.items() if not str(value).startswith("${")}
    return {"num_steps": run.num_steps, "num_action_chunks": run.num_action_chunks} | resolved


class _Placeholder:
    """Stands in for every class and function that a pickle names, so that none of them is imported or run."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_metadata(path: Path) -> object:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
            return torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        warnings.warn(
            f"{path} could not be read ({type(error).__name__}), so the preset was not compared with it.", stacklevel=1
        )
        return None


def _section(content: object, *keys: str) -> dict[str, Any]:
    """Return the dict that the keys lead to, which is empty if there is none."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}
