"""Videos of episodes, made by replaying their actions or from their stored frames.

Workers import this module, so nothing here imports torch.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.frames import read_frames
from vla_rl.files import atomic_write, safe_name
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Episode, Simulator, Suite, Task, View

IMAGE_SIZE = 256
_CAPTION_HEIGHT = 64  # above the picture, where a player's controls do not cover it
_REPLAY_CAUSES = "The simulator or its version has changed, or it does not take all its randomness from the seed."


@dataclass(frozen=True)
class Clip:
    """One attempt at an episode."""

    actions: np.ndarray  # [steps, action size]; in the robot's units, if they are to be replayed
    success: bool
    label: str = ""  # begins the caption
    frames: Path | None = None  # its stored frames, if it cannot be replayed

    @classmethod
    def of(cls, trajectory: Trajectory, suite: Suite, label: str = "") -> Self:
        return cls(trajectory.in_units("robot", suite.robot).actions, trajectory.success, label)

    @classmethod
    def stored(cls, trajectory: Trajectory, frames: Path, label: str = "") -> Self:
        return cls(trajectory.actions, trajectory.success, label, frames)


@dataclass(frozen=True)
class Video:
    """One or more attempts from the same start, side by side."""

    path: Path
    episode: Episode
    instruction: str
    clips: tuple[Clip, ...]

    @classmethod
    def of(cls, folder: Path, suite: Suite, episode: Episode, outcome: str, *clips: Clip) -> Self:
        """Describe a video in `folder`, whose file is named for its suite, task, start and outcome."""
        return cls.of_task(folder, suite.name, suite.tasks[episode.task], episode, outcome, *clips)

    @classmethod
    def of_task(cls, folder: Path, suite_name: str, task: Task, episode: Episode, outcome: str, *clips: Clip) -> Self:
        suite_part = safe_name(Path(suite_name).name)
        task_part = f"{episode.task:02d}_{safe_name(task.name)}"
        start_part = f"{episode.init_state:03d}_seed{episode.seed}"
        return cls(folder / f"{suite_part}_{task_part}_{start_part}_{outcome}.mp4", episode, task.instruction, clips)

    @property
    def start_name(self) -> str:
        return f"task {self.episode.task}, start {self.episode.init_state}"

    def describe(self, file: str) -> dict[str, Any]:
        """Return its entry in `results.json` or `comparison.json`."""
        start = {"task": self.episode.task, "init_state": self.episode.init_state, "seed": self.episode.seed}
        return {"file": file, "instruction": self.instruction, **start}


def failures_first(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Order episodes by how much they deserve a video: failures, then successes. Within each, the tasks take turns."""
    failures = [trajectory for trajectory in trajectories if not trajectory.success]
    successes = [trajectory for trajectory in trajectories if trajectory.success]
    return _interleave_tasks(failures) + _interleave_tasks(successes)


def render_videos(suite: Suite, videos: list[Video], settings: PoolSettings, display: Display) -> None:
    """Write the videos' files, as seen from the robot's first camera."""
    if not videos:
        return
    display.progress("Filming", 0, len(videos))
    view = View((suite.robot.cameras[0],), IMAGE_SIZE)
    pool_settings = PoolSettings(workers=min(len(videos), settings.workers), faults=settings.faults)
    with open_pool(suite, view, pool_settings) as pool:
        written = pool.map(partial(_write_replayed_video, suite), videos)
        for done, _ in enumerate(written, start=1):
            display.progress("Filming", done, len(videos))


def render_stored_videos(videos: list[Video], fps: float, display: Display) -> None:
    """Write the files of videos whose clips have stored frames. That takes no simulator and no robot."""
    for done, video in enumerate(videos):
        display.progress("Filming", done, len(videos))
        _write_video(video, fps, [_stored_pictures(video, clip) for clip in video.clips])
    display.progress("Filming", len(videos), len(videos))


