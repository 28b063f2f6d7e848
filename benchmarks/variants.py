"""What going from one variant of LIBERO-Plus to the next costs, and the memory over 1,000 of them.

VLA_RL_LIBERO_PLUS=DIR python -m benchmarks.variants [FOLDER]

The stock side is hf-libero's environment for the variant's task, since LIBERO-Plus's own code is never run.
"""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row, run_in_new_process
from tests.support.libero import stock_env
from vla_rl.config.schema import Env
from vla_rl.sim.protocol import Episode, Simulator
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.task_selection import select_tasks

KINDS = ("camera", "robot", "noise", "language")
TASKS = {"libero_spatial": 0, "libero_object": 3, "libero_goal": 8, "libero_10": 2}
IMAGE_SIZE = 256
VARIANTS_PER_KIND = 8
MEMORY_VARIANTS = 1000


def start_variant(simulator: Simulator, task: int) -> tuple[float, float]:
    """Return the CPU seconds until the initial state, and until both cameras' first frames."""
    started = time.process_time()
    world = simulator.start(Episode(task, 0, 1, init_state=0))
    ready = time.process_time()
    for camera in LIBERO_ROBOT.cameras:
        world.image(camera)
    return ready - started, time.process_time() - started


def measure_task(base_suite: str, base_task: int) -> Measurement:
    suite = find_suite("libero_plus", Env(base_suites=base_suite, base_tasks=base_task, kinds=KINDS))
    tasks = select_tasks(suite, None)
    seconds = {}
    with closing(suite.open(LIBERO_ROBOT.cameras, IMAGE_SIZE)) as simulator:
        start_variant(simulator, tasks[0])  # which builds the scene
        for kind in KINDS:
            of_kind = [task for task in tasks if suite.tasks[task].variant.kind == kind]
            spread = of_kind[:: max(1, len(of_kind) // VARIANTS_PER_KIND)]
            times = [start_variant(simulator, task) for task in spread]
            seconds[kind] = [fmean(column) for column in zip(*times, strict=True)]

    stock_suite = find_suite(base_suite)
    started = time.process_time()
    env = stock_env(stock_suite, base_task, camera_heights=IMAGE_SIZE, camera_widths=IMAGE_SIZE)
    built = time.process_time()
    env.seed(0)
    env.reset()
    env.set_init_state(stock_suite.evaluation_states(base_task)[0])
    return seconds | {"stock": [built - started, time.process_time() - started]}


def measure_memory() -> Measurement:
    """Return the resident GiB after each hundred variants, in the order in which an evaluation takes them."""
    suite = find_suite("libero_plus", Env(base_suites="libero_goal", kinds=KINDS, renderer="cpu"))
    tasks = select_tasks(suite, None)[:MEMORY_VARIANTS]
    resident = []
    with closing(suite.open(LIBERO_ROBOT.cameras, IMAGE_SIZE)) as simulator:
        for done, task in enumerate(tasks, start=1):
            start_variant(simulator, task)
            if done % 100 == 0:
                resident.append(psutil.Process().memory_info().rss / 2**30)
    return {"gib": resident, "scenes": len({suite.scene_key(task) for task in tasks})}


def main(folder: Path) -> None:
    results = Results(folder)
    measured = [
        results.get(name, partial(run_in_new_process, measure_task, name, task)) for name, task in TASKS.items()
    ]
    stock_built, stock_observed = (fmean(task["stock"][column] for task in measured) for column in (0, 1))
    print(f"Stock: {stock_built:.2f} s to build, and {stock_observed:.2f} s to the first observation.\n")
    print_header("Kind", "To the initial state", "Against building", "To the first observation", "Against stock's")
    for kind in KINDS:
        ready, observed = (fmean(task[kind][column] for task in measured) for column in (0, 1))
        ratios = (f"{stock_built / ready:.0f}x", f"{stock_observed / observed:.0f}x")
        print_row(kind, f"{1000 * ready:.0f} ms", ratios[0], f"{1000 * observed:.0f} ms", ratios[1])

    memory = results.get("memory", partial(run_in_new_process, measure_memory))
    sizes = ", ".join(f"{gib:.2f}" for gib in memory["gib"])
    print(f"\nResident GiB after each 100 variants, on {memory['scenes']} scenes: {sizes}")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-variants"))
