"""The `env.*` keys of a user's gymnasium environment."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from vla_rl.config.fields import Names, one_or_several
from vla_rl.config.options import Options

Columns = Annotated[tuple[int, ...], BeforeValidator(one_or_several)]


class RobotOptions(Options):
    """What an environment's spaces and observations leave unclear."""

    state_keys: Names | None = Field(None, description="gymnasium: the observation's entries that make the state.")
    image_keys: dict[str, str] = Field(
        {}, description="gymnasium: each camera's entry, as in `env.image_keys.top=cam0.rgb`. Default: by their names."
    )
    instruction_key: str | None = Field(None, description="gymnasium: the entry, or key of `info`, that instructs.")
    success_key: str | None = Field(
        None, description="gymnasium: the key of `info` that states success. Default: `success` or `is_success`."
    )
    success_rule: Literal["sparse_reward", "terminal_reward", "info"] = Field(
        "sparse_reward",
        description="gymnasium: where `info` states nothing, success is terminating with the episode's only positive "
        "reward, or with any positive reward, or is never counted.",
    )
    control_hz: float | None = Field(None, gt=0, description="gymnasium: actions a second. Default: its `render_fps`.")
    gripper_columns: Columns = Field((), description="gymnasium: the action values that -1 opens and +1 closes.")


class GymOptions(RobotOptions):
    arguments: dict[str, JsonValue] = Field(
        {}, description="gymnasium: keyword arguments that make it, as in `env.arguments.obs_type=pixels`."
    )
    wrapper: Names = Field(
        (), description="gymnasium: a wrapper, or a list of them, as `file.py:name` or `module:name`."
    )
