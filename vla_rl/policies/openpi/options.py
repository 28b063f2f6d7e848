"""The `policy.*` keys of pi0 and pi0.5."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from vla_rl.config.fields import Location
from vla_rl.config.options import Trait
from vla_rl.policies.options import (
    MAX_VALUES,
    AttentionOptions,
    CameraAndChunkOptions,
    FlowOptions,
    HorizonOptions,
    StateInPromptOptions,
    StatisticsOptions,
)

MAX_TOKENS = 8192  # Gemma's context


class Pi0Options(HorizonOptions, FlowOptions, CameraAndChunkOptions, AttentionOptions, StatisticsOptions):
    preset: str | None = Field(None, description="pi0: the conventions that it was trained with.")
    tokenizer: Annotated[Location | None, Trait.LOCAL] = Field(None, description="pi0: PaliGemma's SentencePiece file.")
    stats_path: Annotated[Location | None, Trait.LOCAL] = Field(
        None, description="pi0: a `norm_stats.json` from elsewhere."
    )
    action_size: int | None = Field(
        None, ge=1, le=MAX_VALUES, description="pi0: values per action. Default: the preset's."
    )
    state_size: int | None = Field(
        None, ge=0, le=MAX_VALUES, description="pi0: values per state. Default: the preset's."
    )
    delta_actions: bool | None = Field(
        None, description="pi0: predict `policy.delta_columns` relative to the state. Default: the preset's."
    )
    delta_columns: tuple[NonNegativeInt, ...] | None = Field(
        None, description="pi0: turns deltas on for these. Default: the preset's, the dataset's, or the first 6."
    )
    adapt_to_pi: bool | None = Field(
        None, description="pi0: convert ALOHA's joints and grippers as openpi does. Default: the preset's."
    )
    max_tokens: int | None = Field(
        None, ge=2, le=MAX_TOKENS, description="pi0: prompts are cut here. Default: the preset's."
    )
    bf16_rope: bool = Field(False, description="pi0: round the rotary frequencies to bfloat16, as openpi does.")
    lerobot_version: Annotated[str | None, Trait.KEPT] = Field(
        None,
        pattern=r"^(legacy|[0-9]{1,3}\.[0-9]{1,3}(\.[0-9]{1,3})?)$",
        description="pi0: the LeRobot that trained it, such as `0.4`. `legacy` reads it as vla-rl 0.1.0 did.",
    )


class Pi05Options(StateInPromptOptions, Pi0Options):
    pass
