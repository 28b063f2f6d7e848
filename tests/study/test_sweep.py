"""`vla-rl sweep`."""

import csv
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import read_json
from tests.support.cluster import loopback_cluster
from tests.support.training import saved_state
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.sweep.plan import plan_runs
from vla_rl.sweep.runner import gpus_of_slot
from vla_rl.sweep.sharing import SharedStages

RECIPE = """
run: {iterations: 2, save_every: 1, threads: 1, patience: null}
env: {suite: "gym:reach.py:Reach", workers: 1, max_steps: 12}
compact: {cameras: [scene], image_size: 32}
demos: {episodes: 4}
sft: {steps: 20}
reward: {function: "rewards.py:distance"}
rollout: {episodes: 4}
algo: {critic_warmup: 0}
log: {tensorboard: false}
eval: {episodes: 4, videos: 0}
"""
REWARDS = """
import os

def distance(rollout):
    return float(rollout.actions.sum())

def crashing(rollout):
    if not os.path.exists("mended"):
        os.abort()
    return distance(rollout)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parents[2] / "examples/reach.py", tmp_path)
    Path("recipe.yaml").write_text(RECIPE)
    Path("rewards.py").write_text(REWARDS)


def summary():
    with Path("out/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_names_follow_the_values_and_stay_inside_the_folder():
    over = {"learner.lr": ["1e-3", 0.01], "demos.instruction": ["../a b", "../a/b"], "run.seed": [0, 1]}
    runs = plan_runs("quickstart", ["run.remote=s3://bucket/sweep/"], over, Path("out"))
    assert [run.config.run.seed for run in runs] == [0] * 4 + [1] * 4
    assert len({run.name for run in runs}) == 8
    assert {run.folder.parent for run in runs} == {Path("out/runs")}
    assert runs[0].name.startswith("demos.instruction=.._a_b,learner.lr=0.001,run.seed=0-")
    assert runs[0].config.run.remote == f"s3://bucket/sweep/{runs[0].name}"


@pytest.mark.parametrize(
    ("key", "values", "fixed", "shared"),
    [
        ("learner.lr", [0.1, 0.2], {}, ["demos", "base", "eval/before"]),
        ("algo.name", ["ppo", "grpo"], {"algo.group_size": 2}, ["demos", "base", "eval/before"]),
        ("lora.rank", [4, 8], {}, ["demos", "base", "eval/before"]),
        ("eval.episodes", [1, 2], {}, ["demos", "base"]),
        ("sft.steps", [1, 2], {}, ["demos"]),
        ("learner.weight_decay", [0, 0.1], {}, ["demos"]),
        ("env.perturb.light", [0, 0.1], {}, []),
        ("demos.episodes", [1, 2], {}, []),
        ("run.seed", [0, 1], {}, []),
        ("run.seed", [0, 1], {"policy.path": "model"}, ["eval/before"]),
        ("env.host", ["a", "b"], {"policy.path": "model"}, []),
        ("policy.path", ["a", "b"], {}, []),
        ("policy.path", ["a", "b"], {"policy.family": "vlm"}, []),
        ("lora.rank", [4, 8], {"policy.path": "bare", "policy.family": "vlm"}, ["demos"]),
    ],
)
def test_a_stage_is_shared_if_nothing_that_it_reads_differs(key, values, fixed, shared):
    first, second = plan_runs("recipe.yaml", fixed, {key: values}, Path("out"))
    stages = SharedStages([first, second])
    assert [stage for stage in stages._missing_stages(second) if stages._have_same(second, first, stage)] == shared
    assert stages.must_wait(second, running=[first]) == bool(shared)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over run.seed", "should look like"),
        ("--over run.sed=0,1", "Did you mean 'seed'"),
        ("--over run.seed=0,", "none of them empty"),
        ("--over run.seed=0,-1", "run.seed is '-1'"),
        ("--over learner.lr=1e-3,0.001", "the same settings"),
        ("--over run.seed=0 --over run.seed=1", "twice"),
        ("run.seed=2 --over run.seed=0,1", "both set and varied"),
        ("--over run.dir=a,b", "its own run.dir"),
        ("--over run.seed=0 --parallel 0", "--parallel is 0"),
        (" ".join(f"--over {key}=1,2,3,4,5,6" for key in ("run.seed", "lora.rank", "a.b", "c.d")), "1,296 runs"),
    ],
)
def test_bad_input_starts_no_run(cli, arguments, message):
    assert message in cli("sweep", "recipe.yaml", *arguments.split(), "--out", "out", status=2)
    assert not Path("out").exists()


def test_runs_that_go_at_once_get_their_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [gpus_of_slot(slot, 2) for slot in range(2)] == [["4", "5"], ["6", "7"]]
    assert [gpus_of_slot(slot, 5) for slot in (3, 4)] == [["7"], ["4"]]


@pytest.mark.slow
def test_it_shares_stages_goes_on_past_a_crash_and_resumes(cli):
    command = [
        "sweep",
        "recipe.yaml",
        "--out",
        "out",
        "--over",
        "reward.function=rewards.py:crashing,rewards.py:distance",
    ]
    printed = cli(*command, "--over", "run.seed=0", status=1)
    assert "1 of 2 runs failed" in printed
    assert "ended by a signal" in printed
    assert "ended by a signal" in Path("out/report.html").read_text()
    assert [row["seeds"] for row in summary()] == ["0", "1"]

    (shared,) = Path("out/runs").glob("*distance*")
    assert not (shared / "imitation").exists()
    cli("train", "recipe.yaml", run__dir="alone")
    torch.testing.assert_close(saved_state(shared), saved_state(Path("alone")), atol=0, rtol=0)
    assert (
        read_json(shared / "eval/before/results.json")["records"]
        == read_json("alone/eval/before/results.json")["records"]
    )

    Path("mended").touch()
    printed = cli(*command, "--over", "run.seed=0,1", "--parallel", 2)
    assert printed.count("Starting") == 3
    assert len(list(Path("out/runs").glob("*/imitation"))) == 2
    assert [row["seeds"] for row in summary()] == ["2", "2"]
    assert "other settings" in cli(*command, "--over", "run.seed=0,1", learner__lr=0.5, status=2)


@pytest.mark.slow
def test_a_killed_sweep_takes_its_run_along(cli):
    command = ["sweep", "recipe.yaml", "--over", "run.seed=0", "--out", "out"]
    run = Path("out/runs/run.seed=0")
    with subprocess.Popen([Path(sys.executable).with_name("vla-rl"), *command, "run.iterations=100000"]) as sweep:
        try:
            deadline = time.monotonic() + 300
            while not saved_iteration(run):
                assert sweep.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            children = psutil.Process(sweep.pid).children(recursive=True)
        finally:
            sweep.kill()
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    cli(*command, run__iterations=saved_iteration(run) + 1)
    assert "Resuming after iteration" in Path("out/logs/run.seed=0.log").read_text()


@pytest.mark.slow
def test_a_cluster_runs_as_many_at_once_as_fit(cli):
    with loopback_cluster({"num_cpus": 2}, {"num_cpus": 3}) as nodes:
        printed = cli(
            "sweep", "recipe.yaml", "--over", "run.seed=0,1,2", "--out", "out", cluster__address=nodes.address
        )
    events = [line.split()[0] for line in printed.splitlines() if line.startswith(("Starting", "Finished"))]
    assert events[:3] == ["Starting", "Starting", "Finished"]
    assert summary()[0]["seeds"] == "3"
    assert "of the cluster" in read_json("out/runs/run.seed=2/provenance.json")["setups"][0]["hardware"]["device"]
