"""ManiSkill's suites against its stock environments. Those that simulate skip without it, or without Vulkan."""

import json
import subprocess
import sys
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.support import tiny
from vla_rl import UserError, make_env
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.openvla.gripper import gripper_to_simulator
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.maniskill.batch import ManiSkillBatch
from vla_rl.sim.maniskill.installation import load_maniskill
from vla_rl.sim.maniskill.scene import Scene, bridge_layout, start_seed, to_maniskill_actions
from vla_rl.sim.maniskill.suite import GpuSuite
from vla_rl.sim.maniskill.tasks import SETUPS, TASKS_WITH_HIDDEN_GOAL
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import configured_suite, find_suite

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:mani_skill")

PICK, PUSH = 0, 1
BRIDGE = SETUPS["maniskill_bridge"]
VIEW = View(("base_camera",), 32)
ALL_TASKS = [(name, task.name) for name, setup in SETUPS.items() if not setup.is_bridge for task in setup.tasks]


@pytest.fixture(scope="module")
def renderer():
    try:
        return load_maniskill().backend
    except UserError as error:
        pytest.skip(str(error).splitlines()[0])


def stock_env(task, renderer, **arguments):
    arguments = {"control_mode": "pd_ee_delta_pose", "obs_mode": "rgb"} | arguments
    return gym.make(task, sim_backend="cpu", render_backend=renderer, **arguments)


def assert_same_observation(observation, stock_observation, stock, task):
    for camera, image in observation["images"].items():
        np.testing.assert_array_equal(image, stock_observation["sensor_data"][camera]["rgb"][0].cpu())
        assert image.std() > 0
    parts = []
    for arm in getattr(stock.unwrapped.agent, "agents", [stock.unwrapped.agent]):
        tool_pose = arm.tcp.pose if hasattr(arm, "tcp") else arm.tcp_pose
        parts += [tool_pose.raw_pose[0], arm.robot.qpos[0]]
    parts.append(stock.unwrapped.goal_site.pose.p[0] if task in TASKS_WITH_HIDDEN_GOAL else np.zeros(3))
    np.testing.assert_array_equal(observation["state"], np.concatenate(parts))


def compare_with_stock(env, stock, task, steps):
    observation, _ = env.reset(seed=5)
    stock_observation, _ = stock.reset(seed=5, options={"reconfigure": True})
    assert_same_observation(observation, stock_observation, stock, task)
    assert observation["state"].shape == env.observation_space["state"].shape
    assert env.action_space.shape == (gym.spaces.flatdim(stock.action_space),)

    env.action_space.seed(0)
    for _ in range(steps):
        action = env.action_space.sample()
        observation, _, terminated, _, info = env.step(action)
        stock_action = gym.spaces.unflatten(stock.action_space, action)
        stock_observation, reward, stock_terminated, _, stock_info = stock.step(stock_action)
        assert_same_observation(observation, stock_observation, stock, task)
        assert (info["env_reward"], terminated) == (float(reward), bool(stock_terminated))
        assert info["elapsed_steps"] == int(stock_info["elapsed_steps"])


