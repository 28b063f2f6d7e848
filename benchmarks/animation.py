"""The README's picture: from a finished run, each task's first held-out start that failed before RL and not after.

python -m benchmarks.animation [RUN]
"""

import tempfile
from pathlib import Path

import av
from PIL import Image

from benchmarks.common import folder_argument
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.video import Clip, Video, render_videos
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.protocol import Episode, Suite
from vla_rl.sim.registry import configured_suite

OUT = Path("docs/before_after.gif")
FRAME_STRIDE = 2
COLORS = 128


def choose_videos(run: Path, suite: Suite, folder: Path) -> list[Video]:
    """Return a video for each task, in which the attempts before and after RL are side by side."""
    before = EpisodeLog(run / "eval/before").read()
    after = EpisodeLog(run / "eval/after").read()
    gained = [episode for episode in after if after[episode].success and not before[episode].success]

    first_gained: dict[int, Episode] = {}  # by task
    for episode in sorted(gained, key=lambda episode: episode.init_state or 0, reverse=True):
        first_gained[episode.task] = episode

    videos = []
    for _, episode in sorted(first_gained.items()):
        failure = Clip(before[episode].actions, success=False, label="Before RL: ")
        success = Clip(after[episode].actions, success=True, label="After: ")
        videos.append(Video.of(folder, suite, episode, "gained", failure, success))
    return videos


def read_frames(path: Path) -> list[Image.Image]:
    with av.open(str(path)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def main(run: Path) -> None:
    suite = configured_suite(load_config(run / "config.yaml").env)
    frames = []
    with tempfile.TemporaryDirectory() as scratch:
        videos = choose_videos(run, suite, Path(scratch))
        render_videos(suite, videos, PoolSettings(workers=1), Silent())
        for video in videos:
            frames += read_frames(video.path)[::FRAME_STRIDE]

    first, *rest = [frame.quantize(COLORS, Image.Quantize.FASTOCTREE) for frame in frames]
    frame_ms = 1000 * FRAME_STRIDE // suite.robot.fps
    first.save(OUT, save_all=True, append_images=rest, duration=frame_ms, loop=0)


if __name__ == "__main__":
    main(folder_argument("checkpoints/quickstart"))
