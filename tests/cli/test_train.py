"""Whole runs, through the commands."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import read_json, words
from tests.support.training import reproducible_metrics
from vla_rl.checkpoint.metrics_file import read_metrics

TRAIN_VLA = Path(sys.executable).with_name("train-vla")


@pytest.fixture
def short(quickstart):
    """Settings for a few small iterations from the quickstart's imitation policy."""
    return {
        "policy__path": quickstart / "base",
        "rollout__episodes": 24,
        "run__save_every": 2,
        "run__threads": 1,  # in a child process too, because the count changes the rounding
        "eval__episodes": 2,
        "eval__videos": 0,
    }


def test_the_quickstart_learns_and_leaves_a_whole_run(quickstart):
    before, after = (read_json(quickstart / "eval" / name / "results.json") for name in ("before", "after"))
    assert after["success_rate"] > before["success_rate"] + 0.2
    metrics = read_metrics(quickstart)
    assert [line["iteration"] for line in metrics] == list(range(1, 17))
    assert max(line["first_ratio_error"] for line in metrics) < 1e-4
    for name in ("config.yaml", "report.html", "latest/adapter/adapter_config.json", "latest/merged/model.safetensors"):
        assert (quickstart / name).is_file()
    assert len(list(quickstart.glob("eval/*/videos/*.mp4"))) == 4


def test_a_moved_runs_adapter_scores_as_its_merged_model(quickstart, cli, tmp_path):
    trained_in = read_json(quickstart / "latest/adapter/adapter_config.json")["base_model_name_or_path"]
    assert not Path(trained_in).exists()  # the fixture moves the run after training it
    cli("eval", quickstart / "latest/adapter", "--out", tmp_path, eval__episodes=10, eval__videos=0)
    adapter_records = read_json(tmp_path / "results.json")["records"]
    merged_records = read_json(quickstart / "eval/after/results.json")["records"]
    assert adapter_records == [record for record in merged_records if record["init_state"] < 10]


@pytest.mark.parametrize("how", [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGTERM])
def test_the_same_command_resumes_to_the_same_weights(short, cli, tmp_path, how):
    settings = words(**short, run__iterations=7)
    cli("train", *settings, run__dir=tmp_path / "whole")
    with subprocess.Popen(
        [TRAIN_VLA, *settings, f"run.dir={tmp_path / 'cut'}"], stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("Iteration 3/"))
        process.send_signal(how)
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGTERM: 130}[how]
    assert "Resuming after iteration" in cli("train", *settings, run__dir=tmp_path / "cut")

    weights = [(tmp_path / name / "latest/merged/model.safetensors").read_bytes() for name in ("whole", "cut")]
    assert weights[0] == weights[1] != (short["policy__path"] / "model.safetensors").read_bytes()
    assert reproducible_metrics(tmp_path / "whole") == reproducible_metrics(tmp_path / "cut")


def test_a_finished_run_is_kept_extended_or_defended(short, cli, tmp_path):
    command = ("train", *words(**short, algo__name="grpo", run__dir=tmp_path / "run"))
    cli(*command, run__iterations=2)
    results = tmp_path / "run/eval/after/results.json"
    written_at = results.stat().st_mtime_ns
    first_weights = read_json(results)["suites"][0]["settings"]["weights"]
    assert "Iteration" not in cli(*command, run__iterations=2)
    assert results.stat().st_mtime_ns == written_at
    assert "Iteration 3/3" in cli(*command, run__iterations=3)
    assert read_json(results)["suites"][0]["settings"]["weights"] != first_weights

    assert "already done 3" in cli(*command, run__iterations=2, status=2)
    assert "run.seed was 0 and is now 1" in cli(*command, run__iterations=4, run__seed=1, status=2)
    other = shutil.copytree(tmp_path / "run/latest/merged", tmp_path / "other")
    recorded = (tmp_path / "run/config.yaml").read_text(), (tmp_path / "run/eval/before/results.json").read_text()
    assert "other base weights" in cli(*command, run__iterations=3, policy__path=other, status=2)
    assert recorded == (
        (tmp_path / "run/config.yaml").read_text(),
        (tmp_path / "run/eval/before/results.json").read_text(),
    )
    with FileLock(tmp_path / "run/.lock"):
        assert "Another process" in cli(*command, run__iterations=4, status=2)
    (other / "config.yaml").write_text("run: {seed: 0}")
    assert "holds files but no run" in cli(*command, run__dir=other, status=2)
    assert "latest/merged" in cli("eval", tmp_path / "run", "--out", tmp_path / "out", status=2)
    (tmp_path / "run/latest").unlink()  # as after a copy that drops links
    assert "Resuming after iteration 3" in cli("train", tmp_path / "run/config.yaml", run__iterations=4)
    assert len(read_metrics(tmp_path / "run")) == 4


def test_no_mixed_group_means_no_update_and_says_so(checkpoints, cli, tmp_path):
    settings = {
        "algo__name": "grpo",
        "rollout__episodes": 8,
        "env__max_steps": 2,
        "eval__episodes": 1,
        "eval__videos": 0,
    }
    printed = cli("train", policy__path=checkpoints / "compact", run__dir=tmp_path, run__iterations=1, **settings)
    assert "no update (no group had mixed outcomes)" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quikstart"], "Did you mean 'quickstart'"),
        (["env.tasks=[lift_red]"], "Did you mean 'lift_red_block'"),
        (["policy.path=/no/such"], "no folder /no/such"),
        (["policy.preset=pi0_libero"], "does not apply"),
        (["libero_smoke"], "Add policy.path="),
        (["libero_smoke", "policy.path={}/tokens", "env.suite=libero_goal"], "no action statistics for 'libero_goal'"),
        (["libero_smoke", "policy.path={}/tokens", "env.assets=/no/such"], "not LIBERO's asset folder"),
    ],
)
def test_bad_input_stops_before_anything_is_written(checkpoints, libero_assets, cli, tmp_path, arguments, message):
    assert message in cli(
        "train", *(word.format(checkpoints) for word in arguments), run__dir=tmp_path / "run", status=2
    )
    assert not list(tmp_path.iterdir())


def test_help_loads_nothing_heavy():
    code = "import sys, vla_rl.cli; print(sorted({'torch', 'numpy', 'pydantic', 'ray'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert "key=value" in subprocess.check_output([TRAIN_VLA, "--help"], text=True)


@pytest.mark.slow
def test_an_imported_environment_trains_from_nothing(cli, tmp_path):
    suite = f"gym:{Path(__file__).parents[2] / 'examples' / 'reach.py'}:Reach"
    settings = {
        "env__tasks": "all",
        "compact__cameras": "[scene]",
        "demos__episodes": 5,
        "sft__steps": 200,
        "eval__videos": 1,
    }
    cli("train", env__suite=suite, run__dir=tmp_path / "run", run__iterations=15, **settings)
    before, after = (read_json(tmp_path / "run/eval" / name / "results.json") for name in ("before", "after"))
    assert after["success_rate"] > before["success_rate"] + 0.1
    # Neither a checkpoint nor a results file can make a command import code.
    assert f"add env.suite={suite}" in cli("eval", tmp_path / "run/latest/merged", "--out", tmp_path / "out", status=2)
    assert "No videos" in cli(
        "compare", tmp_path / "run/eval/before", tmp_path / "run/eval/after", "--out", tmp_path / "out"
    )
