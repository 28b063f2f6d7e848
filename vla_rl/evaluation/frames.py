"""`frames/`: the pictures of episodes that cannot be replayed, kept for their videos. Nothing here imports torch.

Each episode is a zip file, with a JPEG for each observation and `index.json`, which gives their steps and instructions.
"""

import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vla_rl.errors import UserError
from vla_rl.files import atomic_write
from vla_rl.sim.pool.base import StepResult
from vla_rl.sim.protocol import Ending, Episode

FRAMES_FOLDER = "frames"
_INDEX_FILE = "index.json"
_MAX_SIDE = 256  # as in videos
_JPEG_QUALITY = 90


class Frame(NamedTuple):
    step: int  # how many actions had run
    instruction: str
    jpeg: bytes

    def decode(self) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(self.jpeg), formats=["JPEG"]).convert("RGB"))


def frames_path(evaluation: Path, episode: Episode) -> Path:
    return evaluation / FRAMES_FOLDER / f"{episode.task:02d}_{episode.init_state:03d}_seed{episode.seed}.zip"


class FrameWriter:
    """Holds the running episodes' frames, compressed, and writes each episode's as it ends."""

    def __init__(self, evaluation: Path, camera: str) -> None:
        """`camera` is the first of the pool's view."""
        self._evaluation = evaluation
        self._camera = camera
        self._frames: defaultdict[Episode, list[Frame]] = defaultdict(list)

    def add(self, episode: Episode, result: StepResult) -> None:
        image = Image.fromarray(result.frames.get(self._camera, result.images[0]))
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        self._frames[episode].append(Frame(result.steps, result.instruction, jpeg.getvalue()))
        if result.ending:
            frames = self._frames.pop(episode)
            if result.ending is not Ending.FAULT:
                _write_frames(frames_path(self._evaluation, episode), frames)


def _write_frames(path: Path, frames: list[Frame]) -> None:
    path.parent.mkdir(exist_ok=True)
    index = [{"step": frame.step, "instruction": frame.instruction} for frame in frames]
    with atomic_write(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(_INDEX_FILE, json.dumps(index))
        for number, frame in enumerate(frames):
            archive.writestr(f"{number:06d}.jpg", frame.jpeg)


def read_frames(path: Path) -> Iterator[Frame]:
    try:
        with zipfile.ZipFile(path) as archive:
            for number, entry in enumerate(json.loads(archive.read(_INDEX_FILE))):
                yield Frame(int(entry["step"]), str(entry["instruction"]), archive.read(f"{number:06d}.jpg"))
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged. Remove it, or set eval.videos=0 to do without videos.") from None
