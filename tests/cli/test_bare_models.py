"""The commands, from a model that cannot act yet."""

import numpy as np
import pytest

from tests.support import read_json
from vla_rl import load_policy
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.schema import Demos
from vla_rl.data.dataset import Dataset

SHORT_RUN = {
    "env__tasks": "lift_red_block", "env__workers": 1, "env__max_steps": 24, "demos__episodes": 1, "sft__steps": 3,
    "sft__batch_size": 4, "algo__critic_warmup": 0, "rollout__episodes": 2, "rollout__batch_size": 2,
    "learner__epochs": 1, "learner__reuse_vision": True, "eval__episodes": 1, "eval__videos": 1,
}  # fmt: skip
KEYPOINTS = {"policy__readout": "keypoints", "policy__vision_layers": 1, "policy__cameras": "wrist"}
MODELS = [
    pytest.param("smolvlm", {"policy__family": "vlm"} | KEYPOINTS, id="keypoints"),
    pytest.param("llama", {"policy__family": "vlm", "policy__head": "flow"}, id="no cameras"),
    pytest.param("moe", {"policy__family": "vlm", "policy__image_size": 32}, id="experts"),
    pytest.param("smolvlm", {"policy__family": "smolvla", "policy__horizon": 4}, id="smolvla"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "keys"), MODELS)
@pytest.mark.filterwarnings("error:.*does not read")
def test_a_run_imitates_the_expert_first_and_resumes(cli, checkpoints, tmp_path, model, keys):
    settings = SHORT_RUN | keys | {"policy__path": checkpoints / "bare" / model, "run__dir": tmp_path}
    assert "Imitating 1 demonstrations" in cli("train", run__iterations=1, **settings)
    assert "Imitating" not in cli("train", run__iterations=2, **settings)
    assert [line["first_ratio_error"] < 1e-3 < line["grad_norm"] for line in read_metrics(tmp_path)] == [True, True]
    assert read_json(tmp_path / "eval/after/results.json")["videos"]
    assert not (tmp_path / "base/stages").exists()
    assert load_policy(tmp_path / "latest/merged").family == keys["policy__family"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "keys"), MODELS)
def test_the_doctor_tries_a_random_head(cli, checkpoints, tmp_path, model, keys):
    settings = SHORT_RUN | keys | {"policy__path": checkpoints / "bare" / model, "run__dir": tmp_path / "run"}
    printed = cli("doctor", **settings)
    assert "A random head stands in" in printed
    assert "a rank to update" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"policy__head": "tokens"},
        {"policy__head": "regression"},
        {"policy__head": "flow"},
        {"policy__family": "smolvla"},
    ],
    ids=["tokens", "regression", "flow", "smolvla"],
)
def test_imitation_learns_the_demonstrated_actions(cli, checkpoints, tmp_path, keys):
    cli("collect", "quickstart", "--out", tmp_path / "demos", demos__episodes=1, demos__image_size=32)
    settings = {"policy__family": "vlm", "policy__chunk": 4, "policy__path": checkpoints / "bare/smolvlm"} | keys
    frozen = {"tune__vision": "frozen", "tune__language": "frozen", "learner__reuse_vision": True}
    if "policy__family" in keys:
        settings["policy__horizon"] = 4
    cli(
        "sft",
        tmp_path / "demos",
        "quickstart",
        "--out",
        tmp_path / "out",
        sft__steps=400,
        sft__lr=4e-3,
        **settings | frozen,
    )

    policy = load_policy(tmp_path / "out/merged")
    dataset = Dataset.open(tmp_path / "demos", policy.view.cameras, Demos())
    episode = dataset.episodes[0]
    frames = dataset.frames(episode)
    noise = np.zeros((4, getattr(policy, "width", 0)))
    predicted = []
    for step in range(episode.steps):
        images = {camera: frames[camera][step] for camera in frames}
        predicted.append(policy.predict(images, episode.instruction, episode.states[step], noise)[0])
    error_of_the_mean = np.abs(episode.labels - episode.labels.mean(0)).mean()
    assert np.abs(np.array(predicted) - episode.labels).mean() < error_of_the_mean / 3


def test_a_suite_without_an_expert_is_refused(cli, checkpoints, tmp_path):
    settings = {"policy__path": checkpoints / "bare/llama", "policy__family": "vlm", "run__dir": tmp_path / "run"}
    printed = cli("train", env__suite="gym:Pendulum-v1", env__tasks="all", status=2, **settings)
    assert "`vla-rl sft` first" in printed
