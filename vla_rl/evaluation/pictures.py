"""What an evaluation shows of its episodes: their videos, and the model's view of the first."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vla_rl.display import Display
from vla_rl.evaluation.frames import FrameWriter, frames_path
from vla_rl.evaluation.results import MODEL_VIEW_FILE, Results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.variants import example_tasks
from vla_rl.evaluation.video import Clip, Video, failures_first, render_stored_videos, render_videos
from vla_rl.rollout.collector import OnResult
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.pool.base import EnvPool, StepResult
from vla_rl.sim.protocol import Episode, Suite


def save_model_view(images: np.ndarray, out: Path, file: str = MODEL_VIEW_FILE) -> None:
    (out / file).parent.mkdir(exist_ok=True)
    if len(images):
        picture = Image.fromarray(np.hstack(list(images)))
    else:
        picture = Image.new("RGB", (160, 24), "white")
        ImageDraw.Draw(picture).text((4, 6), "This policy reads no camera.", "black")
    picture.save(out / file)


def picture_keeper(pool: EnvPool, episodes: list[Episode], out: Path, keep_frames: bool) -> OnResult:
    """Return a function that keeps what videos and the model's view need of episodes that cannot be replayed.

    For a benchmark, it keeps the example frames.
    """
    if pool.capabilities.replay:
        return _example_keeper(pool.suite, episodes, out)
    cameras = pool.view.cameras
    frame_writer = FrameWriter(out, cameras[0]) if keep_frames and cameras else None

    def keep_pictures(episode: Episode, result: StepResult) -> None:
        if episode == episodes[0] and result.steps == 0:
            save_model_view(result.images, out)
        if frame_writer:
            frame_writer.add(episode, result)

    return keep_pictures


def _example_keeper(suite: Suite, episodes: list[Episode], out: Path) -> OnResult:
    first_episodes: dict[int, Episode] = {}  # by task
    for episode in episodes:
        first_episodes.setdefault(episode.task, episode)
    files = {first_episodes[task]: file for task, file in example_tasks(suite, list(first_episodes)).items()}

    def keep_example(episode: Episode, result: StepResult) -> None:
        if result.steps == 0 and episode in files:
            save_model_view(result.images, out, files[episode])

    return keep_example


def has_videos(results: Results, out: Path, max_videos: int) -> bool:
    """Whether a finished evaluation was filmed with this `eval.videos`, and all of its videos are there."""
    return results["filmed"] == max_videos and all((out / video["file"]).exists() for video in results["videos"])


def replace_videos(
    suite: Suite, trajectories: list[Trajectory], out: Path, settings: EvalSettings, display: Display
) -> list[Video]:
    """Replace the evaluation's videos by those of up to `eval.videos` episodes."""
    if not suite.robot.cameras:
        return []
    folder = out / "videos"
    folder.mkdir(exist_ok=True)
    own_paths = {_describe_video(folder, suite, trajectory).path for trajectory in trajectories}
    can_replay = suite.capabilities.replay
    if not can_replay and settings.eval.videos:
        trajectories = _with_stored_frames(trajectories, out, display)

    videos = []
    for trajectory in failures_first(trajectories)[: settings.eval.videos]:
        if can_replay:
            clip = Clip.of(trajectory, suite)
        else:
            clip = Clip.stored(trajectory, frames_path(out, trajectory.episode))
        videos.append(_describe_video(folder, suite, trajectory, clip))
    if can_replay:
        render_videos(suite, videos, settings.pool, display)
    else:
        render_stored_videos(videos, suite.robot.fps, display)
    for path in own_paths - {video.path for video in videos}:
        path.unlink(missing_ok=True)
    return videos


def _describe_video(folder: Path, suite: Suite, trajectory: Trajectory, *clips: Clip) -> Video:
    outcome = "success" if trajectory.success else "failure"
    return Video.of(folder, suite, trajectory.episode, outcome, *clips)


def _with_stored_frames(trajectories: list[Trajectory], out: Path, display: Display) -> list[Trajectory]:
    stored = [trajectory for trajectory in trajectories if frames_path(out, trajectory.episode).exists()]
    missing = len(trajectories) - len(stored)
    if missing:
        display.say(f"{missing} episodes can have no video: their frames were not kept, as with eval.videos=0.")
    return stored
