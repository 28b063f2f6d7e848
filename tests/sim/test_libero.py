"""LIBERO against recorded trajectories and against the stock environment."""

import os
import pty
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.support import reference
from tests.support.libero import physics_state, stock_env, stock_state
from vla_rl import UserError, make_env
from vla_rl.config.schema import Env
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.libero import assets
from vla_rl.sim.libero.stock import import_libero, import_robosuite
from vla_rl.sim.libero.suite import STEP_LIMITS
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT

pytestmark = pytest.mark.usefixtures("libero_assets")


@pytest.mark.parametrize("name", STEP_LIMITS)
def test_tasks_are_the_benchmarks(name):
    suite = find_suite(name)
    import_libero(suite.assets)
    from libero.libero.benchmark import task_maps

    assert [(task.name, task.instruction) for task in suite.tasks] == [
        (t.name, t.language) for t in task_maps[name].values()
    ]
    assert all(len(suite.evaluation_states(task)) == suite.init_states for task in range(len(suite.tasks)))


@pytest.mark.parametrize("index", [pytest.param(i, marks=() if i % 2 else pytest.mark.slow) for i in range(8)])
def test_reference_trajectories(index):
    golden = np.load(sorted(reference("libero").glob("*.npz"))[index])
    with make_env(str(golden["suite"]), int(golden["task"]), image_size=128, cameras=["scene"]) as env:
        env.reset(seed=int(golden["seed"]), options={"init_state": int(golden["init"]), "settle_steps": 0})
        world = env._runner.world
        np.testing.assert_allclose(world.scene.model.body_pos, golden["body_pos"], atol=1e-12)
        for step, action in enumerate(golden["actions"]):
            assert (world.step(action) is Ending.SUCCESS) == golden["success"][step]
            np.testing.assert_allclose(physics_state(world), golden["states"][step], atol=1e-6)
            expected = stock_state(
                {f"robot0_{key}": golden[key][step] for key in ("eef_pos", "eef_quat", "gripper_qpos")}
            )
            np.testing.assert_allclose(world.state(), expected, atol=1e-6)
        assert (
            np.abs(world.image("scene").astype(int) - golden["frame"][::-1, ::-1]).mean() < 0.1
        )  # Mesa builds may differ


@pytest.mark.parametrize(
    ("name", "task", "stepping"),
    [
        ("libero_spatial", 4, "compiled"),
        pytest.param("libero_spatial", 4, "stock", marks=pytest.mark.slow),
        pytest.param("libero_10", 8, "compiled", marks=pytest.mark.slow),
    ],
)
def test_interleaved_episodes_equal_stock_ones_bit_for_bit(name, task, stepping):
    """These tasks have the samplers that make each stock reset differ from the one before."""
    suite, actions = find_suite(name, Env(stepping=stepping)), np.random.default_rng(0).uniform(-1, 1, (2, 6, 7))
    stock, expected = stock_env(suite, task, camera_heights=64, camera_widths=64), []
    stock.seed(3)
    for index in range(2):
        stock.reset()
        first = stock.set_init_state(suite.evaluation_states(task)[index])
        expected.append([first, *(stock.step(action)[0] for action in actions[index])])
    stock.close()

    with closing(suite.open(LIBERO_ROBOT.cameras, 64)) as simulator:
        worlds = {index: simulator.start(Episode(task, 3, 99, init_state=index, reset_index=index)) for index in (1, 0)}
        assert worlds[0].scene is worlds[1].scene
        for step in range(7):
            for index, world in worlds.items():
                if step:
                    world.step(actions[index, step - 1])
                seen = expected[index][step]
                assert np.array_equal(world.state(), stock_state(seen))
                if step % 3 == 0:
                    assert np.array_equal(world.image("scene"), seen["agentview_image"][::-1, ::-1])
                    assert np.array_equal(world.image("wrist"), seen["robot0_eye_in_hand_image"][::-1, ::-1])


