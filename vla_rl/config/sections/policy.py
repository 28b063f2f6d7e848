"""Which policy is loaded, and which of its parts train."""

from importlib.util import find_spec
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vla_rl.config.extensions import FAMILIES, ExtensionPoint
from vla_rl.config.fields import Location, Names, one_or_several
from vla_rl.config.options import OpenSection
from vla_rl.config.parsing import Section
from vla_rl.errors import UserError

RobotField = Literal["control_hz", "action_bounds", "gripper_columns", "camera_sizes"]
Quantization = Literal["int8", "nf4"]


class Policy(OpenSection):
    """The other `policy.*` keys belong to the families, each in its `options.py`."""

    extension_point: ClassVar[ExtensionPoint] = FAMILIES

    path: Location | None = Field(None, description="A folder or a hub name. Unset, or bare: imitate the expert first.")
    family: str | None = Field(
        None, description="Needed only where the checkpoint's files cannot tell. Your own: `file.py:name`."
    )
    dtype: Literal["float32", "bfloat16"] = Field("float32", description="Of frozen weights and matrix products.")
    quantization: Quantization | None = Field(
        None, description="Holds the frozen linear layers in 8 or 4 bits. It needs the `quantize` extra."
    )
    action_units: Literal["robot", "unit_range"] | None = Field(
        None, description="Whether -1 and 1 stand for the robot's bounds. Default: what the checkpoint records."
    )
    allow_mismatch: Annotated[tuple[RobotField, ...], BeforeValidator(one_or_several)] = Field(
        (), description="Where the robots of a checkpoint, a dataset and an environment may differ."
    )

    def names_user_code(self) -> bool:
        return ":" in (self.family or "")

    def check_installed(self) -> None:
        """Refuse a key whose library is missing. This is no validator, since a run's config is read without it too."""
        if self.quantization and not find_spec("bitsandbytes"):
            raise UserError(
                f"policy.quantization={self.quantization} needs bitsandbytes. Install vla-rl with its `quantize` "
                "extra: pip install '.[quantize]'."
            )


class Compact(Section):
    cameras: Names = Field(
        ("scene", "wrist"), min_length=1, description="What a new compact policy sees, and what demonstrations record."
    )
    image_size: int = Field(64, ge=16, le=512, description="Its image size, which is also that of demonstrations.")
    chunk: int = Field(4, ge=1, le=64, description="Actions per query.")
    bins: int = Field(21, ge=2, le=1024, description="How many evenly spaced values each part of an action can take.")


Mode = Literal["lora", "full", "frozen"]


class Tune(Section):
    vision: Mode = Field("lora", description="The vision towers.")
    language: Mode = Field("lora", description="The language model and the projectors into it.")
    head: Mode = Field("lora", description="The output head, or an action expert.")

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if {self.vision, self.language, self.head} == {"frozen"}:
            raise ValueError("every part is frozen. Set one to lora or full.")
        return self


class Lora(Section):
    rank: int = Field(16, ge=1, le=4096, description="Of the adapters.")
    alpha: float | None = Field(None, gt=0, description="They are scaled by alpha / rank. Default: the rank.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
