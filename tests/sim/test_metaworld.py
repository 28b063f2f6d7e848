"""Meta-World against the stock environment."""

import gc
from collections import Counter
from contextlib import closing

import av
import numpy as np
import pytest

from tests.support import read_json
from vla_rl import UserError, make_env
from vla_rl.config.schema import Env, Eval
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.policies.images import Resize
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.metaworld.tasks import TASKS
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, View
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.opengl_renderer import OpenGlRenderer
from vla_rl.sim.task_selection import select_tasks

metaworld = pytest.importorskip("metaworld")

import mujoco  # noqa: E402

# Their resets move a site and a body of the model, and bin-picking's reward remembers its first step.
QUICK_TASKS = ("bin-picking-v3", "drawer-open-v3")
each_task = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_TASKS else pytest.mark.slow) for name, _, _ in TASKS]
)


def stock_env(name, seed, **arguments):
    env = metaworld.ALL_V3_ENVIRONMENTS[name](**arguments)
    env._set_task_called = True
    env._freeze_rand_vec = False
    env.seeded_rand_vec = True
    env.seed(seed)
    return env


def open_task(name, cameras=(), size=64, **options):
    suite = find_suite("metaworld", Env(**options))
    (task,) = select_tasks(suite, [name])
    return suite, task, closing(suite.open(cameras, size))


def test_the_tasks_are_the_stock_ones_and_the_groups_divide_them(cli):
    names = [task.name for task in find_suite("metaworld").tasks]
    assert names == list(metaworld.ALL_V3_ENVIRONMENTS)
    groups = [find_suite(f"metaworld_{group}").tasks for group in ("easy", "medium", "hard", "very_hard")]
    assert [len(group) for group in groups] == [28, 11, 6, 5]
    assert Counter(task.name for group in groups for task in group) == Counter(names)
    assert " 43  reach-v3: Reach a goal position (500 steps)" in cli("list", "metaworld")


def test_a_missing_package_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr("vla_rl.sim.metaworld.suite.find_spec", lambda name: None)
    assert "pip install 'vla-rl[metaworld]'" in cli("list", "metaworld", status=2)
    assert "metaworld" in cli("list")


@each_task
def test_the_start_position_is_where_the_object_is(name):
    _, task, opened = open_task(name)
    with opened as simulator:
        world = simulator.start(Episode(task, 0, 5, init_state=0))
        start = world.object_position()
        world.step(np.zeros(4))
        after_a_step = pytest.approx(tuple(world._observation[4:6]), abs=0.01)  # door-close's door swings 6 mm
        assert start == (None if name.startswith("reach") else after_a_step)


@each_task
def test_episodes_that_share_a_scene_equal_the_stock_environment(name):
    """The expert plays one episode to its end, while another takes the scene between its steps."""
    stock = stock_env(name, seed=3)
    observation, _ = stock.reset()
    suite, task, opened = open_task(name)
    expert = suite.expert()
    with opened as simulator:
        other = simulator.start(Episode(task, 4, 500))
        other.step(np.ones(4))
        runner = EpisodeRunner(simulator, Episode(task, 3, 500), suite)
        np.testing.assert_array_equal(runner.world.state(), observation[:4])
        while not runner.ending:
            if runner.steps % 5 == 0:
                other.step(expert(other))
            action = expert(runner.world)
            assert np.abs(action).max() <= 1
            runner.step(action)
            observation, reward, _, _, info = stock.step(action)
            np.testing.assert_array_equal(runner.world.state(), observation[:4])
            np.testing.assert_array_equal(runner.world._scene.env.data.qpos, stock.data.qpos)
            assert runner.reward == reward
            assert runner.info == info | {"fault": False}
    assert runner.success


@each_task
def test_a_snapshot_restores_into_another_episode(name):
    suite, task, opened = open_task(name)
    expert = suite.expert()

    def play(world):
        steps = []
        for _ in range(20):
            world.step(expert(world))
            steps.append((world.state().tolist(), world.feedback()))
        return steps

    with opened as simulator:
        world = simulator.start(Episode(task, 0, 500))
        play(world)
        snapshot = world.snapshot()
        expected = play(world)
        for target in (simulator.start(Episode(task, 1, 500)), world):
            target.restore(snapshot)
            assert play(target) == expected


@pytest.mark.parametrize(
    ("camera", "stock_camera", "size", "options"),
    [
        ("scene", "corner2", 480, {}),
        ("wrist", "gripperPOV", 64, {}),
        pytest.param("scene", "topview", 64, {"scene_camera": "topview"}, marks=pytest.mark.slow),
    ],
)
def test_make_env_gives_the_stock_frames(camera, stock_camera, size, options):
    actions = np.random.default_rng(0).uniform(-1, 1, (2, 4))
    with make_env("metaworld", "push-v3", image_size=size, cameras=[camera], **options) as env:
        observations = [env.reset(seed=7)[0]]
        steps = [env.step(action) for action in actions]
        observations += [step[0] for step in steps]

    stock = stock_env("push-v3", 7, render_mode="rgb_array", camera_name=stock_camera, width=size, height=size)
    stock.model.cam_pos[2] = [0.75, 0.075, 0.7]  # as LeRobot and RLinf do, who also turn its frames
    turns = 2 if stock_camera == "corner2" else 0
    with closing(stock):
        state, _ = stock.reset()
        mujoco.mj_forward(stock.model, stock.data)
        for index, observation in enumerate(observations):
            if index:
                state, reward, *_ = stock.step(actions[index - 1])
                assert steps[index - 1][-1]["env_reward"] == reward
            np.testing.assert_array_equal(observation["state"], state[:4])
            np.testing.assert_array_equal(observation["images"][camera], np.rot90(stock.render(), turns))