def test_success_is_flagged_on_the_same_step_as_stock():
    suite = find_suite("libero_object")
    actions = []
    touches = []
    with closing(suite.open((), 64)) as simulator:
        play = EpisodeRunner(simulator, Episode(0, 0, 280, init_state=0, settle_steps=10), suite)
        while not play.ending:
            actions.append(suite.expert()(play.world))
            play.step(actions[-1])
            env = play.world.scene.env
            for pair in [
                env.objects[:1],
                env.objects[:2],
                (env.robots[0].gripper.important_geoms["left_fingerpad"], env.objects[0]),
            ]:
                touches.append(env.check_contact(*pair))
                assert touches[-1] == type(env).check_contact(env, *pair)
        assert play.success
        assert set(touches[2::3]) == {False, True}  # the finger and the can
        final = physics_state(play.world)

    stock = stock_env(suite, 0, use_camera_obs=False, has_offscreen_renderer=False)
    stock.seed(0)
    stock.reset()
    stock.set_init_state(suite.evaluation_states(0)[0])
    flags = [stock.step(action)[2] for action in [np.array(LIBERO_ROBOT.idle_action)] * 10 + actions]
    assert flags.index(True) + 1 - 10 == play.steps
    assert np.array_equal(stock.get_sim_state(), final)


def test_gymnasiums_checker_and_the_callers_random_state():
    np.random.seed(5)
    with make_env("LIBERO-goal", 7, image_size=32, cameras=["wrist"]) as env:
        check_env(env)
        assert env.reset()[1]["instruction"] == "turn on the stove"
        with pytest.raises(UserError, match="0 to 49"):
            env.reset(options={"init_state": 50})
    assert np.random.random() == np.random.RandomState(5).random()


@pytest.mark.slow
@pytest.mark.parametrize("name", STEP_LIMITS)
def test_every_scene_runs_from_a_drawn_start(name):
    suite = find_suite(name)
    with closing(suite.open((), 64)) as simulator:
        for task in range(0, len(suite.tasks), len(suite.tasks) // 10):
            play = EpisodeRunner(simulator, Episode(task, 1, 5, settle_steps=10), suite)
            play.step(np.array(LIBERO_ROBOT.idle_action))
            assert not play.ending
            assert np.isfinite(play.world.state()).all()
        assert len(simulator._scenes) <= 2


def test_no_prompt_on_a_terminal_and_nothing_written_to_the_home(tmp_path):
    kept = ("PATH", "VLA_RL_LIBERO_ASSETS", "VLA_RL_CACHE", "OPENBLAS_CORETYPE")
    environment = {key: os.environ[key] for key in kept if key in os.environ} | {"HOME": str(tmp_path)}
    code = "import vla_rl; vla_rl.make_env('libero_90', 3, image_size=32).reset()"
    ours, terminal = pty.openpty()
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=environment,
        stdin=terminal,
        stdout=terminal,
        stderr=subprocess.PIPE,
        timeout=300,
    )
    os.close(ours)
    os.close(terminal)
    assert (result.returncode, result.stderr) == (0, b"")
    assert not list(tmp_path.iterdir())


