"""Turning a LeRobot checkpoint's config, processors and statistics into the settings that it is run with."""

import warnings
from dataclasses import replace
from typing import Any

from vla_rl.errors import UserError
from vla_rl.model_files.card import read_card
from vla_rl.policies.lerobot.checkpoint import LeRobotCheckpoint, config_folder
from vla_rl.policies.lerobot.config import ACTION
from vla_rl.policies.lerobot.processors import (
    AbsoluteActions,
    NewLine,
    Normalize,
    RelativeActions,
    Rename,
    StatePrompt,
    StepKinds,
    Tokenize,
    Unnormalize,
)
from vla_rl.policies.normalizer import PADDED_SIZE
from vla_rl.policies.openpi import aloha
from vla_rl.policies.openpi.lerobot.config import read_config
from vla_rl.policies.openpi.lerobot.version import Version, evident_version, likely_version, parse_version
from vla_rl.policies.openpi.norm_stats import NormStats
from vla_rl.policies.openpi.options import MAX_TOKENS, Pi0Options
from vla_rl.policies.openpi.presets import PRESETS, Pi0Settings
from vla_rl.policies.openpi.settings import apply_overrides
from vla_rl.policies.padded_resize import Bars
from vla_rl.policies.source import CONFIG_FILE, TOKENIZER_FILE, Source

_STEP_KINDS = {
    "pi0": StepKinds((Rename, NewLine, Tokenize, RelativeActions, Normalize), (Unnormalize, AbsoluteActions)),
    "pi05": StepKinds((Rename, RelativeActions, Normalize, StatePrompt, Tokenize), (Unnormalize, AbsoluteActions)),
}
_BARS: dict[Version, Bars] = {"0.3": "top_left", "0.4": "below_black", "0.5": "centred"}


def is_lerobot(config: dict[str, Any]) -> bool:
    """Return whether a config.json is LeRobot's, which names the family as its `type`."""
    return config.get("type") in tuple(PRESETS)