def test_the_suites_are_listed_without_importing_maniskill():
    script = (
        "import sys; from vla_rl.cli import main; main(['list']); main(['list', 'maniskill']);"
        "assert not {'mani_skill', 'sapien', 'torch'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(name in printed for name in (*SETUPS, "PickCube-v1", "maniskill_cpu", "bridge_openvla_ppo"))


def test_training_never_draws_an_evaluation_start():
    evaluation = [start_seed(Episode(0, 0, 50, init_state=start)) for start in range(1000)]
    assert len(set(evaluation)) == 1000
    for seed in (0, 5, *evaluation[:3], 2**32 - 1):
        assert all(start_seed(Episode(0, seed, 50, reset_index=index)) < min(evaluation) for index in range(3))


def test_openvlas_actions_reach_the_widowx_unchanged_but_for_its_gripper():
    motion = [0.01, -0.02, 0.03, 0.2, -0.1, 0.3]
    openvla_actions = np.array([[*motion, 0.996], [*motion, 0.51], [*motion, 0.49], [*motion, 0.0]])  # 1 is open
    sent = to_maniskill_actions(BRIDGE, gripper_to_simulator(openvla_actions))
    np.testing.assert_array_equal(sent[:, :6], np.float32([motion] * 4))
    assert sent[:, 6].tolist() == [1, 1, -1, -1]
    assert to_maniskill_actions(BRIDGE, np.array(BRIDGE.robot.idle_action))[6] == 1
    assert [bridge_layout(Episode(0, 9, 60, init_state=start)) for start in range(24)] == list(range(24))


def test_the_bridge_recipe_loads_openvla_for_the_widowx(tmp_path):
    config = load_config("bridge_openvla_ppo", ["policy.dtype=float32"])
    suite = configured_suite(config.env)
    folder = tiny.openvla(tmp_path, suites=("bridge_orig", "fractal20220817_data"))
    policy = Checkpoint.find(folder).load(config.policy, suite.name, torch.device("meta"))
    policy.check_robot(suite.name, suite.robot)
    assert (policy.stats_key, policy.action_units, policy.chunk) == ("bridge_orig", "robot", 1)
    assert policy.view.shape(suite.robot) == (1, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE, 3)
    assert policy.to_simulator(np.array([0.01] * 6 + [0.0])).tolist() == [0.01] * 6 + [1.0]


@pytest.mark.parametrize("sim_backend", ["cpu", "gpu"])
def test_missing_bridge_assets_are_named(monkeypatch, tmp_path, sim_backend):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path))
    (tmp_path / "data/robots/widowx").mkdir(parents=True)
    with pytest.raises(UserError, match=r"download_asset bridge_v2_real2sim$"):
        make_env("maniskill_bridge", sim_backend=sim_backend).reset()


def test_the_wrist_camera_is_refused_for_other_robots():
    with pytest.raises(UserError, match=r"env\.wrist_camera"):
        find_suite("maniskill_so100", schema.Env(wrist_camera=True))


@pytest.mark.skipif(not find_spec("mani_skill"), reason="ManiSkill is not installed")
def test_without_a_vulkan_driver_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    with open_pool(find_suite("maniskill"), VIEW, PoolSettings()) as pool, pytest.raises(UserError, match="lavapipe"):
        pool.first_images(Episode(PICK, 0, 1))


def test_states_and_rewards_equal_the_stock_environments(renderer):
    env = make_env("maniskill", "PickCube-v1", cameras=[])
    compare_with_stock(env, stock_env("PickCube-v1", renderer, obs_mode="state_dict"), "PickCube-v1", steps=20)
    env.close()


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "task"), ALL_TASKS)
def test_every_tasks_states_and_frames_equal_the_stock_environments(renderer, suite, task):
    env = make_env(suite, task, image_size=128)
    stock = stock_env(task, renderer, control_mode=SETUPS[suite].control_mode)
    if "dense" not in stock.unwrapped.SUPPORTED_REWARD_MODES:
        stock = stock_env(task, renderer, reward_mode="sparse")
    assert {known.name: known.max_steps for known in SETUPS[suite].tasks}[task] == gym.spec(task).max_episode_steps
    assert stock.unwrapped.control_freq == SETUPS[suite].robot.control_hz
    compare_with_stock(env, stock, task, steps=2)
    env.close()
    stock.close()


@pytest.mark.slow
@pytest.mark.parametrize("cameras", [None, ["hand_camera"]])  # alone, it is drawn without its housing
def test_the_wrist_cameras_frames_equal_the_stock_environments(renderer, cameras):
    env = make_env("maniskill", "PushCube-v1", cameras=cameras, image_size=128, wrist_camera=True)
    assert list(env.observation_space["images"]) == (cameras or ["base_camera", "hand_camera"])
    compare_with_stock(env, stock_env("PushCube-v1", renderer, robot_uids="panda_wristcam"), "PushCube-v1", steps=8)
    env.close()


