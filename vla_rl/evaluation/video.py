"""Filming episodes by replaying their actions. Workers import this module, so nothing here imports torch."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import safe_name
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, Simulator, Suite, View
from vla_rl.sim.robot import RobotSpec

_SIZE = 256
_CAPTION_HEIGHT = 64  # above the picture, where a player's controls do not cover it


@dataclass(frozen=True)
class Clip:
    actions: np.ndarray
    success: bool
    label: str = ""


@dataclass(frozen=True)
class Video:
    """One or more attempts from the same start, side by side."""

    path: Path
    episode: Episode
    instruction: str
    takes: tuple[Clip, ...]

    @classmethod
    def of(cls, folder: Path, suite: Suite, episode: Episode, outcome: str, *takes: Clip) -> "Video":
        task = suite.tasks[episode.task]
        start = f"{episode.init_state:03d}_seed{episode.seed}"
        name = f"{safe_name(Path(suite.name).name)}_{episode.task:02d}_{safe_name(task.name)}_{start}_{outcome}.mp4"
        return cls(folder / name, episode, task.instruction, takes)


def render_videos(suite: Suite, films: list[Video], settings: PoolSettings, display: Display) -> None:
    if films:
        display.progress("Filming", 0, len(films))
        settings = PoolSettings(min(len(films), settings.workers), faults=settings.faults)
        with open_pool(suite, View(suite.robot.cameras[:1], _SIZE), settings) as pool:
            for done, _ in enumerate(pool.map(partial(_record, suite.robot), films), start=1):
                display.progress("Filming", done, len(films))


def _record(robot: RobotSpec, simulator: Simulator, film: Video) -> None:
    """Write an H.264 MP4 with a frame for every step."""
    length = (
        max(len(take.actions) for take in film.takes) + robot.control_hz // 2
    )  # the last frame stays, so that the outcome can be seen
    film.path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(film.path.resolve()), "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=robot.control_hz)
        stream.width, stream.height = _SIZE * len(film.takes), _SIZE + _CAPTION_HEIGHT
        stream.pix_fmt = "yuv420p"
        for pictures in islice(
            zip(*(_replay(robot, simulator, film, take) for take in film.takes), strict=True), length
        ):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.hstack(pictures), format="rgb24")))
        container.mux(stream.encode())


def _replay(robot: RobotSpec, simulator: Simulator, film: Video, take: Clip) -> Iterator[np.ndarray]:
    """The last picture repeats without end."""
    play, caption = EpisodeRunner(simulator, film.episode, robot), _caption(film.instruction, take)
    for action in take.actions:
        yield np.vstack([caption, play.world.image(robot.cameras[0])])
        play.step(action)
    if play.success != take.success:
        raise UserError(
            f"Replaying {film.path.stem} gave another outcome than running it did. The simulator or its version has "
            "changed, or it does not take all its randomness from the seed. Set eval.videos=0 to do without videos."
        )
    yield from repeat(np.vstack([caption, play.world.image(robot.cameras[0])]))


def _caption(instruction: str, take: Clip) -> np.ndarray:
    image = Image.new("RGB", (_SIZE, _CAPTION_HEIGHT), "#181818")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    outcome, color = ("success", "#70e090") if take.success else ("failure", "#ff8080")
    draw.text((6, 2), f"{take.label}{outcome} after {len(take.actions)} steps", color, font)
    draw.multiline_text((6, 17), textwrap.fill(instruction, 42, max_lines=3), "white", font, spacing=2)
    return np.asarray(image)