def _interleave_tasks(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Return the first episode of every task, then the second of every task, and so on."""
    counts: Counter[int] = Counter()  # by task
    rounds: defaultdict[int, list[Trajectory]] = defaultdict(list)
    for trajectory in trajectories:
        task = trajectory.episode.task
        rounds[counts[task]].append(trajectory)
        counts[task] += 1
    return list(chain.from_iterable(rounds.values()))


def _write_replayed_video(suite: Suite, simulator: Simulator, video: Video) -> None:
    replays = [_replay(suite, simulator, video, clip) for clip in video.clips]
    _write_video(video, suite.robot.fps, replays)


def _write_video(video: Video, rate: float, pictures: list[Iterator[np.ndarray]]) -> None:
    """Write a frame for every step. `pictures` has an endless iterator for each clip."""
    frame_count = max(len(clip.actions) for clip in video.clips) + still_frame_count(rate)
    side_by_side = (np.hstack([next(clip_pictures) for clip_pictures in pictures]) for _ in range(frame_count))
    encode_video(video.path, rate, side_by_side)


def still_frame_count(rate: float) -> int:
    """The last picture stays for half a second, to show the outcome."""
    return max(1, int(rate // 2))


def encode_video(path: Path, rate: float, pictures: Iterable[np.ndarray]) -> None:
    """Write an H.264 MP4 of pictures that have one size, with even sides."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        atomic_write(path.absolute()) as scratch,
        av.open(str(scratch), "w", format="mp4", options={"movflags": "faststart"}) as container,
    ):
        stream = container.add_stream("libx264", rate=Fraction(rate).limit_denominator(1000))
        stream.pix_fmt = "yuv420p"
        for index, picture in enumerate(pictures):
            if index == 0:
                stream.height, stream.width, _ = picture.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())  # flushes the encoder


def replay_cameras(suite: Suite, episode: Episode, simulator: Simulator, clip: Clip) -> dict[str, list[np.ndarray]]:
    """Return each camera's frames before every action, and after the last. It runs in a worker, through `map`."""
    runner = EpisodeRunner(simulator, episode, suite)
    frames = {camera: [letterbox(runner.world.image(camera))] for camera in suite.robot.cameras}
    for action in clip.actions:
        runner.step(action)
        for camera, camera_frames in frames.items():
            camera_frames.append(letterbox(runner.world.image(camera)))
    if runner.success != clip.success:
        raise UserError(f"Replaying the episode gave another outcome than running it did. {_REPLAY_CAUSES}")
    return frames


def _replay(suite: Suite, simulator: Simulator, video: Video, clip: Clip) -> Iterator[np.ndarray]:
    """Yield a captioned picture before each action, and then the last picture without end."""
    runner = EpisodeRunner(simulator, video.episode, suite)
    draw_caption = cache(lambda instruction: _draw_caption(instruction, video, clip))
    camera = suite.robot.cameras[0]
    for action in clip.actions:
        yield np.vstack([draw_caption(runner.instruction), letterbox(runner.world.image(camera))])
        runner.step(action)
    if runner.success != clip.success:
        raise UserError(
            f"Replaying {video.path.stem} gave another outcome than running it did. {_REPLAY_CAUSES} "
            "Set eval.videos=0 to do without videos."
        )
    yield from repeat(np.vstack([draw_caption(runner.instruction), letterbox(runner.world.image(camera))]))


def _stored_pictures(video: Video, clip: Clip) -> Iterator[np.ndarray]:
    """Yield pictures as `_replay` does. Each frame stays until the step of the next, so the video keeps time."""
    assert clip.frames
    picture = np.zeros((_CAPTION_HEIGHT + IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    step = 0
    for frame in read_frames(clip.frames):
        yield from repeat(picture, frame.step - step)
        picture = np.vstack([_draw_caption(frame.instruction, video, clip), letterbox(frame.decode())])
        step = frame.step
    yield from repeat(picture)


def letterbox(frame: np.ndarray) -> np.ndarray:
    return np.asarray(ImageOps.pad(Image.fromarray(frame), (IMAGE_SIZE, IMAGE_SIZE)))


def _draw_caption(instruction: str, video: Video, clip: Clip) -> np.ndarray:
    image = Image.new("RGB", (IMAGE_SIZE, _CAPTION_HEIGHT), "#181818")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(12)
    outcome = "success" if clip.success else "failure"
    color = "#70e090" if clip.success else "#ff8080"
    draw.text((6, 2), f"{clip.label}{outcome} after {len(clip.actions)} steps", color, font)
    draw.text((IMAGE_SIZE - 6, 4), video.start_name, "#c0c0c0", ImageFont.load_default(10), anchor="ra")
    draw.multiline_text((6, 17), textwrap.fill(instruction, 42, max_lines=3), "white", font, spacing=2)
    return np.asarray(image)
