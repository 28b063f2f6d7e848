import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.vector import VectorEnv

from tests.support import worker_calls
from tests.support.quiz import QuizSuite
from vla_rl import make_env, make_vector_env
from vla_rl.config.schema import Faults
from vla_rl.errors import WorkerError
from vla_rl.policies.openvla.images import EvalTransform
from vla_rl.policies.padded_resize import ResizeWithPad
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.registry import find_suite

VIEW = View(("scene",), 16)


@pytest.mark.parametrize(
    ("suite", "transform"), [("tabletop", ResizeWithPad(28, True)), ("libero_goal", EvalTransform(28, True))]
)
def test_workers_never_load_torch(libero_assets, suite, transform):
    with WorkerPool(find_suite(suite), View(("scene",), 32, transform), PoolSettings()) as pool:
        (packages,) = pool.map(worker_calls.loaded_packages, [Episode(0, 0, 5)])
    assert "mujoco" in packages
    assert not packages & {"torch", "triton", "transformers"}


def test_map_keeps_the_order():
    with WorkerPool(QuizSuite(), VIEW, PoolSettings(workers=3)) as pool:
        assert list(pool.map(worker_calls.double, range(50))) == list(range(0, 100, 2))


@pytest.mark.filterwarnings("ignore:A simulator worker")
@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (worker_calls.fail, "oops", "in fail\n.*\nKeyError: 'oops'"),
        (worker_calls.die, 7, "status 7.*\nRestarting it 1 times did not help"),
        (worker_calls.crash, None, "(?s)Segmentation fault.* in crash"),
        (worker_calls.hang, None, "(?s)no answer for 10 s.* in hang"),
    ],
)
def test_a_workers_failure_is_reported(function, argument, message):
    timeout_s = 10 if function is worker_calls.hang else 120  # it also covers the worker's start
    restarts = 1 if function is worker_calls.die else 0
    faults = Faults(simulator_timeout_s=timeout_s, simulator_restarts=restarts)
    with (
        WorkerPool(QuizSuite(), VIEW, PoolSettings(workers=2, faults=faults)) as pool,
        pytest.raises(WorkerError, match=message),
    ):
        list(pool.map(function, [argument]))


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_replaced_worker_carries_its_episodes_on(how):
    chunks = np.random.default_rng(0).uniform(-1, 1, (4, 3, 4, 7))
    episodes = [Episode(0, seed, 50) for seed in range(3)]
    settings = PoolSettings(workers=1, episodes_per_worker=3, faults=Faults(simulator_timeout_s=15))

    def play(harm):
        other_children = set(psutil.Process().children())
        with WorkerPool(find_suite("tabletop"), VIEW, settings) as pool:
            (worker,) = set(psutil.Process().children()) - other_children
            for step, commands in enumerate([episodes, *chunks]):
                if harm and step == 3:
                    worker.send_signal(how)
                pool.submit(enumerate(commands))
                results = pool.ready()
            return [result._replace(state=result.state.tobytes(), images=result.images.tobytes()) for result in results]

    expected = play(harm=False)
    with pytest.warns(UserWarning, match="replaying 3 episodes"):
        assert play(harm=True) == expected


def mapped_files(*processes):
    """Return the paths of what the processes have mapped into memory."""
    paths = set()
    for process in processes:
        paths |= {mapping.path for mapping in process.memory_maps()}
    return paths


def test_workers_end_when_their_pools_process_is_killed():
    code = (
        "import vla_rl; env = vla_rl.make_vector_env('tabletop', cameras=[]); env.reset(); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        workers = psutil.Process(owner.pid).children()
        files = mapped_files(psutil.Process(owner.pid), *workers)
        owner.kill()
        owner.stdout.read()  # returns when the workers, which share this pipe, have ended
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=30)[1])
    assert any("memfd:vla-rl" in path for path in files)
    assert not [path for path in files if path.startswith("/dev/shm/") and Path(path).exists()]


def test_the_vector_env_equals_single_envs_through_autoresets():
    options = {"image_size": 32, "max_steps": 3}
    vector = make_vector_env("tabletop", [0, 5], num_envs=3, workers=2, **options)
    singles = [make_env("tabletop", task, **options) for task in (0, 5, 0)]
    assert isinstance(vector, VectorEnv)
    observation, info = vector.reset(seed=10)
    expected = [env.reset(seed=10 + index) for index, env in enumerate(singles)]
    assert list(info["instruction"]) == [single_info["instruction"] for _, single_info in expected]
    vector.action_space.seed(0)
    for step in range(1, 10):
        assert observation in vector.observation_space
        for index, (single, *_) in enumerate(expected):
            assert np.array_equal(observation["state"][index], single["state"])
            assert np.array_equal(observation["images"]["wrist"][index], single["images"]["wrist"])
        actions = vector.action_space.sample()
        observation, reward, terminated, truncated, _ = vector.step(actions)
        expected = [
            env.reset() if step % 4 == 0 else env.step(action) for env, action in zip(singles, actions, strict=True)
        ]
        assert (reward.tolist(), terminated.tolist(), truncated.tolist()) == ([0] * 3, [False] * 3, [step % 4 == 3] * 3)
    for env in (vector, *singles):
        env.close()


def test_a_chunk_equals_its_steps():
    vector = make_vector_env("tabletop", num_envs=2, workers=1, cameras=[])
    chunks = np.random.default_rng(0).uniform(-1, 1, (2, 4, 7))
    vector.reset(seed=0)
    at_once = vector.step(chunks)[0]["state"]
    vector.reset(seed=0)
    assert np.array_equal([vector.step(chunks[:, step]) for step in range(4)][-1][0]["state"], at_once)
    vector.close()
