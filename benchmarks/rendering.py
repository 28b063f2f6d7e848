"""The renderers on LIBERO's 40 main tasks: MuJoCo's as it is, ours with OpenGL, and ours without.

python -m benchmarks.rendering [FOLDER]

Each task is drawn from both cameras at four moments of an episode in which the arm reaches down and about. Times are
CPU time on one thread. FOLDER/frames.png shows some frames side by side.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

os.environ.update(LP_NUM_THREADS="0", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # read when the libraries load

import numpy as np
from PIL import Image

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row, yes_or_no
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.cpu.renderer import CpuRenderer
from vla_rl.sim.robot import LIBERO_ROBOT

SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
IMAGE_SIZE = 256
CAMERAS = ("agentview", "robot0_eye_in_hand")
# The action of each stretch of 10 steps. The cameras look after each.
MOVES = (
    LIBERO_ROBOT.idle_action,
    (0.6, 0, -0.4, 0, 0, 0, -1),
    (0.4, 0.8, -0.5, 0, 0, 0.3, 1),
    (0, -1, 0, 0.2, 0, 0, 1),
)
ERROR_GAIN = 8  # in the picture


def measure_task(suite_name: str, task: int, picture: Path) -> Measurement:
    with closing(find_suite(suite_name).open(LIBERO_ROBOT.cameras, IMAGE_SIZE)) as simulator:
        world: Any = simulator.start(Episode(task, seed=0, max_steps=100, init_state=task))
        opengl = world.scene.renderer
        captures = []
        for action in MOVES:
            for _ in range(10):
                world.step(np.array(action, float))
            for camera in CAMERAS:
                captures.append(opengl.new_capture())
                opengl.capture(world.scene.data, camera, captures[-1])

        cpu = CpuRenderer(world.scene.model, IMAGE_SIZE)
        draws = {"mujoco": opengl.draw_everything, "opengl": opengl.draw, "cpu": cpu.draw}
        frames, milliseconds = draw_in_turns(draws, captures)

    errors = np.abs(frames["cpu"].astype(int) - frames["mujoco"])
    columns = [frames["mujoco"], frames["cpu"], (ERROR_GAIN * errors).clip(max=255).astype(np.uint8)]
    second_moment = [column[camera, ::-1, ::-1] for camera in (2, 3) for column in columns]
    Image.fromarray(np.hstack(second_moment)).save(picture)
    return milliseconds | {"identical": np.array_equal(frames["opengl"], frames["mujoco"]), "error": errors.mean()}


def draw_in_turns(
    draws: dict[str, Callable[[Any], np.ndarray]], captures: list[Any]
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Return each renderer's frames, and its milliseconds for two cameras."""
    frames: dict[str, list[np.ndarray]] = {name: [] for name in draws}
    seconds = dict.fromkeys(draws, 0.0)
    for draw in draws.values():
        for capture in captures[: len(CAMERAS)]:
            draw(capture)  # compiles
    for capture in captures:
        for name, draw in draws.items():
            started = time.process_time()
            frames[name].append(draw(capture))
            seconds[name] += time.process_time() - started
    milliseconds = {name: 1000 * total / len(MOVES) for name, total in seconds.items()}
    return {name: np.stack(drawn) for name, drawn in frames.items()}, milliseconds


def print_summary(name: str, tasks: list[Measurement]) -> None:
    mujoco, opengl, cpu = (fmean(task[key] for task in tasks) for key in ("mujoco", "opengl", "cpu"))
    print_row(
        name,
        f"{mujoco:.0f} ms",
        f"{mujoco / opengl:.2f}x",
        yes_or_no(all(task["identical"] for task in tasks)),
        f"{cpu:.1f} ms",
        f"{opengl / cpu:.1f}x",
        f"{min(task['opengl'] / task['cpu'] for task in tasks):.1f}x",
        f"{fmean(task['error'] for task in tasks):.2f}",
        f"{max(task['error'] for task in tasks):.2f}",
    )


def main(folder: Path) -> None:
    results = Results(folder)
    opengl_titles = ("`opengl` against it", "Identical")
    cpu_titles = ("`cpu`", "Against `opengl`", "Slowest task", "Mean error", "Worst task")
    print_header("Suite", "MuJoCo alone", *opengl_titles, *cpu_titles)
    all_tasks = []
    for suite in SUITES:
        tasks = []
        for task in range(len(find_suite(suite).tasks)):
            name = f"{suite}-{task}"
            tasks.append(results.get(name, partial(measure_task, suite, task, folder / f"{name}.png")))
        print_summary(suite, tasks)
        all_tasks += tasks
    print_summary("All 40 tasks", all_tasks)

    rows = [np.asarray(Image.open(folder / f"{suite}-0.png")) for suite in SUITES]
    Image.fromarray(np.vstack(rows)).save(folder / "frames.png")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-rendering"))
