"""The README's picture: from a finished run, each task's first held-out start that failed before RL and not after.

python -m benchmarks.animation [RUN]
"""

import sys
import tempfile
from pathlib import Path

import av
from PIL import Image

from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.video import Clip, Video, render_videos
from vla_rl.sim.registry import configured_suite
from vla_rl.sim.robot import LIBERO_ROBOT

OUT, STRIDE = Path("docs/before_after.gif"), 2


def main(run: Path) -> None:
    suite = configured_suite(load_config(run / "config.yaml").env)
    before, after = (EpisodeLog(run / "eval" / stage).read() for stage in ("before", "after"))
    gained = [episode for episode in after if after[episode].success and not before[episode].success]
    firsts = {episode.task: episode for episode in sorted(gained, key=lambda one: one.init_state, reverse=True)}
    with tempfile.TemporaryDirectory() as scratch:
        films, frames = [], []
        for _, episode in sorted(firsts.items()):
            takes = Clip(before[episode].actions, False, "Before RL: "), Clip(after[episode].actions, True, "After: ")
            films.append(Video.of(Path(scratch), suite, episode, "gained", *takes))
        render_videos(suite, films, 1, Silent())
        for film in films:
            with av.open(str(film.path)) as video:
                frames += [frame.to_image() for frame in video.decode(video=0)][::STRIDE]
    first, *rest = (frame.quantize(128, Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(OUT, save_all=True, append_images=rest, duration=1000 * STRIDE // LIBERO_ROBOT.control_hz, loop=0)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/quickstart"))
