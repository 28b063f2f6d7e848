"""How far episodes got, where they started, and the video of one."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch

from tests.support import edit_json, read_json
from vla_rl import load_policy, make_env
from vla_rl.checkpoint.state import read_state
from vla_rl.display import Silent
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.failures import map_starts, sort_failures
from vla_rl.inspection.recorded import read_evaluated, read_stored
from vla_rl.policies.agent import ValueHead
from vla_rl.policies.base import Inputs
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.libero.manipulation import _libero_objects
from vla_rl.sim.progress import ProgressTracker
from vla_rl.sim.protocol import Episode, Manipulation
from vla_rl.sim.registry import find_suite
from vla_rl.sim.task_selection import select_tasks

OPEN = np.array([0, 0, 0, 0, 0, 0, -1.0])
CLOSED = np.array([0, 0, 0, 0, 0, 0, 1.0])


def expert_actions(suite, simulator, task):
    """Return the expert's actions from a task's first start, and what the gripper did after each."""
    runner = EpisodeRunner(simulator, Episode(task, 0, 400, init_state=0, settle_steps=suite.settle_steps), suite)
    actions, moments = [], []
    while not runner.ending:
        actions.append(suite.expert()(runner.world))
        runner.step(actions[-1])
        moments.append(runner.world.manipulation())
    assert runner.success
    return actions, moments


def progress_of(suite, simulator, task, actions):
    episode = Episode(task, 0, len(actions), init_state=0, settle_steps=suite.settle_steps)
    runner = EpisodeRunner(simulator, episode, suite, tracks_progress=True)
    runner.run_chunk(actions)
    return runner.progress


def first_step(moments, test):
    return next(step for step, moment in enumerate(moments, start=1) if test(moment))


def test_scripted_failures_on_the_tabletop_are_told_apart():
    suite = find_suite("tabletop")
    red, green, both = select_tasks(suite, ["lift_red_block", "lift_green_block", "set_the_table"])
    with closing(suite.open((), 64)) as simulator:
        actions, moments = expert_actions(suite, simulator, red)
        grasp = actions[: first_step(moments, lambda moment: moment.holds_target)]
        nudge = [*([*action[:6], -1] for action in grasp), *[[0, 1, 0, 0, 0, 0, -1]] * 4]
        cases = {
            None: (red, actions),
            "never_touched": (red, [OPEN] * 3),
            "wrong_object": (green, actions),  # the tasks share their starts
            "never_grasped": (red, np.array(nudge)),
            "dropped": (red, [*grasp, *[OPEN] * 5]),
            "still_holding": (red, [*grasp, CLOSED]),
        }
        actions, moments = expert_actions(suite, simulator, both)
        cases["partial_goal"] = (both, actions[: first_step(moments, lambda moment: any(moment.conditions))])
        assert {kind: progress_of(suite, simulator, *case).failure for kind, case in cases.items()} == {
            kind: kind for kind in cases
        }
        start = simulator.start(Episode(green, 0, 1, init_state=0)).position("green_block")[:2]
        assert progress_of(suite, simulator, green, [OPEN]).start_position == tuple(start)


@pytest.mark.slow
@pytest.mark.usefixtures("libero_assets")
def test_scripted_failures_on_libero_are_told_apart():
    suite = find_suite("libero_goal")
    bowl_on_stove, bottle_on_cabinet, open_drawer = 1, 2, 0
    with closing(suite.open((), 64)) as simulator:
        actions, moments = expert_actions(suite, simulator, bowl_on_stove)
        assert moments[-1].conditions == (True,)
        grasp = actions[: first_step(moments, lambda moment: moment.holds_target) + 8]
        cases = [
            (bowl_on_stove, actions, None),
            (bowl_on_stove, [OPEN] * 3, "never_touched"),
            (bowl_on_stove, grasp, "still_holding"),
            (bowl_on_stove, [*grasp, *[OPEN] * 15], "dropped"),
            (bottle_on_cabinet, grasp, "wrong_object"),
            (open_drawer, [OPEN] * 3, "never_touched"),
        ]
        assert [progress_of(suite, simulator, task, played).failure for task, played, _ in cases] == [
            kind for *_, kind in cases
        ]


@pytest.mark.slow
@pytest.mark.usefixtures("libero_assets")
def test_a_fixture_is_no_target_beside_loose_objects():
    suite = find_suite("libero_10")
    with closing(suite.open((), 64)) as simulator:
        world = simulator.start(Episode(8, 0, 1, init_state=0))  # both moka pots on the stove, which must be on
        targets, _ = _libero_objects(world.scene.env)
    assert [target.name for target in targets] == ["moka_pot_1", "moka_pot_2"]


def test_a_users_world_may_give_arrays_and_lose_track():
    position = np.array([0.5, 0.25, 1], np.float32)
    moments = iter([Manipulation(False, False, False, ()), Manipulation(True, False, False, ()), None])
    tracker = ProgressTracker(SimpleNamespace(object_position=lambda: position, manipulation=lambda: next(moments)))
    position[:] = 0
    tracker.update()
    tracker.update()
    stored = json.dumps(tracker.summarize(failed=True).known_fields())
    assert stored == '{"start_position": [0.5, 0.25], "failure": "never_grasped"}'


@pytest.mark.slow
@pytest.mark.parametrize("task", range(3))
def test_robosuite_tells_too(task):
    suite = find_suite("robosuite")
    with closing(suite.open((), 64)) as simulator:
        progress = progress_of(suite, simulator, task, [OPEN] * 2)
    assert progress.failure == "never_touched"
    assert 0 < np.abs(progress.start_position).max() < 0.5


def test_the_maps_cells_count_the_starts_inside_them():
    places = [(0, 0, True), (0.01, 0.01, False), (0.3, 0, False), (0.15, 0.6, True)]
    records = [{"suite": "s", "task": 0, "success": success, "start_position": [x, y]} for x, y, success in places]
    records.append({"suite": "s", "task": 1, "success": False, "start_position": [1, 1], "failure": "dropped"})
    results = {"records": records, "tasks": [{"suite": "s", "task": task, "instruction": "go"} for task in (0, 1)]}
    (only_map,) = map_starts(results)
    assert only_map.cells == [(0, 0, 1, 2), (1, 2, 1, 1), (2, 0, 0, 1)]
    assert [kind.episodes for kind in sort_failures(results)] == [[4], [1, 2]]


def test_a_runs_report_sorts_every_failure(quickstart):
    results = read_json(quickstart / "eval/before/results.json")
    assert all(("failure" in record) != record["success"] for record in results["records"])
    page = (quickstart / "report.html").read_text()
    assert "Why episodes failed" in page
    assert "Success by start position" in page
    video = results["videos"][0]
    assert f"Task {video['task']}, start {video['init_state']}," in page


def test_the_values_are_the_critics(quickstart):
    episode, trajectory = next(iter(EpisodeLog(quickstart / "eval/after").read().items()))
    policy = load_policy(quickstart / "latest/merged")
    head = ValueHead(policy.feature_size)
    state = read_state(quickstart / "latest/state")
    head.load_state_dict({name: state[f"weight/value_head.{name}"] for name in head.state_dict()})
    with make_env("tabletop", episode.task, image_size=policy.view.size) as env:
        env.reset(seed=episode.seed, options={"init_state": episode.init_state})
        world = env._runner.world
        images = np.stack([policy.view.observe(world.image(camera)) for camera in policy.view.cameras])
        prompts = policy.prompts([env._runner.instruction])
        inputs = Inputs(torch.from_numpy(images[None]), torch.from_numpy(world.state()[None]).float(), prompts)

    assert list(trajectory.values_by_step) == list(range(0, trajectory.steps, policy.chunk))
    assert trajectory.values_by_step[0] == pytest.approx(head(policy.features(inputs)).item(), abs=1e-4)
    assert not next(iter(EpisodeLog(quickstart / "eval/before").read().values())).values_by_step


def test_one_episode_is_rendered_with_every_camera(quickstart, cli, tmp_path):
    evaluation = quickstart / "eval/after"
    steps = read_json(evaluation / "results.json")["records"][7]["steps"]
    cli("render", evaluation, "--episode", 7, "--out", tmp_path / "episode.mp4")
    with av.open(str(tmp_path / "episode.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]
    assert len(frames) == steps + 10
    assert frames[0].shape == (512, 896, 3)
    for part in (np.s_[:256, :256], np.s_[256:, :256], np.s_[:, 256:]):  # the two cameras, and the plots' cursor
        assert np.abs(frames[0][part] - frames[-1][part]).max() > 100

    assert "already exists" in cli("render", evaluation, "--episode", 7, "--out", tmp_path / "episode.mp4", status=2)
    assert "120 episodes" in cli("render", evaluation, "--episode", 120, "--out", tmp_path / "no.mp4", status=2)
    assert "is a run" in cli("render", quickstart, "--episode", 0, "--out", tmp_path / "no.mp4", status=2)


def test_a_replay_does_not_need_the_policys_plug_in(quickstart, tmp_path):
    evaluation = shutil.copytree(quickstart / "eval/after", tmp_path / "results")
    edit_json(evaluation / "results.json", given={"policy.family": "mine.py:Family"})
    assert list(read_evaluated(evaluation, 0, (), Silent()).frames) == ["scene", "wrist"]


@pytest.mark.slow
def test_a_recorded_episode_is_the_evaluated_one(quickstart, cli, tmp_path):
    settings = {"eval__episodes": 1, "env__tasks": 1, "eval__videos": 0, "eval__record": True}
    cli("eval", quickstart / "base", "--out", tmp_path / "results", **settings)
    evaluated = read_evaluated(tmp_path / "results", 0, (), Silent())
    recorded = read_stored(tmp_path / "results/dataset", 0, ())
    assert list(recorded.frames) == list(evaluated.frames) == ["scene", "wrist"]
    np.testing.assert_allclose(recorded.actions, evaluated.actions, atol=1e-6)
    cli("render", tmp_path / "results/dataset", "--episode", 0, "--out", tmp_path / "episode.mp4")
