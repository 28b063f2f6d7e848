"""LeRobot's config.json. Each key that LeRobot writes is a field here, or is listed as having no effect."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from vla_rl.config.parsing import Section, validate
from vla_rl.policies.flow_config import FlowConfig
from vla_rl.policies.options import MAX_FLOW_STEPS, MAX_HORIZON, MAX_VALUES
from vla_rl.policies.unknown_keys import warn_of_unknown_keys

STATE = "observation.state"
ACTION = "action"

NormalizationMode = Literal["IDENTITY", "MEAN_STD", "QUANTILES", "QUANTILE10", "MIN_MAX"]
FeatureType = Annotated[str, Field(pattern="^[A-Z_]+$")]  # as in ACTION; a type without a mode is not normalised

_KEYS_WITHOUT_EFFECT = {
    # Empty cameras are masked out, and only the newest observation is read.
    "empty_cameras", "n_obs_steps",
    # How it was trained, run and published.
    "freeze_vision_encoder", "train_expert_only", "train_state_proj", "gradient_checkpointing",
    "optimizer_lr", "optimizer_betas", "optimizer_eps", "optimizer_weight_decay", "optimizer_grad_clip_norm",
    "scheduler_warmup_steps", "scheduler_decay_steps", "scheduler_decay_lr",
    "device", "use_amp", "use_cache", "attention_implementation", "compile_model", "compile_mode",
    "push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision",
}  # fmt: skip
_OTHER_NAMES = ("num_steps", "resize_imgs_with_padding")  # of two fields: SmolVLA's, and pi0's before LeRobot 0.4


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


ConfigT = TypeVar("ConfigT", bound=LeRobotConfig)


def validate_config(model: type[ConfigT], content: dict[str, Any], where: str, other_keys: Collection[str]) -> ConfigT:
    """Validate the content of config.json, and warn of keys that are neither fields nor the family's `other_keys`."""
    known = {*model.model_fields, *_OTHER_NAMES, *_KEYS_WITHOUT_EFFECT, *other_keys}
    warn_of_unknown_keys(content.keys() - known, where)
    return validate(model, content, where)
