"""What a robot's client sends, and the checks on it. `docs/remote.md` describes the protocol."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.errors import UserError
from vla_rl.network.messages import MALFORMED, MAX_PROMPT_CHARACTERS, unpack
from vla_rl.sim.checks import LARGEST_NUMBER

Finite = Annotated[float, Field(allow_inf_nan=False, gt=-LARGEST_NUMBER, lt=LARGEST_NUMBER)]
Text = Annotated[str, Field(min_length=1, max_length=MAX_PROMPT_CHARACTERS)]


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Hello(_Message):
    """A robot's description of itself. It does not move to give it."""

    protocol: Literal[1]
    tasks: dict[Text, Text] = Field(min_length=1)  # each task's instruction, by its name
    max_steps: int = Field(ge=1, le=MAX_EPISODE_STEPS)
    action_low: list[float] = Field(min_length=1)
    action_high: list[float]
    render_fps: Annotated[Finite, Field(gt=0)] | None
    renders: bool
    has_expert: bool
    stack_size: int = Field(1, ge=1)  # of its FrameStackObservation
    observation: Any  # an example, of which only the keys, shapes and types count

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        low = np.array(self.action_low)
        high = np.array(self.action_high)
        if low.shape != high.shape or not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError("action_low and action_high should have one length, and no low may be above its high")
        return self


class StepTexts(_Message):
    """What one action led to, without its numbers and images."""

    observation: Any
    info: dict[str, Any]


class Reply(_Message):
    """What a robot shows after a reset, or after the last action that it ran of a chunk."""

    observation: Any
    info: dict[str, Any]
    rewards: list[Finite]  # one for each action that ran
    texts: list[StepTexts] = []  # likewise
    terminated: Any
    truncated: Any
    render: Any = None
    expert_action: list[Finite] | None = None


MessageT = TypeVar("MessageT", bound=_Message)


def read_message(message: bytes | str, model: type[MessageT]) -> MessageT:
    with refusing_malformed("message"):
        content = unpack(message)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "message"
        raise UserError(f"Its {field:.100} is wrong. {problem['msg']}.") from None


@contextmanager
def refusing_malformed(field: str) -> Iterator[None]:
    """Turn what NumPy or msgpack raise on a robot's data into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (*MALFORMED, RecursionError) as error:
        raise UserError(f"Its {field} cannot be read: {error!s:.200}") from None
