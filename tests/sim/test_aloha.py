"""ALOHA against the stock environment."""

from contextlib import closing
from importlib.util import find_spec

import av
import gymnasium as gym
import numpy as np
import pytest

from tests.support import read_json
from tests.support.joint_robots import with_assets
from vla_rl import load_policy, make_env
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.schema import Compact
from vla_rl.policies.compact.family import Compact as CompactFamily
from vla_rl.policies.family import TrainingData
from vla_rl.sim.aloha.suite import ALOHA_ROBOT
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.opengl import load_backend

pytestmark = pytest.mark.skipif(find_spec("gym_aloha") is None, reason="the `aloha` extra is not installed")

STOCK_NAMES = ("gym_aloha:gym_aloha/AlohaTransferCube-v0", "gym_aloha:gym_aloha/AlohaInsertion-v0")
IDLE = np.array(ALOHA_ROBOT.idle_action)
each_task = pytest.mark.parametrize("task", [0, 1])


def stock_env(task, images=True):
    load_backend()  # dm_control chooses its own when it is imported
    env = gym.make(STOCK_NAMES[task], obs_type="pixels_agent_pos", disable_env_checker=True)
    if not images:
        env.unwrapped._env.physics.render = lambda **_: np.zeros(0)
    return env


def wander(steps, seed=0):
    """Return joint targets that sweep the arms over the table, and pass -1 and 1."""
    moves = np.random.default_rng(seed).normal(0, 0.05, (steps, 14))
    moves[:, [1, 8]] += 0.02  # the shoulders lean forwards
    return IDLE + moves.cumsum(0)


@pytest.fixture(scope="module")
def simulator():
    with closing(find_suite("aloha").open(("top",), 480)) as opened:
        yield opened


def test_the_tasks_are_listed(cli):
    assert "0  transfer_cube: Transfer cube (300 steps)" in cli("list", "aloha")


def test_a_missing_package_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr("vla_rl.sim.aloha.backend.find_spec", lambda name: None)
    assert "pip install 'vla-rl[aloha]'" in cli("list", "aloha", status=2)


@each_task
def test_episodes_that_share_a_scene_equal_the_stock_environment(task, simulator):
    stock = stock_env(task, images=False)
    physics = stock.unwrapped._env.physics
    observation, _ = stock.reset(seed=5)
    joints = list(ALOHA_ROBOT.delta_columns)
    bounds = np.transpose([ALOHA_ROBOT.action_low, ALOHA_ROBOT.action_high])
    np.testing.assert_array_equal(bounds[joints], physics.model.actuator_ctrlrange[[*range(6), *range(8, 14)]])
    np.testing.assert_allclose(IDLE, observation["agent_pos"], atol=1e-5)

    world = simulator.start(Episode(task, 5, 300))
    other = simulator.start(Episode(task, 6, 300))
    np.testing.assert_array_equal(world.state(), observation["agent_pos"])
    for action, other_action in zip(wander(100), wander(100, seed=1), strict=True):
        other.step(other_action)
        assert world.step(action) is None
        observation, reward, *_ = stock.step(action)
        np.testing.assert_array_equal(world.state(), observation["agent_pos"])
        np.testing.assert_array_equal(world._scene._data.qpos, physics.data.qpos)
        assert world.feedback().reward == reward


@each_task
def test_make_env_gives_the_stock_frames(task):
    action = wander(30)[-1]
    with make_env("aloha", task, image_size=480) as env:
        assert env.action_space.contains(IDLE.astype(np.float32))
        observations = [env.reset(seed=2)[0], env.step(action)[0]]
    stock = stock_env(task)
    expected_observations = [stock.reset(seed=2)[0], stock.step(action)[0]]
    stock.unwrapped._env.physics.free()
    for observation, expected in zip(observations, expected_observations, strict=True):
        assert observation["images"]["top"].shape == (480, 640, 3)
        np.testing.assert_array_equal(observation["images"]["top"], expected["pixels"]["top"])
        np.testing.assert_array_equal(observation["state"], expected["agent_pos"])


