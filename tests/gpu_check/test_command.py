"""The GPU check through its command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.process import ROOT
from benchmarks.gpu_check.recipes import single_gpu_recipes
from vla_rl.config.recipes import load_config

pytestmark = pytest.mark.slow


def run_check(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--seconds=3000", *arguments]  # the host may be busy
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return finished, (folder / "gpu-check.json").read_text()


def assert_measured(result):
    assert result["status"] == "passed"
    size = result["size"]
    assert size["share_of_rows"] == pytest.approx(size["measured"]["rows"] / size["whole"]["rows"], rel=1e-3)
    assert result["update_metrics"]["critic_warmup"] == 0
    assert result["update_metrics"]["optimizer_steps"] == size["epochs"] * size["measured"]["minibatches"]
    assert result["update_metrics"]["grad_norm"] > 0
    for phase in ("collect", "update"):
        seconds = result["seconds"][phase]
        flops = result["flops"][phase]
        whole_seconds = result["estimated_whole_iteration_seconds"][phase]
        assert whole_seconds == pytest.approx(seconds / size["share_of_rows"], rel=1e-3)
        assert flops["tflop_per_second"] == pytest.approx(flops["tflop"] / seconds, rel=1e-3)
        assert flops["share_of_peak"]["matmul"] > 0
        assert any("attention" in operation for operation in flops["tflop_by_operation"])
        assert result["memory_gib"][phase]["allocated"] > 0
        assert result["memory_gib"][phase]["estimate"] > 0


def test_the_toy_check_measures_every_single_gpu_recipe(tmp_path):
    finished, text = run_check(tmp_path, "--toy")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = json.loads(text)
    assert (report["status"], report["toy"]) == ("passed", True)
    assert report["machine"]["versions"]["torch"]
    assert report["tests"]["counts"]["skipped"] > 10
    assert report["renderer"]["ms_per_frame"] > 0
    assert list(report["recipes"]) == single_gpu_recipes()
    for name, result in report["recipes"].items():
        assert_measured(result)
        assert result["size"]["epochs"] == load_config(name).learner.epochs
        assert name in finished.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-check.json"]


def test_a_failed_recipe_fails_the_check_and_the_next_one_still_runs(tmp_path):
    offloaded = "policy: {family: pi0, dtype: bfloat16, flow_steps: 2}\nlearner: {offload: true, epochs: 1}"
    (tmp_path / "offloaded.yaml").write_text(offloaded)
    finished, text = run_check(tmp_path, "--toy", str(Path.home() / "absent.yaml"), "offloaded.yaml", "libero_pi05_ppo")
    assert finished.returncode == 1
    recipes = json.loads(text)["recipes"]
    assert "'<home>/absent.yaml' is neither a file nor a shipped recipe" in recipes["absent"]["message"]
    assert str(ROOT) not in text
    assert_measured(recipes["offloaded"])
    assert_measured(recipes["libero_pi05_ppo"])


def test_without_a_gpu_it_says_so(tmp_path):
    finished, text = run_check(tmp_path)
    assert finished.returncode == 1
    assert "There is no GPU" in finished.stdout
    assert "--toy" in json.loads(text)["machine"]["message"]
