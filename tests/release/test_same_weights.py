"""Today's code trains the same weights as release 0.1.0, bit for bit. `train_cases.py` has the settings."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.release.support import (
    OPTIMIZER_FOLDERS,
    RELEASE,
    ROOT,
    extract_commit,
    has_commit,
    read_json,
    run_with_code,
    without_measurements,
)
from tests.release.train_cases import CASES
from vla_rl import api
from vla_rl.checkpoint.state import read_state
from vla_rl.display import Silent

pytestmark = pytest.mark.slow


class Runs(NamedTuple):
    """The two folders that hold a run for each case."""

    released: Path
    today: Path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    if not has_commit(RELEASE):
        pytest.skip(
            f"the git history lacks the released commit {RELEASE}; a shallow clone needs `git fetch --unshallow`"
        )
    folder = tmp_path_factory.mktemp("same_weights")
    release = extract_commit(RELEASE, folder / "release")
    runs = Runs(released=folder / "released", today=folder / "today")
    for code, working_folder in [(release, runs.released), (ROOT, runs.today)]:
        working_folder.mkdir()
        run_with_code(code, "train_cases", release, folder / "checkpoints", cwd=working_folder)
    return runs


def read_tensors(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def assert_identical(actual, expected):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_optimizer_states_are_identical(runs, case):
    released = runs.released / case / "latest"
    today = runs.today / case / "latest"
    for folder in OPTIMIZER_FOLDERS:
        assert (today / folder).exists() == (released / folder).exists()
        if (released / folder).exists():
            state = read_state(released / folder)
            assert_identical(read_state(today / folder), state)
            # Every lora_B starts at zero.
            assert any(tensor.any() for key, tensor in state.items() if key.startswith("weight/") and "lora_B" in key)


@pytest.mark.parametrize("case", CASES)
def test_the_adapters_and_merged_models_are_identical_and_have_moved(runs, case):
    released = runs.released / case
    today = runs.today / case
    for folder in ("latest/adapter", "latest/merged"):
        assert_identical(read_tensors(today / folder), read_tensors(released / folder))

    base = yaml.safe_load((released / "config.yaml").read_text())["policy"].get("path", f"{case}/base")
    before = read_tensors(runs.released / base)
    after = read_tensors(today / "latest/merged")
    assert sum(not torch.equal(after[name], tensor) for name, tensor in before.items()) >= 5


@pytest.mark.parametrize("case", CASES)
def test_the_metrics_and_evaluations_are_identical(runs, case):
    released = runs.released / case
    today = runs.today / case
    for actual, expected in zip(api.metrics(today), api.metrics(released), strict=True):
        assert actual.keys() >= expected.keys()
        for key in without_measurements(expected).keys() - {"format"}:
            assert actual[key] == expected[key], key

    actual_records = read_json(today / "eval/after/results.json")["records"]
    expected_records = read_json(released / "eval/after/results.json")["records"]
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual.items() >= expected.items()


def test_the_cases_use_what_they_are_named_for(runs):
    assert any(metrics["episodes"] > 16 for metrics in api.metrics(runs.today / "grpo_refills"))
    assert api.metrics(runs.today / "ppo_critic_kl_replay")[-1]["reference_kl"] > 0
    assert (runs.today / "ppo_critic_kl_replay/latest/critic").is_dir()
    assert (runs.today / "prime/latest/prime").is_dir()
    assert (runs.today / "pi05_flow_noise_bfloat16/latest/adapter/exploration.safetensors").is_file()


@pytest.mark.parametrize("case", ["pi0_flow_sde", "pi05_flow_noise_bfloat16", "oft_tokens"])
def test_the_released_evaluation_of_a_large_family_is_recognised(runs, tmp_path, case):
    """These families have options of their own, and their checkpoints are too large to store as fixtures."""
    run = runs.released / case
    evaluation = shutil.copytree(run / "eval/after", tmp_path / "evaluation")
    written_at = (evaluation / "episodes.jsonl").stat().st_mtime_ns

    results = api.evaluate(run / "latest/merged", evaluation, recipe=run / "config.yaml", display=Silent())

    assert results["records"] == read_json(run / "eval/after/results.json")["records"]
    assert (evaluation / "episodes.jsonl").stat().st_mtime_ns == written_at
