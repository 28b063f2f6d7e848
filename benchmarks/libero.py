"""Our LIBERO against stock hf-libero, on a task of each suite: exactness, speed and memory.

python -m benchmarks.libero [FOLDER]

Times are CPU time, on one thread. Every variant runs the same episode, which grasps an object and waves it about.
"""

import os
import sys
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

os.environ.update(LP_NUM_THREADS="0", OPENBLAS_NUM_THREADS="1")  # read when the libraries load

import numpy as np
import psutil

from benchmarks.common import Results
from tests.support.libero import IMAGE_KEYS, physics_state, stock_env, stock_state
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import CAMERAS, Episode, View
from vla_rl.sim.suites import find_suite

TASKS = {"libero_spatial": 0, "libero_object": 0, "libero_goal": 8, "libero_10": 0}
SIZE, CHUNK, CHUNKS, CONCURRENT = 256, 8, 20, 64


def script(world) -> tuple[np.ndarray, bool]:
    """Actions [chunks, CHUNK, 7], and whether they grasped anything."""
    env, rng, actions, grasped = world.stage.env, np.random.default_rng(0), [], False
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


class Stock:
    """`sparse` renders only on a chunk's last step."""

    def __init__(self, suite, task: int, cameras: bool, sparse: bool = False) -> None:
        options = {"use_camera_obs": cameras, "has_offscreen_renderer": cameras}
        self.env = stock_env(suite, task, camera_heights=SIZE, camera_widths=SIZE, **options)
        self.states, self.sparse, self.wanted = suite.evaluation_states(task), sparse, True
        self.env.seed(0)

    def reset(self, index: int) -> None:
        self.env.reset()
        self.observation = self.env.set_init_state(self.states[index])
        for key in IMAGE_KEYS.values() if self.sparse else ():  # disabling an observable would reset its clock
            observable = self.env.env._observables[key]
            observable._sensor = partial(self._gate, observable._sensor, observable.obs)

    def _gate(self, sensor, blank: np.ndarray, cache: dict) -> np.ndarray:
        return sensor(cache) if self.wanted else blank

    def run(self, chunk: np.ndarray) -> None:
        if self.env.env.has_offscreen_renderer:
            self.env.sim._render_context_offscreen.gl_ctx.make_current()
        for step, action in enumerate(chunk, start=1):
            self.wanted = step == len(chunk)
            self.observation = self.env.step(action)[0]

    def equals(self, world, images: dict[str, np.ndarray]) -> bool:
        pairs = [(self.env.get_sim_state(), physics_state(world)), (stock_state(self.observation), world.state())]
        pairs += [(self.observation[IMAGE_KEYS[camera]][::-1, ::-1], image) for camera, image in images.items()]
        return all(np.array_equal(*pair) for pair in pairs)


def measure(name: str) -> dict[str, float | bool]:
    suite, task, seconds = find_suite(name), TASKS[name], defaultdict(float)

    @contextmanager
    def clock(key: str):
        started = time.process_time()
        yield
        seconds[key] += time.process_time() - started

    def look(world) -> dict[str, np.ndarray]:
        return {camera: world.image(camera) for camera in CAMERAS}

    stocks = {
        "blind": Stock(suite, task, False),
        "every": Stock(suite, task, True),
        "ends": Stock(suite, task, True, True),
    }
    with closing(suite.open((), SIZE)) as blind, closing(suite.open(CAMERAS, SIZE)) as seeing:
        episodes = [Episode(task, 0, CHUNKS * CHUNK, init_state=index, reset_index=index) for index in range(2)]
        actions, grasped = script(blind.start(episodes[1]))  # also compiles, and builds the scene
        look(seeing.start(episodes[0]))
        identical = True
        for index, episode in enumerate(episodes):
            for key, stock in stocks.items():
                with clock(f"stock reset {key}"):
                    stock.reset(index)
            with clock("our reset"):
                sighted = seeing.start(episode)
            with clock("first frames"):
                images = look(sighted)
            identical &= stocks["every"].equals(sighted, images)
        unsighted = blind.start(episodes[1])
        for chunk in actions:  # the variants take turns, so that a busy machine slows them alike
            for key, stock in stocks.items():
                with clock(f"stock {key}"):
                    stock.run(chunk)
            with clock("our physics"):
                for action in chunk:
                    unsighted.step(action)
            with clock("our chunks"):
                for action in chunk:
                    sighted.step(action)
                images = look(sighted)
            identical &= stocks["blind"].equals(unsighted, {})
            identical &= stocks["every"].equals(sighted, images) and stocks["ends"].equals(sighted, images)
    return {"identical": identical, "grasped": grasped, **seconds}


def memory(name: str) -> dict[str, float]:
    with WorkerPool(find_suite(name), View(CAMERAS, SIZE), 1, CONCURRENT) as pool:
        starts = [Episode(TASKS[name], seed, 100) for seed in range(CONCURRENT)]
        for commands in (starts, [np.zeros((2, 7))] * CONCURRENT):
            pool.submit(enumerate(commands))
            assert len(pool.ready()) == CONCURRENT
        (worker,) = psutil.Process().children()
        return {"pss_gib": worker.memory_full_info().pss / 2**30}


def main(folder: Path) -> None:
    results = Results(folder)
    titles = [
        "Suite",
        "Grasps",
        "Identical",
        "Physics and control",
        "Two cameras",
        "Same, stock at chunk ends",
        "Reset",
    ]
    print(f"| {' | '.join(titles)} | Same, stock without renderer | {CONCURRENT} episodes |\n{'|---' * 9}|")
    for name in TASKS:
        row = results.get(name, partial(measure, name)) | results.get(f"{name} memory", partial(memory, name))
        ratios = [
            row["stock blind"] / row["our physics"],
            row["stock every"] / row["our chunks"],
            row["stock ends"] / row["our chunks"],
            (row["stock reset every"] - 2 * row["first frames"]) / row["our reset"],  # stock draws them twice
            row["stock reset blind"] / row["our reset"],
        ]
        cells = [
            name,
            *("yes" if row[key] else "NO" for key in ("grasped", "identical")),
            *(f"{r:.1f}x" for r in ratios),
        ]
        print(f"| {' | '.join(cells)} | {row['pss_gib']:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-libero"))