def play_expert(simulator, suite, episode):
    """Return the finished runner, and the actions and states along the way."""
    runner = EpisodeRunner(simulator, episode, suite)
    actions = []
    states = []
    while not runner.ending:
        actions.append(suite.expert()(runner.world))
        runner.step(actions[-1])
        states.append(runner.world.state())
    return runner, np.array(actions), np.array(states)


@pytest.mark.parametrize("task", [PICK, PUSH])
def test_the_experts_succeed_without_rendering_and_a_reused_scene_repeats_them_exactly(renderer, monkeypatch, task):
    monkeypatch.setattr(Scene, "render", lambda self: pytest.fail("Nobody asked for a frame."))
    suite = find_suite("maniskill")
    simulator = suite.open(VIEW.cameras, VIEW.size)
    episodes = [Episode(task, 0, 50, init_state=start) for start in range(4)]
    first_states = []
    for episode in episodes:
        runner, _, states = play_expert(simulator, suite, episode)
        assert runner.success
        first_states.append(states)
    for episode, states in reversed(list(zip(episodes, first_states, strict=True))):
        np.testing.assert_array_equal(play_expert(simulator, suite, episode)[2], states)
    simulator.close()


@pytest.mark.parametrize("sim_backend", ["cpu", "gpu"])
def test_a_task_without_an_expert_is_refused_before_any_is_recorded(cli, tmp_path, sim_backend):
    settings = {"env__tasks": "PushCube-v1,PullCube-v1", "env__sim_backend": sim_backend}
    printed = cli("collect", "maniskill_cpu", "--out", tmp_path / "demos", status=2, **settings)
    assert printed.startswith("error: PullCube-v1 has no scripted expert. Set env.tasks=[PickCube-v1,PushCube-v1]")


def test_the_bridge_tasks_are_described_as_maniskill_registers_them(renderer):
    from mani_skill.utils.assets import DATA_SOURCES
    from mani_skill.utils.registration import REGISTERED_ENVS

    from vla_rl.sim.maniskill.installation import _BRIDGE_ASSETS

    assert {name: str(DATA_SOURCES[name].target_path) for name in _BRIDGE_ASSETS} == _BRIDGE_ASSETS
    for task in BRIDGE.tasks:
        spec = REGISTERED_ENVS[task.name]
        unbuilt = object.__new__(spec.cls)
        unbuilt.num_envs = 1
        assert (spec.max_episode_steps, unbuilt.get_language_instruction()) == (task.max_steps, [task.instruction])
        assert unbuilt._default_sim_config.control_freq == BRIDGE.robot.control_hz
        assert set(spec.asset_download_ids) <= _BRIDGE_ASSETS.keys()


class JoinedScenes:
    """Stands in for a scene on the GPU: several on the CPU, whose tensors are concatenated."""

    def __init__(self, scenes):
        self.scenes = scenes
        self.num_envs = len(scenes)

    def reset(self, episodes, rebuild):
        return join([scene.reset([episode], True) for scene, episode in zip(self.scenes, episodes, strict=True)])

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        return join([scene.step(action[None]) for scene, action in zip(self.scenes, actions, strict=True)])

    def state_parts(self):
        return join([scene.state_parts() for scene in self.scenes])

    def render(self):
        return join([scene.render() for scene in self.scenes])

    def close(self):
        for scene in self.scenes:
            scene.close()


def join(parts):
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [join(column) for column in zip(*parts, strict=True)]
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else parts[0]


