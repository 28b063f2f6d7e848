"""Recording the scripted expert. Workers import this module, so nothing here imports torch."""

from functools import partial
from pathlib import Path

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.demos.hdf5 import Demonstration, write_task
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import new_folder, safe_name
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import Episode, Playthrough, Simulator, Suite, View
from vla_rl.sim.suites import configured_suite, select_tasks

# A full rotation command is half a radian, so rotations get less noise. The gripper gets none.
_NOISE_SHAPE = np.array([1, 1, 1, 0.2, 0.2, 0.2, 0])
_TRIES = 20  # per demonstration


def collect(config: Config, out: Path, display: Display) -> None:
    """Write `demos.episodes` successful demonstrations of each task, from starts that evaluation never uses."""
    suite = configured_suite(config.env)
    tasks, wanted = select_tasks(suite, config.env.tasks), config.demos.episodes
    suite.expert()  # raises now if there is none
    view = View(config.compact.cameras, config.compact.image_size)
    with new_folder(out) as folder, WorkerPool(suite, view, config.env.workers, faults=config.faults) as pool:
        for position, task in enumerate(tasks):
            jobs = [(task, config.run.seed, index) for index in range(wanted)]
            demonstrations = []
            for demonstration in pool.map(partial(_demonstrate, suite, config), jobs):
                demonstrations.append(demonstration)
                display.progress("Demonstrations", position * wanted + len(demonstrations), len(tasks) * wanted)
            write_task(folder / f"{task:02d}_{safe_name(suite.tasks[task].name)}_demo.hdf5", demonstrations)
    display.say(f"Collected {len(tasks) * wanted} demonstrations in {out}")


def _demonstrate(suite: Suite, config: Config, simulator: Simulator, job: tuple[int, int, int]) -> Demonstration:
    """Noise on the executed action, but not on its label, shows the learner how to recover."""
    task, expert, rng = suite.tasks[job[0]], suite.expert(), np.random.default_rng([*job, 3])
    cameras = config.compact.cameras
    noise = config.demos.noise * (_NOISE_SHAPE if suite.action_size == len(_NOISE_SHAPE) else 1)
    for _ in range(_TRIES):
        limit = config.env.max_steps or task.max_steps
        play = Playthrough(simulator, Episode(job[0], int(rng.integers(2**32)), limit, settle_steps=suite.settle_steps))
        rows = []
        while not play.ending:
            label = expert(play.world)
            action = (label + noise * rng.standard_normal(len(label))).clip(-1, 1)
            rows.append((play.world.state(), action, label, *(play.world.image(camera) for camera in cameras)))
            play.step(action)
        if play.success:
            states, actions, labels, *images = map(np.stack, zip(*rows, strict=True))
            return Demonstration(task.instruction, dict(zip(cameras, images, strict=True)), states, actions, labels)
    raise UserError(
        f"The expert failed '{task.name}' {_TRIES} times in a row. Raise its step limit, or lower demos.noise."
    )
