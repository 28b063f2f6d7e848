import gzip
import json
import sys
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.quiz import QuizSuite
from tests.support.training import quiz_config, run_quiz
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.saves import point_latest
from vla_rl.evaluation.statistics import summarize
from vla_rl.reporting.console import describe_outcome
from vla_rl.reporting.html import _success_interval, write_report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_time_and_memory_are_logged_and_an_iteration_is_traced(checkpoints, tmp_path, device):
    run_quiz(quiz_config(checkpoints, "compact", log__profile=2, run__device=device), tmp_path, suite=QuizSuite())
    first, last = read_metrics(tmp_path)
    assert all(
        last[f"{name}_seconds"] > 0 for name in ("simulate", "render", "infer", "update", "sync", "save", "idle")
    )
    assert all(last[f"{name}_gib"] > 0 for name in ("collect", "update", "save", "buffer", "simulators"))
    assert last["infer_seconds"] + last["idle_seconds"] < last["collect_seconds"]
    assert first["save_seconds"] == 0
    events = json.loads(gzip.decompress((tmp_path / "profile/trace-0.json.gz").read_bytes()))["traceEvents"]
    assert {"collect", "infer", "update", "aten::linear"} <= {event.get("name") for event in events}
    assert (tmp_path / "profile/memory-0.pickle").exists() == (device == "cuda")


def test_the_trackers_follow_a_run_that_goes_back_to_a_save(checkpoints, tmp_path, monkeypatch):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    settings = {"run__save_every": 2, "log__wandb": "robots"}
    run_quiz(quiz_config(checkpoints, "compact", run__iterations=4, **settings), tmp_path)
    point_latest(tmp_path, tmp_path / "saves/000002")
    run_quiz(quiz_config(checkpoints, "compact", run__iterations=3, **settings), tmp_path)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rates = [line["success/left"] for line in read_metrics(tmp_path)]
    assert [event.step for event in board.Scalars("seconds/update")] == [1, 2, 3]
    assert [event.value for event in board.Scalars("success/left")] == pytest.approx(rates)
    started, resumed = (call.kwargs for call in wandb.init.call_args_list)
    assert (started["project"], started["id"]) == ("robots", resumed["id"])
    assert [call.args[0]["train/iteration"] for call in wandb.init().log.call_args_list] == [1, 2, 3, 4, 3]
    assert "has not finished" in (tmp_path / "report.html").read_text()


def test_a_task_name_stays_text_in_the_report(tmp_path):
    name = '"><script>alert(1)</script>'
    line = {"iteration": 1, "success_rate": 0.5, "episodes": 2, f"success/{name}": 0.5, f"reward/function/{name}": 1}
    write_report(tmp_path, name, {}, [line])
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 6


def test_faults_do_not_narrow_an_iterations_interval():
    line = {"success_rate": 0.5, "episodes": 100, "faults": 98}
    assert list(_success_interval(line)) == summarize([True, False])["interval"]


@pytest.mark.parametrize("videos", [[], [{"file": "videos/0.mp4"}]])
def test_a_runs_summary_names_videos_only_if_there_are_some(tmp_path, videos):
    results = summarize([True, False]) | {"videos": videos, "suites": [{"suite": "tabletop"}]}
    assert ("Videos:" in describe_outcome(results, results, tmp_path)) == bool(videos)
