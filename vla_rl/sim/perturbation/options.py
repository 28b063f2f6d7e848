"""The keys `env.perturb.*`, which LIBERO and tabletop share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from vla_rl.config.fields import Location
from vla_rl.config.options import FOR_RECORDS
from vla_rl.config.parsing import Section
from vla_rl.sim.rendering.options import RendererOptions


class Perturb(Section):
    """Each number is the most that an episode may draw. Zero leaves that part as it is."""

    camera_angle: float = Field(
        0,
        ge=0,
        le=90,
        description="Degrees by which the scene camera circles the table, and a third as many up or down.",
    )
    camera_distance: float = Field(0, ge=0, le=0.5, description="The share by which its distance changes.")
    camera_aim: float = Field(0, ge=0, le=30, description="Degrees by which it then pans, and tilts.")
    light: float = Field(0, ge=0, le=1, description="The share by which a light changes. At 1, it turns 45 degrees.")
    color: float = Field(0, ge=0, le=1, description="The share by which a body's red, green and blue each change.")
    noise: float = Field(0, ge=0, le=255, description="The deviation of each pixel's noise, in grey levels.")
    blur: float = Field(0, ge=0, le=32, description="The deviation of a Gaussian blur, in 256ths of the frame's side.")
    arm: float = Field(0, ge=0, le=0.15, description="Metres by which the hand starts aside along x and y, and higher.")
    paraphrases: Location | None = Field(None, description="A YAML file that lists other wordings for each task.")
    share: float = Field(1, gt=0, le=1, description="Of the episodes, the share that is perturbed. The rest are clean.")

    @model_serializer(mode="wrap")
    def _dump(self, handler: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
        """Records hold only the file's name, since its checksum tells it from others wherever it is."""
        content = dict(handler(self))
        if self.paraphrases and info.context == FOR_RECORDS:
            content["paraphrases"] = Path(self.paraphrases).name
        return content

    @property
    def is_on(self) -> bool:
        return any(self.model_dump(exclude={"share"}).values())


def _null_is_off(given: Any) -> Any:
    return {} if given is None else given


class PerturbOptions(RendererOptions):
    perturb: Annotated[Perturb, BeforeValidator(_null_is_off)] = Field(
        Perturb(), description="LIBERO, tabletop: what is drawn anew for each episode, as in `env.perturb.light=0.5`."
    )
