"""What episodes are rewarded for."""

from typing import Self

from pydantic import Field, JsonValue, model_validator

from vla_rl.config.fields import Location
from vla_rl.config.parsing import Section


class Reward(Section):
    success: float = Field(1.0, ge=0, description="The weight of the task's own success.")
    env: float = Field(0.0, ge=0, description="The weight of the environment's own reward, summed over each chunk.")
    function: str | None = Field(None, description="Your reward, as `file.py:name` or `module:name`.")
    arguments: dict[str, JsonValue] = Field({}, description="Its keyword arguments, as in `reward.arguments.scale=2`.")
    function_weight: float = Field(1.0, description="Its weight.")
    model: Location | None = Field(None, description="A reward model from `vla-rl train-reward`.")
    model_weight: float = Field(1.0, gt=0, description="Its weight.")
    model_frames: int = Field(2, ge=1, le=16, description="How many last observations a new reward model reads.")

    @property
    def success_only(self) -> bool:
        return self.function is None and self.model is None and not self.env

    @model_validator(mode="after")
    def _something_rewards(self) -> Self:
        if self.success_only and not self.success:
            raise ValueError("success and env are 0, and there is no function or model, so nothing would be rewarded.")
        if self.arguments and self.function is None:
            raise ValueError("there are arguments, but no function to take them.")
        return self
