"""`env.perturb.*`: what each key changes, and that a perturbation belongs to the episode."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.support import read_json
from tests.support.training import reproducible_metrics
from vla_rl import UserError, make_env
from vla_rl.config.recipes import load_config
from vla_rl.config.schema import Env
from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.task_selection import select_tasks

LIMITS = {
    "camera_angle": 40,
    "camera_distance": 0.4,
    "camera_aim": 10,
    "light": 0.8,
    "color": 0.5,
    "noise": 40,
    "blur": 16,
    "arm": 0.1,
}
EPISODE = Episode(task=1, seed=3, max_steps=9)
ACTION = np.array([0.5, -0.3, -0.4, 0, 0, 0.2, -1])


def look(world):
    return {camera: world.image(camera).astype(int) for camera in LIBERO_ROBOT.cameras} | {"state": world.state()}


def play(episode=EPISODE, name="tabletop", **options):
    """Return what is seen after two steps."""
    suite = find_suite(name, Env(**options))
    with closing(suite.open(LIBERO_ROBOT.cameras, 48)) as simulator:
        runner = EpisodeRunner(simulator, episode, suite)
        runner.run_chunk(np.tile(ACTION, (2, 1)))
        return look(runner.world)


def differences(first, second):
    return {key for key in first if not np.array_equal(first[key], second[key])}


@pytest.mark.parametrize("renderer", ["opengl", "cpu"])
@pytest.mark.parametrize("key", LIMITS)
def test_a_key_changes_what_it_says_and_nothing_else(key, renderer):
    expected = {"scene"} if key.startswith("camera") else {"scene", "wrist"}
    if key == "arm":
        expected.add("state")
    assert differences(play(renderer=renderer), play(renderer=renderer, perturb={key: LIMITS[key]})) == expected


def test_both_renderers_draw_the_same_perturbation():
    with_opengl, with_cpu = (play(renderer=renderer, perturb=LIMITS) for renderer in ("opengl", "cpu"))
    for camera in LIBERO_ROBOT.cameras:
        assert np.abs(with_opengl[camera] - with_cpu[camera]).mean() < 0.5


def test_a_group_shares_its_perturbation_and_other_episodes_draw_their_own():
    first = play(perturb=LIMITS)
    assert not differences(first, play(replace(EPISODE, sample=5), perturb=LIMITS))

    suite = find_suite("tabletop", Env(perturb=LIMITS))
    changes = [{}, {"seed": 4}, {"task": 2}, {"init_state": 0}, {"init_state": 1}, {"reset_index": 1}]
    offsets = {tuple(suite.perturbation(replace(EPISODE, **change)).hand_offset()) for change in changes}
    assert len(offsets) == len(changes)


def test_share_leaves_the_other_episodes_clean():
    suite = find_suite("tabletop", Env(perturb=LIMITS | {"share": 0.25}))
    episodes = [replace(EPISODE, seed=seed) for seed in range(1000)]
    clean = [episode for episode in episodes if suite.perturbation(episode) is None]
    assert 700 < len(clean) < 800
    assert not differences(play(clean[0]), play(clean[0], perturb=LIMITS | {"share": 0.25}))


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("tabletop", 1),
        ("libero_goal", 1),
        *(pytest.param("robosuite", task, marks=pytest.mark.slow) for task in (0, 2)),
    ],
)
def test_episodes_that_share_a_scene_keep_their_own_perturbations(name, task, libero_assets):
    suite = find_suite(name, Env(perturb=LIMITS | {"share": 0.5}))
    episodes = [replace(EPISODE, task=task, seed=seed, settle_steps=suite.settle_steps) for seed in range(9)]
    clean = next(episode for episode in episodes if not suite.perturbation(episode))
    perturbed = next(episode for episode in episodes if suite.perturbation(episode))

    with closing(suite.open(LIBERO_ROBOT.cameras, 48)) as simulator:
        alone = {}
        for episode in (clean, perturbed):
            world = EpisodeRunner(simulator, episode, suite).world
            world.step(ACTION)
            alone[episode] = look(world)

        worlds = {episode: EpisodeRunner(simulator, episode, suite).world for episode in (perturbed, clean)}
        snapshot = worlds[perturbed].snapshot()
        for world in worlds.values():
            world.step(ACTION)
        for episode, world in worlds.items():
            assert not differences(look(world), alone[episode])
        worlds[clean].restore(snapshot)
        worlds[clean].step(ACTION)
        assert not differences(look(worlds[clean]), alone[perturbed])


@pytest.mark.parametrize("name", ["tabletop", "libero_goal"])
def test_the_hand_starts_where_it_was_drawn_and_stays_there(name, libero_assets):
    suite = find_suite(name, Env(perturb={"arm": 0.1, "share": 0.5}))
    episodes = [Episode(1, seed, 9, init_state=0, settle_steps=suite.settle_steps) for seed in range(9)]
    clean = next(episode for episode in episodes if not suite.perturbation(episode))
    with closing(suite.open((), 48)) as simulator:
        stock_start = EpisodeRunner(simulator, clean, suite).world.state()
        for episode in filter(suite.perturbation, episodes):
            moved = EpisodeRunner(simulator, episode, suite).world.state() - stock_start
            np.testing.assert_allclose(moved[:3], suite.perturbation(episode).hand_offset(), atol=0.015)
            assert np.abs(moved[3:6]).max() < 0.02


def test_paraphrases_are_drawn_beside_the_instruction(tmp_path):
    path = tmp_path / "wordings.yaml"
    text = "lift_red_block: [lift the red one]\r\npick up the red block: raise\N{NO-BREAK SPACE}it\r\n"
    path.write_text(text, encoding="utf-8-sig")
    with make_env("tabletop", "lift_red_block", cameras=[], perturb={"paraphrases": str(path)}) as env:
        drawn = {env.reset(seed=seed)[1]["instruction"] for seed in range(20)}
    assert drawn == {"pick up the red block", "lift the red one", "raise it"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("{}", "lists no paraphrase"), ("lift_red_block: []", "list of sentences"), ("a:\n- do: it", "colon in quotes")],
)
def test_a_wrong_file_of_paraphrases_is_named(tmp_path, text, message):
    path = tmp_path / "wordings.yaml"
    path.write_text(text)
    with pytest.raises(UserError, match=f"wordings.yaml.*{message}"):
        find_suite("tabletop", Env(perturb={"paraphrases": str(path)}))


def test_a_task_without_paraphrases_is_named_with_the_key_that_matches_nothing(tmp_path):
    path = tmp_path / "wordings.yaml"
    path.write_text("lift_redblock: [lift it]")
    suite = find_suite("tabletop", Env(perturb={"paraphrases": str(path)}))
    with pytest.warns(UserWarning, match="no paraphrase for lift_red_block.*'lift_redblock'"):
        select_tasks(suite, ["lift_red_block"])


def test_wrong_settings_are_refused():
    with pytest.raises(UserError, match="Did you mean 'light'"):
        load_config("quickstart", ["env.perturb.ligth=0.3"])
    with pytest.raises(UserError, match="metaworld cannot be perturbed"):
        find_suite("metaworld", Env(perturb={"light": 0.5}))


@pytest.mark.slow
def test_a_perturbed_run_resumes_exactly_and_its_results_say_so(cli, quickstart, tmp_path):
    path = tmp_path / "wordings.yaml"
    path.write_text("lift_red_block: [pick the red block up]")
    settings = {
        "policy__path": quickstart / "base",
        "env__tasks": "lift_red_block",
        "env__workers": 1,
        "env__perturb__light": 0.5,
        "env__perturb__noise": 20,
        "env__perturb__paraphrases": path,
        "rollout__episodes": 8,
        "algo__critic_warmup": 0,
        "eval__episodes": 2,
        "eval__videos": 0,
    }
    cli("train", run__dir=tmp_path / "whole", run__iterations=2, **settings | {"eval__videos": 1})
    for iterations in (1, 2):
        (tmp_path / f"moved {iterations}").mkdir()
        path = settings["env__perturb__paraphrases"] = path.rename(tmp_path / f"moved {iterations}" / path.name)
        cli("train", run__dir=tmp_path / "resumed", run__iterations=iterations, eval__perturbed=False, **settings)
    assert reproducible_metrics(tmp_path / "whole") == reproducible_metrics(tmp_path / "resumed")

    drawn = {"light": 0.5, "noise": 20, "paraphrases": path.name}
    before, after = (read_json(tmp_path / "whole/eval" / stage / "results.json") for stage in ("before", "after"))
    assert (before["trained_on_perturbations"], after["trained_on_perturbations"]) == ([], [drawn])
    assert after["suites"][0]["settings"]["env"] == {"perturb": drawn}
    assert "trained on perturbations: light=0.5" in (tmp_path / "whole/report.html").read_text()
    assert "env" not in read_json(tmp_path / "resumed/eval/after/results.json")["suites"][0]["settings"]

    printed = cli("train", run__dir=tmp_path / "whole", status=2, **settings | {"env__perturb__light": 0.4})
    assert "env.perturb.light was 0.5 and is now 0.4" in printed

    plain = {key: value for key, value in settings.items() if "perturb" not in key}
    plain["policy__path"] = tmp_path / "whole/latest/merged"
    cli("train", run__dir=tmp_path / "further", run__iterations=1, **plain)
    assert read_json(tmp_path / "further/eval/after/results.json")["trained_on_perturbations"] == [drawn]
