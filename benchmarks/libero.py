"""Our LIBERO against stock hf-libero, on a task of each suite: exactness, speed and memory.

python -m benchmarks.libero [FOLDER]

Times are CPU time, on one thread. Every variant runs the same episode, which grasps an object and waves it about.
"""

import hashlib
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

os.environ.update(LP_NUM_THREADS="0", OPENBLAS_NUM_THREADS="1")  # read when the libraries load

import numpy as np
import psutil

from benchmarks.common import Results
from tests.support.libero import IMAGE_KEYS, physics_state, stock_env, stock_state
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT

TASKS = {"libero_spatial": 0, "libero_object": 0, "libero_goal": 8, "libero_10": 0}
SIZE, CHUNK, CHUNKS, RESETS, CONCURRENT = 256, 8, 20, 2, 64


def script(world) -> tuple[np.ndarray, bool]:
    """Actions [chunks, CHUNK, 7], and whether they grasped anything."""
    env, rng, actions, grasped = world.scene.env, np.random.default_rng(0), [], False
    item = env.objects_dict[env.obj_of_interest[0]]
    rim = np.array([0, 0.045, 0.03]) if "bowl" in item.name else np.array([0, 0, 0.01])
    for step in range(CHUNKS * CHUNK):
        if step <= 10:  # until it has settled
            place = env.sim.data.body_xpos[env.obj_body_id[item.name]] + rim
        height = 0.15 if step < 45 else 0 if step < 85 else 0.2
        move = (15 * (place + np.array([0, 0, height]) - world.state()[:3])).clip(-1, 1)
        actions.append(np.array([*move, 0, 0, 0, 1 if step >= 72 else -1]))
        actions[-1][:6] += 0.4 * rng.uniform(-1, 1, 6) * (step >= 100)
        world.step(actions[-1])
        grasped |= env._check_grasp(env.robots[0].gripper, item.contact_geoms)
    return np.reshape(actions, (CHUNKS, CHUNK, 7)), bool(grasped)


class Clock(defaultdict):
    def __init__(self) -> None:
        super().__init__(float)

    @contextmanager
    def __call__(self, key: str):
        started = time.process_time()
        yield
        self[key] += time.process_time() - started


def digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def stock_with_cameras(name: str, actions: np.ndarray, every_step: bool) -> tuple[dict[str, float], list[str]]:
    """Times, and digests after each reset and chunk. Two stock renderers in one process spoil each other's pixels."""
    suite, clock, seen, wanted = find_suite(name), Clock(), [], True
    env, key = stock_env(suite, TASKS[name], camera_heights=SIZE, camera_widths=SIZE), "every" if every_step else "ends"

    def note(observation: dict) -> None:
        images = [observation[IMAGE_KEYS[camera]][::-1, ::-1] for camera in LIBERO_ROBOT.cameras]
        seen.append(digest(env.get_sim_state(), stock_state(observation), *images))

    def gate(sensor, blank: np.ndarray):  # disabling the observable would reset its clock
        return wraps(sensor)(lambda cache: sensor(cache) if wanted else blank)

    env.step(actions[0, 0])  # compiles robosuite's kernels
    env.seed(0)
    for state in suite.evaluation_states(TASKS[name])[:RESETS]:
        with clock(f"stock reset {key}"):
            env.reset()
            observation = env.set_init_state(state)
        note(observation)
    for observable in (env.env._observables[image] for image in IMAGE_KEYS.values()):
        observable._sensor = gate(observable._sensor, observable.obs)
    for chunk in actions:
        with clock(f"stock {key}"):
            for step, action in enumerate(chunk, start=1):
                wanted = every_step or step == len(chunk)
                observation = env.step(action)[0]
        note(observation)
    env.close()
    return dict(clock), seen


