"""LeRobot's config.json. Each key that LeRobot writes is a field here, or is listed as having no effect."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.policies.openpi.flow_config import FlowConfig
from vla_rl.policies.openpi.unknown_keys import warn_of_unknown_keys
from vla_rl.policies.options import MAX_FLOW_STEPS, MAX_HORIZON, MAX_VALUES

STATE = "observation.state"
ACTION = "action"

NormalizationMode = Literal["IDENTITY", "MEAN_STD", "QUANTILES", "QUANTILE10", "MIN_MAX"]
FeatureType = Annotated[str, Field(pattern="^[A-Z_]+$")]  # as in ACTION; a type without a mode is not normalised

_KEYS_WITHOUT_EFFECT = {
    # The tensors' shapes tell these.
    "paligemma_variant", "action_expert_variant", "proj_width", "max_action_dim",
    # Empty cameras are masked out, and only the newest observation is read.
    "empty_cameras", "n_obs_steps",
    # The processors' steps hold the values that count.
    "relative_exclude_joints", "action_feature_names",
    # These need a memory, which is refused.
    "memory_frames", "memory_stride", "memory_temporal_attention_every",
    # A network that learned to continue a chunk also learned to start one.
    "rtc_training_max_delay",
    # How it was trained, run and published.
    "freeze_vision_encoder", "train_expert_only", "train_state_proj", "gradient_checkpointing",
    "optimizer_lr", "optimizer_betas", "optimizer_eps", "optimizer_weight_decay", "optimizer_grad_clip_norm",
    "scheduler_warmup_steps", "scheduler_decay_steps", "scheduler_decay_lr",
    "device", "use_amp", "use_cache", "attention_implementation", "compile_model", "compile_mode",
    "push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision",
}  # fmt: skip
_UNSUPPORTED_KEYS = ("use_visual_memory", "use_proprioceptive_memory", "use_delta_joint_actions_aloha")
_OLDER_NAMES = ("num_steps", "resize_imgs_with_padding")  # of two fields, before LeRobot 0.4
# All that vla-rl 0.1.0 refused, and all that it read.
_LEGACY_UNSUPPORTED_KEYS = ("use_relative_actions", "use_visual_memory", "use_proprioceptive_memory")
_LEGACY_KEYS = (
    "type", "input_features", "output_features", "normalization_mapping",
    "chunk_size", "n_action_steps", "tokenizer_max_length", "num_inference_steps",
)  # fmt: skip


class Feature(Section):
    model_config = ConfigDict(extra="ignore")

    type: str
    shape: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class LeRobotConfig(FlowConfig):
    type: str
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[FeatureType, NormalizationMode]
    chunk_size: int = Field(ge=1, le=MAX_HORIZON)
    n_action_steps: PositiveInt
    tokenizer_max_length: int = Field(ge=2)
    num_inference_steps: int = Field(
        10, ge=1, le=MAX_FLOW_STEPS, validation_alias=AliasChoices("num_inference_steps", "num_steps")
    )
    image_resolution: tuple[PositiveInt, PositiveInt] | None = Field(
        None, validation_alias=AliasChoices("image_resolution", "resize_imgs_with_padding")
    )
    max_state_dim: int = Field(32, ge=1, le=MAX_VALUES)
    adapt_to_pi_aloha: bool = False
    use_relative_actions: bool = False
    use_peft: bool = False
    rtc_config: dict[str, Any] | None = None
    dtype: str | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for key, feature in (self.input_features | self.output_features).items():
            if key in (STATE, ACTION) and (len(feature.shape) > 1 or feature.shape[0] > MAX_VALUES):
                raise ValueError(
                    f"{key} has the shape {list(feature.shape)}. It should be one size, up to {MAX_VALUES}."
                )
        return self

    @field_validator("input_features", "output_features", mode="before")
    @classmethod
    def _null_is_empty(cls, features: Any) -> Any:
        """A base model may leave its features to the dataset that it is tuned on."""
        return {} if features is None else features


def read_config(content: dict[str, Any], where: str, legacy: bool) -> LeRobotConfig:
    """Validate the content of config.json, refuse what is not supported, and warn of keys that are not known."""
    refused_keys = _LEGACY_UNSUPPORTED_KEYS if legacy else _UNSUPPORTED_KEYS
    unsupported = [key for key in refused_keys if content.get(key)]
    if unsupported:
        condition = " with policy.lerobot_version=legacy" if legacy else ""
        raise UserError(f"{where} sets {', '.join(unsupported)}, which is not supported{condition}.")
    if legacy:
        content = {key: value for key, value in content.items() if key in _LEGACY_KEYS}

    known = {*LeRobotConfig.model_fields, *_OLDER_NAMES, *_KEYS_WITHOUT_EFFECT, *_UNSUPPORTED_KEYS}
    warn_of_unknown_keys(content.keys() - known, where)
    return validate(LeRobotConfig, content, where)