def test_stepping_renders_nothing(simulator, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("a frame was rendered")

    monkeypatch.setattr("mujoco.mjr_render", refuse)
    world = simulator.start(Episode(0, 0, 300))
    world.step(IDLE)
    with pytest.raises(AssertionError, match="a frame was rendered"):
        world.image("top")


@pytest.mark.parametrize(("task", "geom"), [(0, "vx300s_left/10_left_gripper_finger"), (1, "pin")])
def test_the_last_stage_is_a_success(task, geom, simulator):
    """The cube starts against a left finger, and the peg against the socket's pin."""
    stock = stock_env(task, images=False)
    stock.reset(seed=0)
    physics = stock.unwrapped._env.physics
    runner = EpisodeRunner(simulator, Episode(task, 0, 300), find_suite("aloha"))
    position = physics.named.data.geom_xpos[geom] + ([0, 0, 0.025], [0.095, 0, 0])[task]
    physics.data.qpos[16:19] = position
    physics.forward()
    runner.world.snapshot().physics[1:][16:19] = position  # the time comes first

    runner.step(IDLE)
    _, reward, terminated, _, _ = stock.step(IDLE)
    assert (reward, terminated) == (4, True)
    assert (runner.reward, runner.ending) == (4, Ending.SUCCESS)


def test_a_snapshot_restores_into_another_episode(simulator):
    def play(world, actions):
        for action in actions:
            world.step(action)
        return world.snapshot().physics

    actions = wander(80)
    world = simulator.start(Episode(0, 0, 300))
    play(world, actions[:60])
    snapshot = world.snapshot()
    expected = play(world, actions[60:])
    for target in (simulator.start(Episode(0, 1, 300)), world):
        target.restore(snapshot)
        np.testing.assert_array_equal(play(target, actions[60:]), expected)


@each_task
def test_evaluation_starts_are_held_out_and_ignore_the_seed(task, simulator):
    def start(seed, **options):
        return simulator.start(Episode(task, seed, 300, **options)).snapshot().physics.tobytes()

    evaluation = [start(0, init_state=index) for index in range(10)]
    training = [start(seed) for seed in range(10)] + [start(0, reset_index=1)]
    assert len({*evaluation, *training}) == 21
    assert start(5, init_state=3) == evaluation[3]


def test_every_breakdown_of_the_physics_is_a_fault_and_harms_no_other_episode(simulator):
    healthy = simulator.start(Episode(0, 0, 300))
    broken_worlds = [simulator.start(Episode(0, seed, 300)) for seed in (1, 2)]
    for world in broken_worlds:
        world.snapshot().physics[1 + 23 :][:6] = 1e30  # velocities, which follow the time and the positions
        assert world.step(IDLE) is Ending.FAULT
    assert healthy.step(IDLE) is None
    np.testing.assert_allclose(healthy.state(), IDLE, atol=0.05)


@pytest.mark.slow
def test_a_policy_passes_the_doctor_and_is_evaluated_with_a_video(cli, tmp_path):
    family = CompactFamily()
    poses = wander(10)  # they bound its actions: leaps over the joints' whole range break the physics, stock's too
    data = TrainingData(ALOHA_ROBOT, states=[poses], actions=[poses])
    policy = family.create(Compact(cameras=["top"]), family.options(), ALOHA_ROBOT, ["Transfer cube"], data)
    checkpoint = tmp_path / "policy"
    checkpoint.mkdir()
    family.save(policy, checkpoint)
    settings = {"env__suite": "aloha", "env__tasks": 0, "env__max_steps": 8, "env__render_quality": "fast"}
    assert "FAIL" not in cli("doctor", run__dir=tmp_path / "run", policy__path=checkpoint, **settings)

    out = tmp_path / "eval"
    cli("eval", checkpoint, "--out", out, eval__episodes=2, eval__videos=1, **settings)
    results = read_json(out / "results.json")
    assert [record["steps"] for record in results["records"]] == [8, 8]
    with av.open(str(out / results["videos"][0]["file"])) as video:
        assert video.streams.video[0].frames > 8


@pytest.mark.slow
def test_openpis_preset_trains_on_it(checkpoints, cli, tmp_path):
    policy = {
        "policy__path": with_assets(checkpoints / "pi0", tmp_path / "pi0"),
        "policy__preset": "pi0_aloha_sim",
        "policy__cameras": "[top]",
        "policy__flow_steps": 2,
    }
    env = {"env__suite": "aloha", "env__tasks": "transfer_cube", "env__max_steps": 8, "env__render_quality": "fast"}
    rl = {"run__iterations": 1, "rollout__episodes": 2, "rollout__batch_size": 2, "algo__critic_warmup": 0}
    run = tmp_path / "run"
    cli("train", run__dir=run, eval__episodes=1, eval__videos=0, **policy, **env, **rl)

    (metrics,) = read_metrics(run)
    assert metrics["env_steps"] == 16
    assert metrics["grad_norm"] > 0
    tuned = load_policy(run / "latest/merged")
    assert (tuned.view.cameras, tuned.action_size) == (("top",), 14)
    assert tuned.stats_key == "lerobot/aloha_sim_transfer_cube_human"
