import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.sim import samples
from vla_rl import UserError, make_env
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT

SUITE = find_suite("tabletop")
SCENE = """
regions:
  left: {x: [0, 0.05], y: [0.05, 0.1]}
  right: {x: [-0.04, 0.06], y: [-0.15, -0.05], color: green}
objects:
  dé: {shape: box, size: [0.03, 0.03, 0.03], color: white, region: left, yaw: 45}
tasks:
  move: {instruction: pose le dé sur le tapis, goal: [in dé right]}
"""


def play(suite, task, seed, policy, goal_of=None):
    """Run an episode to its end. With `goal_of`, the policy pursues that other task in a twin of the world."""
    simulator = suite.open((), 64)
    runner = EpisodeRunner(simulator, Episode(task, seed, suite.tasks[task].max_steps), suite)
    guide = runner
    if goal_of is not None:
        guide = EpisodeRunner(simulator, Episode(goal_of, seed, 1000), suite)
    while not runner.ending:
        action = policy(guide.world)
        runner.step(action)
        if guide is not runner:
            guide.step(action)
    return runner


@pytest.mark.parametrize("task", range(len(SUITE.tasks)), ids=[task.name for task in SUITE.tasks])
def test_the_expert_solves_it_and_idling_does_not(task):
    assert all(play(SUITE, task, seed, SUITE.expert()).success for seed in range(10))
    idle = play(SUITE, task, 0, lambda world: np.array(LIBERO_ROBOT.idle_action))
    assert (idle.ending, idle.steps) == (Ending.TIME_LIMIT, SUITE.tasks[task].max_steps)


def test_doing_another_task_of_the_scene_fails():
    assert not any(
        play(SUITE, task, 0, SUITE.expert(), goal_of=other).success for task, other in [(0, 1), (3, 4), (5, 7)]
    )


def test_a_block_is_held_by_friction_and_falls_when_let_go():
    world = play(SUITE, 0, 0, SUITE.expert()).world
    assert all(world.step(np.array([0.0] * 6 + [1])) for _ in range(10))
    for _ in range(10):
        world.step(np.array(LIBERO_ROBOT.idle_action))
    assert world.position("red_block")[2] == pytest.approx(0.02, abs=0.002)


def test_each_action_value_moves_its_own_part_of_the_state():
    env = make_env("tabletop", cameras=[])
    for axis in range(6):
        start = env.reset(seed=0)[0]["state"]
        moved = (env.step(np.array(LIBERO_ROBOT.idle_action) + 0.5 * np.eye(7)[axis])[0]["state"] - start)[:6]
        assert np.abs(moved).argmax() == axis
        assert moved[axis] > 0.005


def test_gymnasiums_checker():
    with make_env("tabletop", image_size=32) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*not having a spec")
        check_env(env)


def test_tasks_of_a_scene_differ_only_in_their_instruction_and_images_are_upright():
    with make_env("tabletop", "lift_red_block", 64) as red, make_env("tabletop", 1, 64) as green:
        (first, info), (second, other) = (
            env.reset(seed=seed, options={"init_state": 3}) for seed, env in enumerate([red, green])
        )
        assert info["instruction"] != other["instruction"]
        for camera in ("scene", "wrist"):
            assert np.array_equal(first["images"][camera], second["images"][camera])
        scene = first["images"]["scene"].astype(int)
        hand, block = (np.nonzero(mask)[0].mean() for mask in (scene.sum(-1) < 150, scene[..., 0] - scene[..., 1] > 80))
        assert hand < block


