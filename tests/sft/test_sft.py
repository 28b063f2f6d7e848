"""`vla-rl sft`: resuming, validation, logs and several datasets."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import read_json
from vla_rl import UserError, api, load_policy
from vla_rl.config.schema import Demos, Learner
from vla_rl.data.combining import choose_held_out
from vla_rl.data.dataset import Dataset
from vla_rl.display import Silent
from vla_rl.learner.supervised.imitation import Imitation
from vla_rl.learner.supervised.inputs import InputBuilder
from vla_rl.learner.supervised.task import Example
from vla_rl.policies.agent import Agent
from vla_rl.runtime.ranks import Ranks

SHORT = {
    "sft.steps": 6,
    "sft.batch_size": 4,
    "sft.save_every": 2,
    "sft.log_every": 1,
    "sft.validate_every": 3,
    "sft.validation_share": 0.15,
    "run.device": "cpu",
}


class StopAt(Silent):
    def __init__(self, step):
        self.step = step

    def progress(self, label, done, total):
        if label == "Imitating" and done == self.step:
            raise KeyboardInterrupt


def weights(model):
    return {name: tensor for path in model.glob("*.safetensors") for name, tensor in load_file(path).items()}


def logged(out):
    return [{key: line[key] for key in line if key != "update_seconds"} for line in api.metrics(out)]


def open_demos(path):
    return Dataset.open(path, ("scene", "wrist"), Demos())


@pytest.mark.parametrize(
    ("base", "more"),
    [
        (None, {"policy.head": "flow"}),
        pytest.param("pi0", {"policy.preset": "pi0_libero", "sft.statistics": "dataset"}, marks=pytest.mark.slow),
        pytest.param("compact-flow", {"learner.ranks": 2, "learner.micro_batch": 7}, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_job_ends_as_an_unbroken_one(quickstart, checkpoints, tmp_path, base, more):
    demos, out = quickstart / "demos", tmp_path / "stopped"
    settings = SHORT | more | ({"policy.path": checkpoints / base} if base else {})
    if "learner.ranks" in more:  # the ranks run ahead of the display, so this job must last
        settings |= {"sft.steps": 60, "sft.validate_every": 30}
    unbroken = api.sft(demos, tmp_path / "unbroken", settings | {"sft.validate_every": 100}, display=Silent())
    with pytest.raises(KeyboardInterrupt):
        api.sft(demos, out, settings, display=StopAt(3))
    with pytest.raises(UserError, match=r"sft\.lr was 0\.002 and is now 0\.1"):
        api.sft(demos, out, settings | {"sft.lr": 0.1}, display=Silent())

    model = api.sft(demos, out, settings, display=StopAt(0))
    torch.testing.assert_close(weights(model), weights(unbroken), atol=0, rtol=0)
    assert [line["iteration"] for line in logged(out)] == list(range(1, settings["sft.steps"] + 1))
    assert logged(out)[-1] == logged(tmp_path / "unbroken")[-1]
    assert not (out / "checkpoints").exists()
    assert api.sft(demos, out, settings, display=StopAt(settings["sft.steps"])) == model


def test_the_validation_loss_is_that_of_episodes_that_were_never_trained_on(quickstart, tmp_path, monkeypatch):
    trained_on = set()
    sample = Imitation.sample

    def noting_sample(self, window, count, rng):
        trained_on.update(loaded.episode.name for loaded in window)
        return sample(self, window, count, rng)

    monkeypatch.setattr(Imitation, "sample", noting_sample)
    model = api.sft(quickstart / "demos", tmp_path / "out", SHORT, display=Silent())

    dataset = open_demos(quickstart / "demos")
    (window,) = dataset.windows(1, None)
    window = [loaded for loaded in window if loaded.episode.name not in trained_on]
    assert len({loaded.episode.instruction for loaded in window}) == len(window) == 3
    agent = Agent(load_policy(model))
    examples = [Example(index, step) for index, loaded in enumerate(window) for step in range(loaded.episode.steps)]
    losses = Imitation(agent, InputBuilder(agent, dataset, Learner(), Ranks())).losses(window, examples)
    assert api.metrics(model)[-1]["validation/loss"] == pytest.approx(losses.mean().item(), rel=1e-5)

    events = EventAccumulator(str(model / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/loss")] == [3, 6]
    assert "Validation loss" in (model / "report.html").read_text()


def test_several_datasets_are_imitated_as_one(quickstart, cli, tmp_path):
    files = sorted((quickstart / "demos").glob("*.hdf5"))
    parts = [shutil.copy(path, tmp_path) for path in files]
    cli("sft", *parts, "quickstart", "--out", tmp_path / "parts", sft__steps=2)
    cli("sft", quickstart / "demos", "quickstart", "--out", tmp_path / "whole", sft__steps=2)
    assert read_json(tmp_path / "parts/dataset.json")["episodes"] == 21
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert "overlap" in cli("sft", parts[0], parts[0], "--out", tmp_path / "twice", status=2)


@pytest.mark.slow
def test_the_two_formats_are_joined(quickstart, cli, tmp_path):
    cli("collect", "quickstart", "--out", tmp_path / "lerobot", demos__episodes=1, demos__format="lerobot")
    cli("sft", quickstart / "demos", tmp_path / "lerobot", "--out", tmp_path / "out", sft__steps=2)
    actions = np.concatenate([open_demos(path).all_actions() for path in (quickstart / "demos", tmp_path / "lerobot")])
    assert read_json(tmp_path / "out/dataset.json")["action"]["mean"] == pytest.approx(actions.mean(0), abs=1e-5)


def test_a_job_that_failed_before_its_first_checkpoint_may_change_its_settings(quickstart, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        api.sft(quickstart / "demos", tmp_path, SHORT, display=StopAt(1))
    assert len(api.metrics(tmp_path)) == 1
    api.sft(quickstart / "demos", tmp_path, SHORT | {"sft.steps": 2}, display=Silent())
    assert len(api.metrics(tmp_path)) == 2


def test_every_instruction_keeps_an_episode_to_train_on(quickstart):
    episodes = open_demos(quickstart / "demos").episodes[:8]  # seven of one task, and one of the next
    held_out = choose_held_out(episodes, share=0.75, seed=0)
    assert len(held_out) == 6
    assert len({episode.instruction for episode in episodes if episode.name not in held_out}) == 2
    with pytest.raises(UserError, match="One demonstration"):
        choose_held_out(episodes[:1], share=0.1, seed=0)


def test_a_runs_imitation_leaves_its_logs_out_of_its_models(quickstart):
    assert api.metrics(quickstart / "imitation")[-1]["iteration"] == 500
    for model in ("base", "latest/merged"):
        assert {path.name for path in (quickstart / model).iterdir()} == {
            "config.json",
            "model.safetensors",
            "vla_rl.json",
            "dataset.json",
            "preview.png",
        }
