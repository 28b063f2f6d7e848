"""Our LIBERO against stock hf-libero, on a task of each suite: exactness, speed and memory.

python -m benchmarks.libero [FOLDER]

Times are CPU time, on one thread. Every variant runs the same episode, which grasps an object and waves it about.
"""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(LP_NUM_THREADS="0", OPENBLAS_NUM_THREADS="1")  # read when the libraries load

import numpy as np
import psutil

from benchmarks.common import (
    Measurement,
    Results,
    folder_argument,
    print_header,
    print_row,
    run_in_new_process,
    yes_or_no,
)
from benchmarks.stock_cameras import CameraSwitch, stock_images
from tests.support.libero import physics_state, stock_env, stock_state
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT

TASKS = {"libero_spatial": 0, "libero_object": 0, "libero_goal": 8, "libero_10": 0}
CAMERAS = LIBERO_ROBOT.cameras
IMAGE_SIZE = 256
CHUNK_SIZE = 8
CHUNKS = 20
RESETS = 2
CONCURRENT_EPISODES = 64

# The steps at which the scripted episode moves on.
SETTLED_STEP = 10
DESCEND_STEP = 45
GRASP_STEP = 72
LIFT_STEP = 85
WAVE_STEP = 100


class Recording(NamedTuple):
    """What a variant with cameras did."""

    seconds: dict[str, float]
    digests: list[str]  # of the physics, the robot's state and the images, after each reset and each chunk


class CpuTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Add the block's CPU time to `seconds[name]`."""
        started = time.process_time()
        yield
        self.seconds[name] += time.process_time() - started


def digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def evaluation_episode(suite_name: str, index: int) -> Episode:
    return Episode(TASKS[suite_name], seed=0, max_steps=CHUNKS * CHUNK_SIZE, init_state=index, reset_index=index)


def height_above_object(step: int) -> float:
    """Return where the scripted gripper should be, in metres above the object's first position."""
    if step < DESCEND_STEP:
        return 0.15
    if step < LIFT_STEP:
        return 0.0
    return 0.2


def play_script(world: Any) -> tuple[np.ndarray, bool]:
    """Grasp an object and wave it about. Return the actions [CHUNKS, CHUNK_SIZE, 7], and whether the grasp held."""
    env = world.scene.env
    target = env.objects_dict[env.obj_of_interest[0]]
    grasp_offset = np.array([0, 0.045, 0.03] if "bowl" in target.name else [0, 0, 0.01])  # a bowl is held by its rim
    rng = np.random.default_rng(0)

    actions = []
    grasped = False
    for step in range(CHUNKS * CHUNK_SIZE):
        if step <= SETTLED_STEP:
            grasp_position = env.sim.data.body_xpos[env.obj_body_id[target.name]] + grasp_offset
        goal = grasp_position + np.array([0, 0, height_above_object(step)])
        gripper_position = world.state()[:3]
        translation = (15 * (goal - gripper_position)).clip(-1, 1)
        gripper = 1 if step >= GRASP_STEP else -1
        action = np.array([*translation, 0, 0, 0, gripper])
        noise = 0.4 * rng.uniform(-1, 1, 6)
        if step >= WAVE_STEP:
            action[:6] += noise

        world.step(action)
        actions.append(action)
        if env._check_grasp(env.robots[0].gripper, target.contact_geoms):
            grasped = True
    return np.reshape(actions, (CHUNKS, CHUNK_SIZE, 7)), grasped


def measure_physics(suite_name: str) -> Measurement:
    """Compare the two simulators without cameras. The result holds the actions that the other variants replay."""
    suite: Any = find_suite(suite_name)
    task = TASKS[suite_name]
    episode = evaluation_episode(suite_name, RESETS - 1)
    timer = CpuTimer()
    stock = stock_env(suite, task, use_camera_obs=False, has_offscreen_renderer=False)

    with closing(suite.open((), IMAGE_SIZE)) as simulator:
        actions, grasped = play_script(simulator.start(episode))
        stock.step(actions[0, 0])  # compiles robosuite's kernels
        stock.seed(0)
        for state in suite.evaluation_states(task)[:RESETS]:
            with timer.measure("stock reset blind"):
                stock.reset()
                stock.set_init_state(state)

        world = simulator.start(episode)
        same_states = True
        for chunk in actions:  # the two take turns, so that a busy machine slows them alike
            for name, env in (("stock blind", stock), ("our physics", world)):
                with timer.measure(name):
                    for action in chunk:
                        env.step(action)
            if not np.array_equal(stock.get_sim_state(), physics_state(world)):
                same_states = False
    return {"same states": same_states, "grasped": grasped, "actions": actions.tolist(), **timer.seconds}


