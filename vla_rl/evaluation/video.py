"""Filming an episode by replaying its actions. Workers import this module, so nothing here imports torch."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vla_rl.sim.protocol import CONTROL_HZ, Episode, Playthrough, Simulator

SIZE = 256
CAMERA = "scene"
_CAPTION_HEIGHT = 64
_HOLD_FRAMES = CONTROL_HZ // 2  # the last frame stays, so that the outcome can be seen


@dataclass(frozen=True)
class Film:
    path: Path
    episode: Episode
    instruction: str
    actions: np.ndarray
    success: bool


def record(simulator: Simulator, film: Film) -> None:
    """Write an H.264 MP4 with a frame for every step."""
    play, caption = Playthrough(simulator, film.episode), _caption(film)
    with av.open(str(film.path.resolve()), "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=CONTROL_HZ)
        stream.width, stream.height, stream.pix_fmt = SIZE, SIZE + _CAPTION_HEIGHT, "yuv420p"

        def show(frames: int) -> None:
            picture = np.vstack([play.world.image(CAMERA), caption])
            for _ in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))

        for action in film.actions:
            show(1)
            play.step(action)
        show(_HOLD_FRAMES)
        container.mux(stream.encode())
    if play.terminated != film.success:
        raise RuntimeError(f"Replaying {film.episode} gave another outcome than running it did.")


def _caption(film: Film) -> np.ndarray:
    image = Image.new("RGB", (SIZE, _CAPTION_HEIGHT), "#181818")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    outcome, color = ("success", "#70e090") if film.success else ("failure", "#ff8080")
    draw.text((6, 2), f"{outcome} after {len(film.actions)} steps", color, font)
    draw.multiline_text((6, 17), textwrap.fill(film.instruction, 42, max_lines=3), "white", font, spacing=2)
    return np.asarray(image)