def ours_with_cameras(name: str, actions: np.ndarray) -> tuple[dict[str, float], list[str]]:
    clock, seen = Clock(), []

    def note(world, key: str) -> None:
        with clock(key):
            images = [world.image(camera) for camera in LIBERO_ROBOT.cameras]
        seen.append(digest(physics_state(world), world.state(), *images))

    with closing(find_suite(name).open(LIBERO_ROBOT.cameras, SIZE)) as simulator:
        simulator.start(episode(name, 0)).image("scene")  # builds the scene
        for index in range(RESETS):
            with clock("our reset"):
                world = simulator.start(episode(name, index))
            note(world, "first frames")
        for chunk in actions:
            with clock("our chunks"):
                for action in chunk:
                    world.step(action)
            note(world, "our chunks")
    return dict(clock), seen


def episode(name: str, index: int) -> Episode:
    return Episode(TASKS[name], 0, CHUNKS * CHUNK, init_state=index, reset_index=index)


def physics(name: str) -> dict[str, Any]:
    """Without cameras."""
    suite, clock, identical = find_suite(name), Clock(), True
    stock = stock_env(suite, TASKS[name], use_camera_obs=False, has_offscreen_renderer=False)
    with closing(suite.open((), SIZE)) as simulator:
        actions, grasped = script(simulator.start(episode(name, RESETS - 1)))
        stock.step(actions[0, 0])
        stock.seed(0)
        for state in suite.evaluation_states(TASKS[name])[:RESETS]:
            with clock("stock reset blind"):
                stock.reset()
                stock.set_init_state(state)
        world = simulator.start(episode(name, RESETS - 1))
        for chunk in actions:  # they take turns, so that a busy machine slows them alike
            for key, env in (("stock blind", stock), ("our physics", world)):
                with clock(key):
                    for action in chunk:
                        env.step(action)
            identical &= np.array_equal(stock.get_sim_state(), physics_state(world))
    return {"same states": identical, "grasped": grasped, "actions": actions.tolist(), **clock}


def cameras(name: str, actions: np.ndarray) -> dict[str, Any]:
    (seconds, seen), identical = ours_with_cameras(name, actions), True
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        for theirs, digests in processes.map(partial(stock_with_cameras, name, actions), (True, False)):
            seconds |= theirs
            identical &= digests == seen
    return {"identical": identical, **seconds}


def memory(name: str) -> dict[str, float]:
    with WorkerPool(find_suite(name), View(LIBERO_ROBOT.cameras, SIZE), 1, CONCURRENT) as pool:
        starts = [Episode(TASKS[name], seed, 100) for seed in range(CONCURRENT)]
        for commands in (starts, [np.zeros((2, 7))] * CONCURRENT):
            pool.submit(enumerate(commands))
            assert len(pool.ready()) == CONCURRENT
        (worker,) = (child for child in psutil.Process().children() if "vla_rl.sim.pool.worker" in str(child.cmdline()))
        return {"pss_gib": worker.memory_full_info().pss / 2**30}


def main(folder: Path) -> None:
    results = Results(folder)
    print("| Suite | Grasps | Identical | Physics and control | Two cameras | Same, stock at chunk ends ", end="")
    print(f"| Reset | Same, stock without renderer | {CONCURRENT} episodes |\n{'|---' * 9}|")
    for name in TASKS:
        blind = results.get(f"{name} physics", partial(physics, name))
        row = results.get(name, partial(cameras, name, np.array(blind["actions"]))) | blind
        row |= results.get(f"{name} memory", partial(memory, name))
        row["identical"] &= row["same states"]
        ratios = [
            row["stock blind"] / row["our physics"],
            row["stock every"] / row["our chunks"],
            row["stock ends"] / row["our chunks"],
            (row["stock reset every"] - 2 * row["first frames"]) / row["our reset"],  # stock draws them twice
            row["stock reset blind"] / row["our reset"],
        ]
        cells = [name, *("yes" if row[key] else "NO" for key in ("grasped", "identical"))]
        cells += [f"{ratio:.1f}x" for ratio in ratios]
        print(f"| {' | '.join(cells)} | {row['pss_gib']:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-libero"))
