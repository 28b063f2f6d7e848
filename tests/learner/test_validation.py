"""`eval.every`: evaluating on the way."""

from contextlib import closing
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import read_json
from tests.support.quiz import QuizSuite
from tests.support.training import (
    graded_reward,
    open_cluster,
    quiz_config,
    reproducible_metrics,
    run_quiz,
    run_quizzes,
    saved_state,
)
from vla_rl.checkpoint.metrics_file import read_metrics, validation_curve
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.evaluation.statistics import summarize
from vla_rl.evaluation.validation import validation_episodes
from vla_rl.reporting.console import describe_outcome
from vla_rl.reporting.html import write_run_report
from vla_rl.rollout.schedule import EpisodeSchedule
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite

VALIDATING = {"eval__every": 2, "eval__validation_episodes": 12}
DSRL = {"algo__name": "dsrl", "rollout__episodes": 8}


def without_validation(run):
    return [{key: line[key] for key in line if not key.startswith("validation")} for line in reproducible_metrics(run)]


@pytest.mark.parametrize(
    ("kind", "settings"), [("compact", {}), pytest.param("compact-flow", DSRL, marks=pytest.mark.slow)]
)
def test_it_changes_no_weight_and_decides_the_best_save(checkpoints, tmp_path, kind, settings):
    settings = settings | {"run__iterations": 5, "run__keep_saves": 9, "run__save_every": 3, "run__patience": "null"}
    plain, run = tmp_path / "plain", tmp_path / "validated"
    run_quiz(quiz_config(checkpoints, kind, **settings), plain, graded_reward)
    run_quiz(quiz_config(checkpoints, kind, **settings | VALIDATING), run, graded_reward)

    torch.testing.assert_close(saved_state(run), saved_state(plain), atol=0, rtol=0)
    assert without_validation(run) == reproducible_metrics(plain)
    curve = dict(validation_curve(read_metrics(run)))
    assert list(curve) == [0, 2, 4, 5]
    assert read_metrics(run)[1]["validation/episodes"] == 24
    best = max([2, 4, 5], key=lambda iteration: (curve[iteration], iteration))
    assert read_json(run / "best/state.json")["iteration"] == best
    assert "validation" not in read_json(run / "saves/000003/state.json")

    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("validation/success_rate")
    assert {event.step: event.value for event in events} == pytest.approx(curve)
    write_run_report(run)
    assert "Success in validation" in (run / "report.html").read_text()


def test_a_validated_save_beats_one_that_did_better_in_training(checkpoints, tmp_path, monkeypatch):
    rates = iter([0.9, 0.0, 0.5, 0.25])  # the first is the start's
    monkeypatch.setattr(
        "vla_rl.trainer.validation_metrics",
        lambda *_: {"validation/success_rate": next(rates), "validation/episodes": 4},
    )
    monkeypatch.setattr("vla_rl.checkpoint.manager.fmean", lambda scores: 1.0)
    config = quiz_config(checkpoints, "compact", run__iterations=6, run__save_every=1, run__keep_saves=1, **VALIDATING)
    run_quiz(config, tmp_path, graded_reward)
    assert (tmp_path / "best").readlink().name == "000004"
    assert sorted(save.name for save in (tmp_path / "saves").iterdir()) == ["000004", "000006"]
    results = summarize([True]) | {"suites": [], "videos": []}
    assert "best, of iteration 4, with 50.0% in validation" in describe_outcome(results, results, tmp_path)


@pytest.mark.parametrize(
    "name",
    ["tabletop", *(pytest.param(name, marks=pytest.mark.slow) for name in ("libero_goal", "metaworld", "aloha"))],
)
def test_its_starts_are_neither_trainings_nor_the_evaluations(name, request):
    if name == "libero_goal":
        request.getfixturevalue("libero_assets")
    config = load_config(None, {"eval.episodes": 4})
    suite = find_suite(name)
    protocol = suite.protocols[0]
    task = 1  # its object starts anywhere in a region, in all four
    validation = validation_episodes(config, suite, task, protocol)
    evaluation = evaluation_episodes(config.eval, suite, [task], protocol)
    training = EpisodeSchedule(suite, [task], seed=0, episodes_per_iteration=4).episodes(1)
    training += [Episode(task, episode.seed, 1) for episode in validation]  # as if it had drawn the very same seeds

    with closing(suite.open((), 64)) as simulator:
        starts = [simulator.start(episode).object_position() for episode in (*validation, *evaluation, *training)]
    assert len(set(starts[:4])) == 4
    assert set(starts[:4]).isdisjoint(starts[4:])


@pytest.mark.slow
@pytest.mark.parametrize("placed", [{"learner__ranks": 2}, {"rollout__actors": 2}])
def test_ranks_and_actors_validate_as_one_process_does(checkpoints, tmp_path, placed):
    config = partial(quiz_config, checkpoints, "compact", run__iterations=3, run__threads=1)
    jobs = [(config(**placed), tmp_path / "plain"), (config(**placed | VALIDATING), tmp_path / "validated")]
    with open_cluster(config(**placed)) as cluster:
        cluster.run(partial(run_quizzes, jobs, suite=QuizSuite()), Silent())
    run_quiz(config(**VALIDATING), tmp_path / "alone", graded_reward)

    torch.testing.assert_close(saved_state(tmp_path / "validated"), saved_state(tmp_path / "plain"), atol=0, rtol=0)
    assert validation_curve(read_metrics(tmp_path / "validated")) == validation_curve(read_metrics(tmp_path / "alone"))
