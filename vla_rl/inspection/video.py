"""Drawing an episode: its cameras on the left, and on the right plots with a line that follows the step."""

import bisect
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from vla_rl.evaluation.video import IMAGE_SIZE, encode_video, letterbox, still_frame_count
from vla_rl.inspection.recorded import EpisodeRecord
from vla_rl.reporting.plots import plot_style, printable

_ROWS = 2  # of cameras
_HEIGHT = _ROWS * IMAGE_SIZE
_PLOT_WIDTH = 640
_DPI = 100
_LEGEND_ROWS = 8


class _Plots(NamedTuple):
    picture: np.ndarray
    step_columns: np.ndarray  # the pixel column of each step
    rows: slice  # of pixels, that the axes take


def write_episode_video(record: EpisodeRecord, path: Path) -> None:
    encode_video(path, record.robot.fps, _pictures(record))


def _pictures(record: EpisodeRecord) -> Iterator[np.ndarray]:
    plots = _draw_plots(record)
    steps = len(record.actions)
    for step in [*range(steps), *[steps] * still_frame_count(record.robot.fps)]:
        marked = plots.picture.copy()
        marked[plots.rows, plots.step_columns[step]] = 0
        frame_index = bisect.bisect_right(record.frame_steps, step) - 1
        yield np.hstack([_tile_cameras(record, frame_index), marked])


def _tile_cameras(record: EpisodeRecord, frame_index: int) -> np.ndarray:
    columns = math.ceil(len(record.frames) / _ROWS)
    canvas = Image.new("RGB", (columns * IMAGE_SIZE, _HEIGHT), "white")
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(14)
    for index, (camera, frames) in enumerate(record.frames.items()):
        column, row = divmod(index, _ROWS)
        left, top = column * IMAGE_SIZE, row * IMAGE_SIZE
        canvas.paste(Image.fromarray(letterbox(frames[frame_index])), (left, top))
        draw.text((left + 6, top + 4), printable(camera), "white", font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas).reshape(_HEIGHT, columns * IMAGE_SIZE, 3)


def _draw_plots(record: EpisodeRecord) -> _Plots:
    steps = len(record.actions)
    grippers = list(record.robot.gripper_columns)
    motion = [column for column in range(record.actions.shape[1]) if column not in grippers]
    panels = {title: columns for title, columns in (("Actions", motion), ("Gripper (+1 closes)", grippers)) if columns}
    heights = [2 if title == "Actions" else 1 for title in panels] + [1] * bool(record.values)

    with plot_style():
        figure = Figure(figsize=(_PLOT_WIDTH / _DPI, _HEIGHT / _DPI), dpi=_DPI, layout="constrained")
        heading = [textwrap.fill(printable(text), 85, max_lines=2) for text in (record.title, record.instruction)]
        figure.suptitle("\n".join(heading), fontsize=9)
        all_axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, columns) in zip(all_axes, panels.items(), strict=False):
            _plot_actions(axes, title, record.actions, columns)
        if record.values:
            all_axes[-1].plot(list(record.values), list(record.values.values()), marker=".", color="black")
            all_axes[-1].set_title("The critic's value", loc="left", fontsize=9)
        all_axes[-1].set(xlabel="Step", xlim=(0, steps))
        canvas = FigureCanvasAgg(figure)
        canvas.draw()

    top, bottom = all_axes[0].bbox, all_axes[-1].bbox  # in pixels from the lower left corner
    step_columns = np.linspace(bottom.x0, bottom.x1, steps + 1).round().astype(int)
    rows = slice(round(_HEIGHT - top.y1), round(_HEIGHT - bottom.y0))
    return _Plots(np.array(canvas.buffer_rgba())[..., :3], step_columns, rows)


def _plot_actions(axes: Axes, title: str, actions: np.ndarray, columns: list[int]) -> None:
    for column in columns:
        axes.stairs(actions[:, column], baseline=None, label=str(column))
    axes.set_title(title, loc="left", fontsize=9)
    if 1 < len(columns) <= 2 * _LEGEND_ROWS:
        legend_columns = math.ceil(len(columns) / _LEGEND_ROWS)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=legend_columns, fontsize=7, title="Column")
