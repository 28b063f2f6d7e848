"""Episodes a second on a LIBERO task: our collector, TorchRL's, and gymnasium's AsyncVectorEnv on stock LIBERO.

python -m benchmarks.peers [FOLDER]

It needs the `benchmarks` extra. Each has a worker for every core, the same random policy, two 256-pixel cameras and
chunks of 8. An episode is a reset, 10 settling steps and 216 more. Building scenes and compiling are not timed.
"""

import math
import os
import sys
import time
from functools import partial, wraps
from pathlib import Path

os.environ.update(LP_NUM_THREADS="0", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # read when the libraries load

import gymnasium as gym
import numpy as np
import torch

from benchmarks.common import Results, cores, in_a_new_process
from tests.support.libero import IMAGE_KEYS, stock_env, stock_state
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs
from vla_rl.policies.compact.policy import CompactConfig, CompactPolicy, split_words
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.runtime.devices import choose_device
from vla_rl.sim.libero.stock import import_libero
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.opengl import import_triton_first
from vla_rl.sim.robot import LIBERO_ROBOT

SUITE, SIZE, CHUNK, CHUNKS, SETTLE, WORKERS = find_suite("libero_spatial"), 256, 8, 27, 10, cores()
INSTRUCTION = SUITE.tasks[0].instruction


def make_policy() -> CompactPolicy:
    torch.manual_seed(0)
    settings = CompactConfig(
        vocabulary=sorted(set(split_words(INSTRUCTION))), cameras=LIBERO_ROBOT.cameras, image_size=SIZE, chunk=CHUNK
    )
    return CompactPolicy(settings).to(choose_device("auto"))


@torch.no_grad()
def choose(policy: CompactPolicy, images: torch.Tensor, state: torch.Tensor) -> np.ndarray:
    inputs = Inputs(images, state.float(), policy.prompts([INSTRUCTION] * len(state))).to(policy.device)
    return policy.decode(policy.act(inputs, 1.0, [np.random.default_rng()] * len(state)).choice.cpu(), None)


def ours() -> tuple[int, float]:
    """Each measurement returns the chunks that were run, and the seconds."""
    policy, count = make_policy(), 2 * WORKERS
    with WorkerPool(SUITE, policy.view, WORKERS, 2) as pool:
        collector = Collector(pool, Agent(policy), [0], WORKERS)
        collector.collect([Episode(0, 0, 1, n) for n in range(WORKERS)], 1.0)
        episodes = [Episode(0, n, CHUNK * CHUNKS, n % 50, settle_steps=SETTLE) for n in range(count)]
        started = time.perf_counter()
        played = collector.collect(episodes, 1.0, RolloutStorage(list(range(count)), CHUNKS, math.inf, Path()))
        return sum(len(one.chunks) for one in played), time.perf_counter() - started


def torchrl_env():
    from torchrl.envs import LiberoEnv, MultiAction

    import_triton_first()
    import_libero(SUITE.assets)
    options = {"wrist_camera": "robot0_eye_in_hand", "max_episode_steps": CHUNK * CHUNKS, "settle_steps": SETTLE}
    env = LiberoEnv(SUITE.name, 0, camera_height=SIZE, camera_width=SIZE, **options)
    return env.append_transform(MultiAction(stack_rewards=False, stack_observations=False))


def torchrl() -> tuple[int, float]:
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector

    keys = [("observation", name) for name in ("image", "wrist_image", "state")]
    actor = TensorDictModule(TorchRlActor(), keys, ["action"])
    collector = MultiSyncCollector([torchrl_env] * WORKERS, actor, frames_per_batch=WORKERS * CHUNKS, total_frames=-1)
    collector.reset()  # returns when the workers are up; the reset that is timed is the one at each episode's end
    started = time.perf_counter()
    batch = next(iter(collector))
    elapsed = time.perf_counter() - started
    collector.shutdown()
    assert batch["next", "done"].sum() == WORKERS
    return batch.numel(), elapsed


class TorchRlActor(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = make_policy()

    def forward(self, scene: torch.Tensor, wrist: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        images = torch.stack([scene, wrist]).permute(0, 2, 3, 1)
        return torch.from_numpy(choose(self.policy, images[None], state[None, :8])[0]).float()


class Chunked(gym.Env):
    """Stock LIBERO, with its cameras switched off for all but the last step of a chunk and of settling."""

    action_space = gym.spaces.Box(-1, 1, (CHUNK, 7), np.float64)
    observation_space = gym.spaces.Tuple(
        [gym.spaces.Box(0, 255, (2, SIZE, SIZE, 3), np.uint8), gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)]
    )

    def __init__(self) -> None:
        import_triton_first()
        self._env, self._wanted = stock_env(SUITE, 0, camera_heights=SIZE, camera_widths=SIZE), True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._env.reset()
        for observable in (self._env.env._observables[key] for key in IMAGE_KEYS.values()):
            observable._sensor = self._gated(observable._sensor, observable.obs)
        self._wanted = False
        self._env.set_init_state(self.np_random.choice(SUITE.evaluation_states(0)))
        return self.step([np.array(LIBERO_ROBOT.idle_action)] * SETTLE)[0], {}

    def _gated(self, sensor, blank):
        return wraps(sensor)(lambda cache: sensor(cache) if self._wanted else blank)

    def step(self, chunk):
        for number, action in enumerate(chunk, start=1):
            self._wanted = number == len(chunk)
            seen, reward, done, _ = self._env.step(action)
        images = np.stack([seen[key][::-1, ::-1] for key in IMAGE_KEYS.values()])
        return (images, stock_state(seen)), reward, done, False, {}


def gymnasium() -> tuple[int, float]:
    policy, envs = make_policy(), gym.vector.AsyncVectorEnv([Chunked] * WORKERS, context="spawn")
    envs.reset()
    started, seen = time.perf_counter(), envs.reset()[0]
    for _ in range(CHUNKS):
        seen = envs.step(choose(policy, *map(torch.from_numpy, seen)))[0]
    elapsed = time.perf_counter() - started
    envs.close()
    return WORKERS * CHUNKS, elapsed


def rate(collect) -> dict[str, float]:
    chunks, seconds = in_a_new_process(collect)
    return {"episodes a minute": 60 * chunks / CHUNKS / seconds}


def main(folder: Path) -> None:
    results = Results(folder)
    rates = {
        collect.__name__: results.get(collect.__name__, partial(rate, collect))["episodes a minute"]
        for collect in (ours, gymnasium, torchrl)
    }
    print("| Collector | Episodes a minute | Ours against it |\n|---|---|---|")
    for name, speed in rates.items():
        print(f"| {name} | {speed:.2f} | {rates['ours'] / speed:.2f}x |")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-peers"))