def record_stock(suite_name: str, actions: np.ndarray, render_every_step: bool) -> Recording:
    """Run stock LIBERO, which renders either at every step or only at the end of each chunk."""
    suite: Any = find_suite(suite_name)
    task = TASKS[suite_name]
    env = stock_env(suite, task, camera_heights=IMAGE_SIZE, camera_widths=IMAGE_SIZE)
    variant = "every" if render_every_step else "ends"
    timer = CpuTimer()
    digests = []

    def record(observation: dict[str, np.ndarray]) -> None:
        digests.append(digest(env.get_sim_state(), stock_state(observation), *stock_images(observation)))

    env.step(actions[0, 0])  # compiles robosuite's kernels
    env.seed(0)
    for state in suite.evaluation_states(task)[:RESETS]:
        with timer.measure(f"stock reset {variant}"):
            env.reset()
            observation = env.set_init_state(state)
        record(observation)

    cameras = CameraSwitch()
    cameras.attach(env)
    for chunk in actions:
        with timer.measure(f"stock {variant}"):
            for step, action in enumerate(chunk, start=1):
                cameras.enabled = render_every_step or step == len(chunk)
                observation, *_ = env.step(action)
        record(observation)
    env.close()
    return Recording(timer.seconds, digests)


def record_ours(suite_name: str, actions: np.ndarray) -> Recording:
    timer = CpuTimer()
    digests = []

    def render_and_record(world: Any, timer_name: str) -> None:
        with timer.measure(timer_name):
            images = [world.image(camera) for camera in CAMERAS]
        digests.append(digest(physics_state(world), world.state(), *images))

    with closing(find_suite(suite_name).open(CAMERAS, IMAGE_SIZE)) as simulator:
        simulator.start(evaluation_episode(suite_name, 0)).image("scene")  # builds the scene
        for index in range(RESETS):
            with timer.measure("our reset"):
                world = simulator.start(evaluation_episode(suite_name, index))
            render_and_record(world, "first frames")
        for chunk in actions:
            with timer.measure("our chunks"):
                for action in chunk:
                    world.step(action)
            render_and_record(world, "our chunks")
    return Recording(timer.seconds, digests)


def measure_cameras(suite_name: str, actions: np.ndarray) -> Measurement:
    ours = record_ours(suite_name, actions)
    # Two stock renderers in one process spoil each other's pixels.
    every_step = run_in_new_process(partial(record_stock, suite_name, actions, render_every_step=True))
    chunk_ends = run_in_new_process(partial(record_stock, suite_name, actions, render_every_step=False))
    identical = ours.digests == every_step.digests == chunk_ends.digests
    return {"identical": identical, **ours.seconds, **every_step.seconds, **chunk_ends.seconds}


def measure_memory(suite_name: str) -> Measurement:
    """Return the proportional set size of one worker that has started and stepped many episodes."""
    episodes = [Episode(TASKS[suite_name], seed, max_steps=100) for seed in range(CONCURRENT_EPISODES)]
    chunks = [np.zeros((2, 7))] * CONCURRENT_EPISODES
    settings = PoolSettings(workers=1, episodes_per_worker=CONCURRENT_EPISODES)
    with WorkerPool(find_suite(suite_name), View(CAMERAS, IMAGE_SIZE), settings) as pool:
        for commands in (episodes, chunks):
            pool.submit(enumerate(commands))
            step_results = pool.ready()
            assert len(step_results) == CONCURRENT_EPISODES
        children = psutil.Process().children()
        (worker,) = [child for child in children if "vla_rl.sim.pool.worker" in " ".join(child.cmdline())]
        return {"pss_gib": worker.memory_full_info().pss / 2**30}


def main(folder: Path) -> None:
    results = Results(folder)
    print_header(
        "Suite",
        "Grasps",
        "Identical",
        "Physics and control",
        "Two cameras",
        "Same, stock at chunk ends",
        "Reset",
        "Same, stock without renderer",
        f"{CONCURRENT_EPISODES} episodes",
    )
    for suite_name in TASKS:
        physics = results.get(f"{suite_name} physics", partial(measure_physics, suite_name))
        cameras = results.get(suite_name, partial(measure_cameras, suite_name, np.array(physics["actions"])))
        memory = results.get(f"{suite_name} memory", partial(measure_memory, suite_name))

        stock_reset = cameras["stock reset every"] - 2 * cameras["first frames"]  # stock draws them twice
        speedups = [
            physics["stock blind"] / physics["our physics"],
            cameras["stock every"] / cameras["our chunks"],
            cameras["stock ends"] / cameras["our chunks"],
            stock_reset / cameras["our reset"],
            physics["stock reset blind"] / cameras["our reset"],
        ]
        print_row(
            suite_name,
            yes_or_no(physics["grasped"]),
            yes_or_no(physics["same states"] and cameras["identical"]),
            *(f"{speedup:.1f}x" for speedup in speedups),
            f"{memory['pss_gib']:.2f} GiB",
        )


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-libero"))
