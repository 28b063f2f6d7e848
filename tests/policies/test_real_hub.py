"""The real hub, and really pretrained weights. The other tests are offline, so commands run in new processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import read_json, reference, words
from tests.support.training import graded_reward, quiz_config, run_quiz
from vla_rl import load_policy
from vla_rl.checkpoint.metrics_file import read_metrics

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FIND = "import sys; from vla_rl.policies.loading import Checkpoint; print(Checkpoint.find(sys.argv[1]).folder)"
VLA_RL = Path(sys.executable).with_name("vla-rl")
SHORT_RUN = {
    "env__tasks": "lift_red_block", "env__workers": 1, "env__max_steps": 24, "demos__episodes": 1, "sft__steps": 3,
    "sft__batch_size": 4, "run__iterations": 1, "algo__critic_warmup": 0, "rollout__episodes": 2,
    "rollout__batch_size": 2, "learner__epochs": 1, "eval__episodes": 1, "eval__videos": 0,
}  # fmt: skip


def environment(cache, offline=False):
    return os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_XET": "1"}


def run(cache, *command, offline=False, cwd=None):
    command = [str(word) for word in command]
    return subprocess.run(command, env=environment(cache, offline), capture_output=True, text=True, cwd=cwd)


def find(cache, name, offline=False):
    return run(cache, sys.executable, "-c", FIND, name, offline=offline)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A cache, and what offline use said after its first download was killed within the weights. A second finished."""
    cache = tmp_path_factory.mktemp("hub")
    with subprocess.Popen([sys.executable, "-c", FIND, MODEL], env=environment(cache)) as download:
        while not any(path.stat().st_size > 2**24 for path in cache.rglob("*.incomplete") if path.exists()):
            if download.poll() is not None:
                assert download.returncode, "the download ended before it could be interrupted"
                pytest.skip("the hub cannot be reached")
            time.sleep(0.02)
        download.kill()
    offline = find(cache, MODEL, offline=True)
    succeeded(find(cache, MODEL))
    return cache, offline


@pytest.fixture
def cache(interrupted):
    return interrupted[0]


def test_an_interrupted_download_is_not_taken_for_the_model(interrupted):
    _, offline = interrupted
    assert "UserError" in offline.stderr
    assert "model.safetensors" in offline.stderr


def test_revisions_and_offline_use(cache):
    folder = succeeded(find(cache, MODEL, offline=True))
    commit = Path(folder).name
    assert succeeded(find(cache, f"{MODEL}@{commit}")) == folder
    assert succeeded(find(cache, f"{MODEL}@main", offline=True)) == folder
    assert "UserError" in find(cache, f"{MODEL}@no-such-branch").stderr


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(cache, tmp_path):
    name = "google-t5/t5-small"
    result = run(cache, VLA_RL, "train", "pretrained_cpu", *words(policy__path=name, run__dir=tmp_path))
    assert (result.returncode, "'t5'" in result.stderr) == (2, True)
    assert [path.name for path in cache.glob("*t5-small/snapshots/*/*")] == ["config.json"]


def test_pretrained_cpu_cut_short_and_offline(cache, tmp_path):
    succeeded(run(cache, VLA_RL, "train", "pretrained_cpu", *words(run__dir=tmp_path, **SHORT_RUN), offline=True))
    (metrics,) = read_metrics(tmp_path)
    assert metrics["first_ratio_error"] < 1e-3 < metrics["grad_norm"]


def test_the_doctor_tries_pretrained_cpu(cache, tmp_path):
    printed = succeeded(run(cache, VLA_RL, "doctor", "pretrained_cpu", *words(run__dir=tmp_path, **SHORT_RUN)))
    assert "a rank to update" in printed


def assert_lerobot_agrees(cache, merged, tmp_path):
    policy = load_policy(merged)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(2, 90, 120, 3), dtype=np.uint8)
    state = policy.raw_state_normalizer.unnormalize(rng.standard_normal(policy.state_size))
    noise = rng.standard_normal((policy.horizon, policy.width))
    instruction = "pick up the 12 red blocks"
    np.savez(tmp_path / "case.npz", images=images, state=state, noise=noise, instruction=instruction)

    script = Path(__file__).parents[1] / "support/run_lerobot.py"
    arguments = [script, merged, tmp_path / "case.npz", tmp_path / "actions.npy"]
    succeeded(run(cache, os.environ["LEROBOT_PYTHON"], *arguments, cwd=merged))  # its VLM's path may be relative
    ours = policy.predict(list(images), instruction, state, noise)
    np.testing.assert_allclose(ours, np.load(tmp_path / "actions.npy"), atol=1e-4)


needs_lerobot = pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="LEROBOT_PYTHON names no Python with it")


@needs_lerobot
def test_lerobot_loads_the_merge_of_its_own_checkpoint(checkpoints, tmp_path):
    config = quiz_config(checkpoints, "smolvla", policy__path=reference("smolvla"), policy__flow_steps=10)
    run_quiz(config, tmp_path / "run", graded_reward)
    assert_lerobot_agrees(tmp_path / "cache", tmp_path / "run/latest/merged", tmp_path)


@needs_lerobot
def test_lerobot_loads_a_smolvla_that_was_trained_from_the_bare_vlm(cache, tmp_path):
    new = {"policy__path": MODEL, "policy__family": "smolvla", "policy__language_layers": 4, "policy__image_size": 128}
    succeeded(run(cache, VLA_RL, "train", *words(run__dir=tmp_path / "run", learner__lr=1e-4, **new | SHORT_RUN)))
    merged = tmp_path / "run/latest/merged"
    assert read_json(merged / "config.json")["vlm_model_name"] == MODEL
    assert_lerobot_agrees(cache, merged, tmp_path)