def test_assets_are_downloaded_once_or_named(tmp_path, monkeypatch, libero_assets):
    monkeypatch.delenv(assets.VARIABLE)
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"could not be downloaded.*env.assets"):
        assets.find_assets(None)
    with pytest.raises(UserError, match="lacks articulated_objects"):
        assets.find_assets(str(tmp_path))
    calls = []

    def download(name, repo_type, local_dir):
        calls.append((name, repo_type))
        for folder in Path(libero_assets).iterdir():
            (local_dir / folder.name).mkdir(parents=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert assets.find_assets(None) == assets.find_assets(None) == tmp_path / "libero-assets"
    assert calls == [("lerobot/libero-assets", "dataset")]


@pytest.mark.parametrize("suite", ["tabletop", "libero_goal"])
def test_a_snapshot_replays_exactly(suite):
    actions = np.random.default_rng(0).uniform(-1, 1, (9, 7))
    actions[4, 3:6] = 0  # keeps the controller's earlier goal

    def as_bytes(observation):
        return observation["state"].tobytes(), observation["images"]["wrist"].tobytes()

    with make_env(suite, image_size=32, cameras=["wrist"], max_steps=9) as env:
        env.reset(seed=1)
        moment = [as_bytes(env.step(action)[0]) for action in actions[:4]][-1]
        snapshot = env.snapshot()
        future = [as_bytes(env.step(action)[0]) for action in actions[4:]]
        for _ in range(2):
            env.reset(seed=2)
            assert as_bytes(env.restore(snapshot)) == moment
            steps = [env.step(action) for action in actions[4:]]
            assert [as_bytes(step[0]) for step in steps] == future
            assert [step[3] for step in steps] == [False] * 4 + [True]


@pytest.mark.parametrize("suite", ["tabletop", "libero_goal"])
def test_diverging_physics_is_a_fault(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    with make_env(suite, cameras=[]) as env:
        env.reset(seed=0)
        world = env._runner.world
        physics = world.data if suite == "tabletop" else world.scene.data
        physics.qvel[-1] = 1e12
        _, reward, terminated, truncated, info = env.step(np.array(LIBERO_ROBOT.idle_action))
        assert (reward, terminated, truncated, info["fault"]) == (0, False, True, True)
        env.reset(seed=0)
        assert not env.step(np.array(LIBERO_ROBOT.idle_action))[4]["fault"]


def test_a_folder_of_bddl_files_with_and_without_init_states(tmp_path):
    goal = find_suite("libero_goal")
    for name in ("fixed", "free"):
        (tmp_path / f"{name}.bddl").write_bytes(goal.bddl_files[7].read_bytes())
    (tmp_path / "fixed.init").write_bytes(goal.state_files[7].read_bytes())
    with pytest.warns(UserWarning, match=r"drawn for free\.bddl"):
        suite = find_suite(str(tmp_path))
    assert [(task.name, task.instruction.lower()) for task in suite.tasks] == [
        (name, "turn on the stove") for name in ("fixed", "free")
    ]
    with closing(suite.open((), 64)) as simulator:
        assert np.array_equal(
            physics_state(simulator.start(Episode(0, 0, 5, init_state=3))), goal.evaluation_states(7)[3]
        )
        starts = [
            Episode(1, 0, 5, init_state=3),
            Episode(1, 9, 5, init_state=3),
            Episode(1, 0, 5, init_state=4),
            Episode(1, 3, 5),
        ]
        third, again, fourth, drawn = (physics_state(simulator.start(episode)).tobytes() for episode in starts)
        assert third == again
        assert len({third, fourth, drawn}) == 3


@pytest.mark.parametrize(
    "task", ["Lift", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Stack", "PickPlaceCan"))]
)
def test_robosuites_tasks_step_as_stock_robosuite_does(task):
    suite, actions = find_suite("robosuite"), np.random.default_rng(0).uniform(-1, 1, (30, 7))
    import_robosuite()
    np.random.seed(0)
    stock = suite.build([candidate.name for candidate in suite.tasks].index(task))
    np.random.seed(4)
    stock.reset()
    with make_env("robosuite", task, image_size=32, cameras=["scene"]) as env:
        assert env.reset(seed=4)[0]["images"]["scene"].std() > 10
        for action in actions:
            env._runner.step(action)
            assert np.array_equal(env._runner.world.state(), stock_state(stock.step(action)[0]))


@pytest.mark.slow
def test_the_expert_solves_most_of_libero_object():
    suite, solved = find_suite("libero_object"), []
    with closing(suite.open((), 64)) as simulator:
        for task in range(10):
            for index in range(3):
                play = EpisodeRunner(simulator, Episode(task, 0, 280, init_state=index, settle_steps=10), suite)
                while not play.ending:
                    play.step(suite.expert()(play.world))
                solved.append(play.success)
    assert sum(solved) >= 27, solved


@pytest.mark.slow
def test_the_expert_moves_libero_goals_bowl():
    suite = find_suite("libero_goal")
    with closing(suite.open((), 64)) as simulator:
        for task in (1, 4, 8):
            for index in range(3):
                play = EpisodeRunner(simulator, Episode(task, 0, 160, init_state=index, settle_steps=10), suite)
                while not play.ending:
                    play.step(suite.expert()(play.world))
                assert play.success, (task, index)


def test_the_expert_refuses_libero_goals_other_tasks():
    find_suite("libero_goal").require_expert([1, 8])
    with pytest.raises(UserError, match=r"cannot do task 7.*env\.tasks=1,4,8"):
        find_suite("libero_goal").require_expert([1, 7])


@pytest.mark.parametrize(("limit", "builds"), [(1, [0, 1, 0, 2, 0, 1]), (2, [0, 1, 2, 1]), (3, [0, 1, 2])])
def test_a_worker_keeps_its_last_scenes_built(monkeypatch, limit, builds):
    built = []

    class Scene:
        def __init__(self, source, task, image_size):
            built.append(task)

    simulator = find_suite("libero_goal", Env(tasks_per_worker=limit)).open((), 64)
    monkeypatch.setattr("vla_rl.sim.libero.simulator.CompiledScene", Scene)
    monkeypatch.setattr("vla_rl.sim.libero.simulator.LiberoWorld", lambda *arguments: None)
    monkeypatch.setattr("vla_rl.sim.libero.scene_cache.gc.collect", lambda: None)  # these scenes form no cycles
    for task in (0, 1, 0, 2, 0, 1):
        simulator.start(Episode(task, 0, 10))
    assert built == builds