class BatchedOnCpu(GpuSuite):
    def open_batch(self, task, view, num_envs):
        setup = self.on_cpu.setup
        scenes = [Scene(setup, task, view.cameras, view.size) for _ in range(num_envs)]
        return ManiSkillBatch(setup, scenes[0] if num_envs == 1 else JoinedScenes(scenes), view.cameras)


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("cameras", [(), pytest.param(VIEW.cameras, marks=pytest.mark.slow)])
def test_a_batch_gives_the_episodes_of_the_cpu_simulator(renderer, num_envs, cameras):
    suite = find_suite("maniskill")
    simulator = suite.open(cameras, VIEW.size)
    episodes = [Episode(PUSH, seed, max_steps) for seed, max_steps in [(3, 50), (1, 50), (2, 6)][:num_envs]]
    plans = [np.pad(play_expert(simulator, suite, episode)[1], [(0, 4), (0, 0)]) for episode in episodes]
    runners = [EpisodeRunner(simulator, episode, suite) for episode in episodes]

    batched_suite = BatchedOnCpu("maniskill", suite.setup)
    with open_pool(batched_suite, View(cameras, VIEW.size), PoolSettings(1, num_envs)) as pool:
        commands = list(enumerate(episodes))
        while commands:
            pool.submit(commands)
            commands = []
            for result in pool.ready():
                runner = runners[result.slot]
                assert (result.steps, result.ending, result.info) == (runner.steps, runner.ending, runner.info)
                assert result.reward == runner.reward
                np.testing.assert_array_equal(result.state, runner.world.state())
                np.testing.assert_equal(list(result.images), [runner.world.image(camera) for camera in cameras])
                if not result.ending:
                    chunk = plans[result.slot][result.steps : result.steps + 4]
                    runner.run_chunk(chunk)
                    commands.append((result.slot, chunk))
    assert [runner.ending for runner in runners] == [Ending.SUCCESS, Ending.SUCCESS, Ending.TIME_LIMIT][:num_envs]
    simulator.close()


@pytest.mark.slow
def test_maniskills_own_vector_env_runs_as_a_users_environment(renderer, tmp_path):
    (tmp_path / "own.py").write_text(
        "from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv\n"
        "def push(render_backend):\n"
        "    return ManiSkillVectorEnv('PushCube-v1', obs_mode='rgb', control_mode='pd_ee_delta_pose',\n"
        "        max_episode_steps=3, render_backend=render_backend)\n"
    )
    env = schema.Env(arguments={"render_backend": renderer}, state_keys=["extra.tcp_pose", "agent.qpos"])
    view = View(VIEW.cameras, 128)
    episode = Episode(0, 5, 50)
    chunk = np.full((5, 7), 0.5)
    with open_pool(find_suite(f"gym:{tmp_path}/own.py:push", env), view, PoolSettings()) as pool:
        pool.first_images(episode)
        pool.submit([(0, chunk)])
        (result,) = pool.ready()

    suite = find_suite("maniskill")
    simulator = suite.open(view.cameras, view.size)
    runner = EpisodeRunner(simulator, Episode(PUSH, 5, 3), suite)
    runner.run_chunk(chunk)
    assert (result.steps, result.ending, result.reward) == (3, Ending.TIME_LIMIT, runner.reward)
    np.testing.assert_array_equal(result.state, runner.world.state()[:-3])
    np.testing.assert_array_equal(result.images[0], runner.world.image("base_camera"))
    simulator.close()


def test_the_gpu_backend_is_refused_without_a_gpu(renderer):
    if renderer == "cuda":
        pytest.skip("there is a GPU")
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        make_env("maniskill", sim_backend="gpu").reset()


@pytest.mark.slow
def test_the_cpu_recipe_runs_from_demonstrations_to_videos(renderer, cli, tmp_path):
    short = {"run__iterations": 1, "sft__steps": 10, "rollout__episodes": 4, "eval__episodes": 2, "eval__videos": 1}
    cli("train", "maniskill_cpu", run__dir=tmp_path / "run", env__workers=1, env__max_steps=16, **short)
    assert len(list((tmp_path / "run/eval/after/videos").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.gpu
def test_the_cpu_recipe_runs_on_the_gpu_backend(renderer, tmp_path):
    """In a process of its own, because PhysX cannot move to the GPU once it has run on the CPU."""
    run = tmp_path / "run"
    keys = ["env.sim_backend=gpu", "run.iterations=3", "demos.episodes=30", "eval.videos=0", f"run.dir={run}"]
    script = "import sys; from vla_rl.cli import main; sys.exit(main(sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", script, "train", "maniskill_cpu", *keys], check=True)
    assert json.loads((run / "eval/before/results.json").read_text())["success_rate"] > 0.5
