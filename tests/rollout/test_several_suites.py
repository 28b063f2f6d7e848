"""Training on several suites at once: their shares, their limits, their statistics and their results."""

import json
import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.support import read_json
from vla_rl import UserError, load_policy, make_env
from vla_rl.checkpoint.config_changes import find_conflicts
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config import schema
from vla_rl.files import shipped
from vla_rl.model_files.card import ModelCard, read_card, write_card
from vla_rl.model_files.training_env import warn_of_other_training_env
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.task_statistics import TaskStatistics
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.schedule import EpisodeSchedule
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite, suite_for_planning
from vla_rl.sim.task_selection import select_tasks

SEES_STATES = """
import numpy as np

def reward(rollout):
    assert rollout.task == "lift_red_block"
    assert np.allclose(rollout.states[0, 6:], [0.045, -0.045]), rollout.states[0]
    return float(rollout.actions[0, 0])
"""


@pytest.fixture
def suites(tmp_path):
    """Tabletop, and a copy of its blocks whose step limit is 6."""
    path = tmp_path / "short.yaml"
    path.write_text((shipped("envs") / "tabletop/blocks.yaml").read_text().replace("max_steps: 40", "max_steps: 6"))
    return ["tabletop", str(path)]


def with_other_statistics(statistics):
    def move(values):
        return {
            name: column if name == "mask" else [0.5 * value + 0.1 for value in column]
            for name, column in values.items()
        }

    return {part: move(values) for part, values in statistics.items()}


@pytest.fixture
def oft(checkpoints, suites, tmp_path):
    """A checkpoint that reads the state, with different statistics for the two suites."""
    folder = shutil.copytree(checkpoints / "l1", tmp_path / "oft")
    statistics = read_json(folder / "dataset_statistics.json")["quiz"]
    by_suite = {suites[0]: statistics, suites[1]: with_other_statistics(statistics), "recorded": statistics}
    (folder / "dataset_statistics.json").write_text(json.dumps(by_suite))
    return folder


@pytest.mark.parametrize("weights", [None, (1, 1, 1), (5, 0.5, 2)])
def test_suites_get_their_weights_and_their_tasks_take_turns(weights):
    suite = suite_for_planning(schema.Env(suite="libero_goal,libero_90,tabletop"))
    tasks = select_tasks(suite, None)
    schedule = EpisodeSchedule(suite, tasks, seed=0, episodes_per_iteration=14, group_size=2, weights=weights)
    sizes = np.array([len(member.tasks) for member in suite.members])
    shares = np.array(weights or sizes) / sum(weights or sizes)

    groups = Counter()
    for iteration in range(1, 60):
        for episode in schedule.episodes(iteration)[::2]:
            owner, task = suite.locate(episode.task)
            assert (episode.max_steps, episode.settle_steps) == (owner.tasks[task].max_steps, owner.settle_steps)
            groups[owner.name, task] += 1
        for member, share in zip(suite.members, shares, strict=True):
            counts = [groups[member.name, task] for task in range(len(member.tasks))]
            assert abs(sum(counts) - 7 * iteration * share) < 1
            assert max(counts) - min(counts) <= 1


def test_tasks_are_named_for_all_suites_or_for_one(suites):
    suite = find_suite(",".join([*suites, "robosuite"]))

    def names(wanted):
        return [suite.tasks[task].name for task in select_tasks(suite, wanted)]

    assert names([0]) == ["tabletop/lift_red_block", "short.yaml/lift_red_block", "robosuite/Lift"]
    assert names(["Stack", "lift_blue_block", "tabletop/0"]) == [
        "tabletop/lift_blue_block", "tabletop/lift_red_block", "short.yaml/lift_blue_block", "robosuite/Stack",
    ]  # fmt: skip
    with pytest.raises(UserError, match="names no task of robosuite"):
        names(["lift_red_block"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env__suite": "tabletop,tabletop"}, "have the same name"),
        ({"env__suite": "tabletop,"}, "a comma too many"),
        ({"env__suite": "tabletop,remote"}, "real robot cannot train together"),
        ({"env__suite": "tabletop,aloha"}, "need one robot"),
        ({"env__suite": "tabletop,robosuite", "env__tasks": 0, "env__weights": "1,2,3"}, "env.weights has 3 numbers"),
    ],
)
def test_suites_that_cannot_train_together_are_refused(cli, tmp_path, settings, message):
    assert message in cli("train", run__dir=tmp_path / "run", status=2, **settings)
    assert not (tmp_path / "run").exists()


def test_make_env_takes_one_suite():
    with pytest.raises(UserError, match="names several suites"):
        make_env("tabletop,robosuite")


def first_chunks(checkpoint, options, name, tasks):
    suite = find_suite(name)
    statistics = TaskStatistics.of(checkpoint, options, suite, tasks)
    policy = checkpoint.load(options, statistics.names[0], torch.device("cpu"))
    act = policy.act  # a flow's starting noise would differ, since a task has another number in a mixture
    policy.act = lambda inputs, temperature, rngs: act(inputs, temperature, [np.random.default_rng(0) for _ in rngs])
    with WorkerPool(suite, policy.view, PoolSettings(workers=1, episodes_per_worker=2)) as pool:
        collector = Collector(pool, Agent(policy), suite.instructions(tasks), 2, statistics=statistics)
        return [trajectory.actions for trajectory in collector.collect([Episode(task, 0, 4) for task in tasks], 0.0)]