class Pi0LeRobotCheckpoint(LeRobotCheckpoint):
    def __init__(self, source: Source, options: Pi0Options, family: str) -> None:
        _refuse_openpi_options(source, options)
        self._options = options
        self._family = family
        legacy = options.lerobot_version == "legacy"
        config_path = config_folder(source) / CONFIG_FILE
        config = read_config(source.config, str(config_path), legacy)
        if config.type != family:
            raise UserError(f"{config_path} has the type {config.type}, but the weights are {family}'s.")
        super().__init__(source, config, _STEP_KINDS[family], legacy)

    def settings(self) -> Pi0Settings:
        """Return the checkpoint's settings, with the user's overrides."""
        self.check_images(self._options.cameras)
        self._check_tokenizer()
        self.warn_of_differences()
        config = self.config
        version = self._version()
        action_size = config.output_features[ACTION].shape[0] if ACTION in config.output_features else None
        delta_columns = self._delta_columns(action_size or PADDED_SIZE)
        pads_state = version == "0.4"
        settings = Pi0Settings(
            horizon=config.chunk_size,
            max_tokens=self._max_tokens(version),
            normalization="",  # LeRobot gives each feature its own
            chunk=config.n_action_steps,
            cameras=tuple(camera.name for camera in self.cameras),
            action_size=action_size,
            adapt_to_pi=config.adapt_to_pi_aloha,
            aloha_gripper=aloha.LEROBOT_GRIPPER if config.adapt_to_pi_aloha else aloha.OPENPI_GRIPPER,
            delta_actions=delta_columns is not None,
            delta_columns=delta_columns,
            state_in_prompt=self._family == "pi05",
            prompt_state_size=self.preprocessor.step(StatePrompt).max_state_dim if pads_state else 0,
            flow_steps=config.num_inference_steps,
            periods=config.periods,
            time_sampling=config.time_sampling,
            image_size=config.image_resolution,
            bars=_BARS[version],
            clients=self.clients,
        )
        return apply_overrides(self._order_cameras(settings), self._options)

    def norm_stats(self) -> NormStats:
        state = self.statistics.state_normalizer(self._options.state_size)
        actions = self.statistics.action_normalizer(self._options.action_size)
        return NormStats(state, actions)

    # The files.

    def _version(self) -> Version:
        if self._options.lerobot_version:
            return parse_version(self._options.lerobot_version)
        version = evident_version(self._source)
        if version:
            return version

        version = likely_version(self._source)
        if read_card(self._source.adapter_folder or self._source.folder).robot is not None:
            return version  # it was then trained here, with these very conventions

        # After a renaming, the config has the shapes of the base's cameras.
        may_have_bars = self._rename_map or not all(_is_square(camera.feature.shape) for camera in self.cameras)
        if self._family == "pi05" or may_have_bars:
            state_difference = "pads the state in the prompt to 32 values, and " if self._family == "pi05" else ""
            warnings.warn(
                f"{self.folder} does not record which LeRobot trained it, and is read as from {version}. Unlike 0.5, "
                f"0.4 {state_difference}pads images that are not square with -3. "
                "Set policy.lerobot_version to 0.4 or 0.5.",
                stacklevel=1,
            )
        return version

    # The inputs.

    def _order_cameras(self, settings: Pi0Settings) -> Pi0Settings:
        """Take the scene first, as every policy does, even if the network reads it second."""
        own = settings.cameras
        given = self._options.cameras
        if own == ("wrist", "scene") and not given and not self._legacy:
            return replace(settings, cameras=("scene", "wrist"), camera_order=(1, 0))
        return settings

    def _max_tokens(self, version: Version) -> int:
        step = self.preprocessor.step(Tokenize)
        if version == "0.3" or not step.truncation:
            return MAX_TOKENS
        return step.max_length or self.config.tokenizer_max_length

    def _check_tokenizer(self) -> None:
        step = self.preprocessor.step(Tokenize)
        is_paligemmas = step.tokenizer_name is None or "paligemma" in step.tokenizer_name.lower()
        if is_paligemmas or self._options.tokenizer or self._source.find(TOKENIZER_FILE):
            return
        problem = f"{self.preprocessor.path} has the tokenizer_name {step.tokenizer_name}"
        advice = "name its SentencePiece file in policy.tokenizer."
        if not step.artifacts:
            raise UserError(f"{problem}, which is not PaliGemma's. To use it, {advice}")
        # LeRobot saves its tokenizer beside the weights, and a fine-tune of those knows only that folder's path.
        warnings.warn(f"{problem}, which is taken to be a copy of PaliGemma's. If it is not, {advice}", stacklevel=1)

    def _delta_columns(self, action_size: int) -> tuple[int, ...] | None:
        relative = self.preprocessor.step(RelativeActions)
        absolute = self.postprocessor.step(AbsoluteActions)
        if relative.enabled and absolute.enabled:
            return relative.columns(action_size)
        if relative.enabled or absolute.enabled or self.config.use_relative_actions:
            raise UserError(
                f"{self.folder} asks for relative actions, but not all of use_relative_actions' steps are enabled: "
                f"{relative.names[0]} and {absolute.names[0]}. Make its processors agree with how it was trained."
            )
        return None

    def _differences(self) -> list[str]:
        config = self.config
        messages = super()._differences()
        if config.dtype == "bfloat16" and not self._options.bf16_rope:
            messages.append(
                "has the dtype bfloat16, to which LeRobot also rounds the rotary frequencies. "
                "Set policy.bf16_rope=true to do the same."
            )
        is_shortened = config.n_action_steps < config.chunk_size and not self._options.horizon
        if is_shortened and not self._legacy and evident_version(self._source) == "0.3":
            messages.append(
                f"predicts {config.chunk_size} actions (chunk_size), as in training. LeRobot 0.3 would predict only "
                f"n_action_steps: set policy.horizon={config.n_action_steps} to do the same."
            )
        return messages


def _refuse_openpi_options(source: Source, options: Pi0Options) -> None:
    for name in ("preset", "stats_path", "stats_key", "normalization"):
        if getattr(options, name):
            raise UserError(
                f"{source.folder} is in LeRobot's layout, whose files hold its conventions. Remove policy.{name}."
            )


def _is_square(image_shape: tuple[int, ...]) -> bool:
    """The channels, which may be first or last, are the shortest axis."""
    sides = sorted(image_shape)[-2:]
    return sides[0] == sides[-1]