def test_drawn_starts_are_never_evaluation_starts():
    env = make_env("tabletop", cameras=[])
    drawn = {env.reset(seed=seed)[0]["state"].tobytes() for seed in range(300)}
    held_out = {env.reset(options={"init_state": index})[0]["state"].tobytes() for index in range(300)}
    assert len(drawn | held_out) == 600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_user_adds_a_task_without_python(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_text(SCENE, encoding, newline="\r\n")
    suite = find_suite(str(tmp_path))
    assert suite.tasks[0].instruction == "pose le dé sur le tapis"
    assert play(suite, 0, 0, suite.expert()).success


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("in dé right", "in dé rihgt", "no region 'rihgt'. Did you mean 'right'"),
        ("in dé right", "lift dé", "Did you mean 'lifted'"),
        ("in dé right", "on dé", "write `on OBJECT OBJECT`"),
        ("yaw:", "yaww:", "objects.dé.yaww.*Did you mean 'yaw'"),
        ("color: white", "color: whit", "not a colour"),
        ("0.03, 0.03, 0.03", "0.1, 0.1, 0.03", "too wide to grasp"),
        ("[0, 0.05]", "[0.05, 0]", "low, high"),
        ("[0, 0.05]", "[0, 5]", "regions.left.x.1 is '5'"),
        ("  right:", "  left:", "line 4: 'left' is given twice"),
    ],
)
def test_a_mistake_in_a_scene_file_is_named(tmp_path, old, new, message):
    (tmp_path / "mine.yaml").write_text(SCENE.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        find_suite(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_env("tabeltop"), "Did you mean 'tabletop'"),
        (lambda: make_env("tabletop", 99), "numbered 0 to"),
        (lambda: make_env("tabletop", cameras=["top"]), "no camera 'top'"),
        (lambda: make_env("tabletop", cameras=[]).reset(options={"init": 1}), "no option 'init'"),
        (lambda: make_env("tabletop", cameras=[]).reset(options={"init_state": -1}), "0 or more"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(UserError, match=message):
        call()


def run_python(code, **environment):
    inherited = {key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    return subprocess.run([sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True)


def test_without_a_renderer_the_message_names_the_package(tmp_path):
    (tmp_path / "OpenGL.py").write_text("raise ImportError('no library')")
    result = run_python("import vla_rl; vla_rl.make_env('tabletop').reset()", PYTHONPATH=str(tmp_path))
    assert "No renderer was found. Install Mesa: `apt-get install libosmesa6`" in result.stderr


def test_an_optimizer_can_be_made_after_rendering():
    code = "import vla_rl; vla_rl.make_env('tabletop').reset(); import torch; torch.optim.AdamW([torch.ones(1)]).step()"
    result = run_python(code)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("goal", ["on die can", "[[on, die, can]]"])
def test_a_goal_may_be_one_text_or_lists_of_words(tmp_path, goal):
    (tmp_path / "scene.YAML").write_text(samples.SCENE.replace("[on die can]", goal).replace("put the", "put\xa0the"))
    (tmp_path / "._scene.yaml").write_bytes(b"\0\5\26\7")
    (scene,) = find_suite(str(tmp_path)).scenes
    assert scene.tasks["die_on_can"].instruction == "put the die on the can"
    assert scene.tasks["die_on_can"].goal == (("on", "die", "can"),)


MORE_OBJECTS = "".join(
    f"\n  o{n}: {{shape: box, size: [0.01, 0.01, 0.01], color: red, region: mat}}" for n in range(99)
)
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        pytest.param("objects:", "objects:" + MORE_OBJECTS, "at most 100", id="objects"),
        pytest.param("regions:", ALIAS_BOMB + "regions:", "alias", id="aliases"),
        ("max_steps: 80", "max_steps: 1000000000", "the most is 1,000,000"),
        ("on die can", "on die die", "on itself"),
    ],
)
def test_a_scene_beyond_the_limits_is_refused(tmp_path, old, new, message):
    (tmp_path / "scene.yaml").write_text(samples.SCENE.replace(old, new))
    with pytest.raises(UserError, match=message):
        find_suite(str(tmp_path))


def test_no_episode_starts_with_its_goal_reached(tmp_path):
    path = tmp_path / "scene.yaml"
    path.write_text(SCENE.replace("y: [-0.15, -0.05]", "y: [-0.15, 0.09]"), encoding="utf-8")  # most of `left`
    suite = find_suite(str(path))
    assert not any(play(suite, 0, seed, lambda _: np.array(LIBERO_ROBOT.idle_action)).success for seed in range(8))

    path.write_text(SCENE.replace("in dé right", "in dé left"), encoding="utf-8")
    with pytest.raises(UserError, match="'move' already holds"):
        make_env(str(path))


@pytest.mark.parametrize(("x", "y", "is_on"), [(0, 0, True), (0, 0.08, True), (0.02, -0.07, True), (0.05, 0, False)])
def test_an_object_may_rest_anywhere_on_an_oblong_one(tmp_path, x, y, is_on):
    path = tmp_path / "scene.yaml"
    tray = "  tray: {shape: box, size: [0.06, 0.2, 0.01], color: red, region: right, yaw: 90}\ntasks:"
    path.write_text(SCENE.replace("tasks:", tray).replace("in dé right", "on dé tray"), encoding="utf-8")
    world = find_suite(str(path)).open((), 64).start(Episode(0, 0, 10))
    world.data.qpos[8:11] = world.position("tray") + world.rotation("tray") @ [x, y, 0.021]
    world.data.qpos[2] = 0.25  # the hand is out of the way
    endings = [world.step(np.array(LIBERO_ROBOT.idle_action)) for _ in range(5)]
    assert (endings[-1] is Ending.SUCCESS) == is_on


def test_a_snapshot_of_another_environment_is_refused():
    first, second = (make_env("tabletop", cameras=()) for _ in range(2))
    first.reset(seed=0)
    with pytest.raises(UserError, match="another environment"):
        second.restore(first.snapshot())