@pytest.mark.parametrize("family", ["oft", "pi0"])
def test_each_suite_acts_as_it_does_alone_with_its_own_statistics(family, oft, checkpoints, suites, tmp_path):
    folder = oft
    options = schema.Policy(chunk=2)
    if family == "pi0":
        suites = ["tabletop", "robosuite"]
        folder = shutil.copytree(checkpoints / "pi0", tmp_path / "pi0")
        statistics = read_json(folder / "assets/physical-intelligence/libero/norm_stats.json")["norm_stats"]
        for name, values in zip(suites, (with_other_statistics(statistics), statistics), strict=True):
            (folder / "assets" / name).mkdir()
            (folder / "assets" / name / "norm_stats.json").write_text(json.dumps({"norm_stats": values}))
        options = schema.Policy(chunk=2, flow_steps=2, preset="pi0_libero")
    checkpoint = Checkpoint.find(folder)
    joined = ",".join(suites)
    together = first_chunks(checkpoint, options, joined, select_tasks(find_suite(joined), [0]))
    for name, actions in zip(suites, together, strict=True):
        (alone,) = first_chunks(checkpoint, options, name, [0])
        np.testing.assert_allclose(actions, alone, atol=1e-5)
    assert np.abs(together[0] - together[1]).max() > 0.01


@pytest.mark.slow
def test_a_run_on_two_suites_reports_each_and_is_evaluated_on_both(cli, oft, suites, tmp_path):
    (tmp_path / "reward.py").write_text(SEES_STATES)
    write_card(oft, ModelCard(suite="tabletop", policy={"stats_key": "recorded"}))
    run = tmp_path / "run"
    settings = {
        "policy__path": oft,
        "policy__chunk": 2,
        "run__dir": run,
        "reward__function": f"{tmp_path}/reward.py:reward",
    }
    settings |= {
        "env__suite": ",".join(suites),
        "env__weights": "1,3",
        "env__tasks": "lift_red_block",
        "env__workers": 1,
    }
    settings |= {"rollout__episodes": 4, "rollout__batch_size": 4, "algo__critic_warmup": 0}
    settings |= {"eval__episodes": 1, "eval__videos": 0}
    cli("train", run__iterations=1, **settings)
    printed = cli("train", run__iterations=2, **settings)
    assert f"  {suites[1]}: from 0.0% to 0.0%" in printed

    for line in read_metrics(run):
        assert line["env_steps"] == 40 + 3 * 6
        assert line["first_ratio_error"] < 1e-3
        assert {"suite_success/tabletop", "suite_success/short.yaml", "success/short.yaml/lift_red_block"} <= set(line)
    assert "By suite" in (run / "report.html").read_text()

    with pytest.warns(UserWarning, match="trained with the default env.max_steps"):
        warn_of_other_training_env(read_card(run / "latest/merged"), "tabletop", schema.Env(max_steps=3))
    cli("eval", run / "latest/merged", "--out", tmp_path / "eval", eval__episodes=1, eval__videos=0, env__workers=1)
    for folder in (run / "eval/after", tmp_path / "eval"):
        results = read_json(folder / "results.json")
        assert [suite["settings"]["policy"]["stats_key"] for suite in results["suites"]] == ["recorded", suites[1]]
        assert [task["max_steps"] for task in results["tasks"]] == [40, 6]
    with pytest.raises(UserError, match="several sets of action statistics"):
        load_policy(run / "latest/merged")


@pytest.mark.slow
def test_a_run_from_nothing_imitates_each_suites_expert(cli, suites, tmp_path):
    suites[1] = shutil.copy(shipped("envs") / "tabletop/kitchen.yaml", tmp_path)
    settings = {"env__suite": ",".join(suites), "env__tasks": 0, "demos__episodes": 2, "sft__steps": 2}
    settings |= {"run__iterations": 1, "rollout__episodes": 4, "eval__episodes": 1, "eval__videos": 1}
    cli("doctor", run__dir=tmp_path / "run", **settings)
    cli("train", run__dir=tmp_path / "run", **settings)
    assert len(list((tmp_path / "run/demos").glob("*.hdf5"))) == 2
    assert len(list((tmp_path / "run/eval/after").glob("*/videos/*.mp4"))) == 2


@pytest.mark.slow
def test_liberos_suites_share_one_limit_on_scenes(libero_assets):
    suite = find_suite("libero_goal,libero_object", schema.Env(tasks_per_worker=1))
    with closing(suite.open((), 64)) as simulator:
        for task in select_tasks(suite, [0]):
            simulator.start(Episode(task, 0, 9))
        caches = {id(member._scenes): len(member._scenes) for member in simulator._simulators.values()}
    assert list(caches.values()) == [1]


def test_the_files_of_several_suites_may_move(suites, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(suites[1], tmp_path / "elsewhere")
    before = {"env.suite": ",".join(suites)}
    assert not find_conflicts(before, {"env.suite": f"tabletop,{moved}"}, files_may_move=True)
    assert find_conflicts(before, {"env.suite": f"robosuite,{moved}"}, files_may_move=True) == ["env.suite"]


@pytest.mark.slow
def test_the_suites_may_change_until_the_first_save(cli, checkpoints, suites, tmp_path):
    other = shutil.copy(suites[1], tmp_path / "other.yaml")
    settings = {"policy__path": checkpoints / "compact", "run__dir": tmp_path / "run", "env__tasks": 0}
    settings |= {"run__iterations": 1, "rollout__episodes": 2, "eval__episodes": 1, "eval__videos": 0}
    for chosen in (suites[:1], suites, [str(other), suites[1]], suites[1:]):
        cli("train", env__suite=",".join(chosen), **settings)
        assert [suite["suite"] for suite in read_json(tmp_path / "run/eval/before/results.json")["suites"]] == chosen
        shutil.rmtree(tmp_path / "run/saves")
        for name in ("latest", "best"):
            (tmp_path / "run" / name).unlink(missing_ok=True)