def test_episodes_share_one_renderer_and_each_sees_its_own_goal():
    def renderers():
        gc.collect()
        return sum(type(item) is OpenGlRenderer for item in gc.get_objects())

    _, task, opened = open_task("push-v3", ("wrist",), render_quality="fast")
    renderers_before = renderers()
    with opened as simulator:
        worlds = []
        frames = []
        for seed in range(4):
            worlds.append(simulator.start(Episode(task, seed, 500)))
            frames.append(worlds[-1].image("wrist"))
        assert renderers() == renderers_before + 1
        assert len({frame.tobytes() for frame in frames}) == 4
        for world, frame in zip(worlds, frames, strict=True):
            np.testing.assert_array_equal(world.image("wrist"), frame)

        del worlds, world
        simulator.start(Episode(task + 1, 0, 500))
        assert renderers() == renderers_before


def test_evaluation_starts_are_held_out_and_ignore_the_seed():
    _, task, opened = open_task("reach-v3")
    with opened as simulator:

        def goal(seed, **start):
            return tuple(simulator.start(Episode(task, seed, 500, **start))._observation[-3:])

        evaluation = [goal(0, init_state=index) for index in range(10)]
        training = [goal(seed) for seed in range(10)] + [goal(0, reset_index=1)]
        assert len({*evaluation, *training}) == 21
        assert goal(5, init_state=3) == evaluation[3]


def test_an_episode_may_outlast_the_stock_limit_and_broken_physics_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning there
    suite, task, opened = open_task("reach-v3")
    with opened as simulator:
        runner = EpisodeRunner(simulator, Episode(task, 0, 500, settle_steps=16), suite)
        runner.run_chunk(np.zeros((500, 4)))
        assert (runner.steps, runner.ending) == (500, Ending.TIME_LIMIT)

        world = simulator.start(Episode(task, 0, 500))
        world._scene.env.data.qvel[:] = np.nan
        assert world.step(np.zeros(4)) is Ending.FAULT
        assert simulator.start(Episode(task, 0, 500)).step(np.zeros(4)) is None


def test_protocols():
    suite = find_suite("metaworld")
    found = {}
    for protocol in suite.protocols:
        (episode,) = evaluation_episodes(Eval(episodes=1), suite, [0], protocol)
        view = View(("scene",), 256, Resize(224)).rendered_at(protocol.render_size)
        found[protocol.name] = (episode.max_steps, episode.settle_steps, view.size)
    assert found == {"standard": (500, 0, 256), "lerobot": (500, 0, 480), "rlinf": (100, 16, 480)}
    assert View(("scene",), 256).rendered_at(480).size == 256  # nothing would bring its frames back to 256


def test_an_unknown_scene_camera_is_refused():
    with pytest.raises(UserError, match="scene_camera"):
        make_env("metaworld", scene_camera="front")


@pytest.mark.slow
def test_the_recipe_runs_and_its_policy_is_evaluated_by_a_protocol_with_a_video(cli, tmp_path, monkeypatch):
    run = tmp_path / "run"
    small = {"demos__episodes": 1, "sft__steps": 2, "rollout__episodes": 4, "run__iterations": 1, "env__workers": 1}
    assert "FAIL" not in cli("doctor", "metaworld_cpu", run__dir=run, **small)
    cli("train", "metaworld_cpu", run__dir=run, eval__episodes=1, eval__videos=0, **small)

    render_sizes = []

    def open_and_record(suite, view, settings):
        render_sizes.append(view.size)
        return open_pool(suite, view, settings)

    monkeypatch.setattr("vla_rl.evaluation.evaluate.open_pool", open_and_record)
    out = tmp_path / "eval"
    settings = {"env__suite": "metaworld", "env__tasks": "door-unlock-v3", "env__render_quality": "fast"}
    cli("eval", run / "base", "--out", out, eval__protocol="rlinf", eval__episodes=1, eval__videos=1, **settings)
    results = read_json(out / "results.json")
    assert (results["protocol"], results["tasks"][0]["max_steps"]) == ("rlinf", 100)
    assert render_sizes == [480]
    with av.open(str(out / results["videos"][0]["file"])) as video:
        assert video.streams.video[0].frames > results["records"][0]["steps"]


@pytest.mark.slow
def test_a_newly_imitated_policy_is_evaluated_on_its_own_suite(cli, tmp_path):
    cli("collect", "metaworld_cpu", "--out", tmp_path / "demos", demos__episodes=1)
    cli("sft", tmp_path / "demos", "metaworld_cpu", "--out", tmp_path / "policy", sft__steps=1)
    settings = {"env__tasks": "reach-v3", "env__max_steps": 8, "eval__episodes": 1, "eval__videos": 0}
    cli("eval", tmp_path / "policy", "--out", tmp_path / "eval", **settings)
    assert [record["suite"] for record in read_json(tmp_path / "eval/results.json")["records"]] == ["metaworld"]
