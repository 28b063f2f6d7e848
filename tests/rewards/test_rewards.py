from pathlib import Path

import pytest
import torch

from tests.support import read_json, words
from tests.support.training import quiz_config, run_quiz
from vla_rl import UserError
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.checkpoint.state import read_state
from vla_rl.plugins import load_plugin
from vla_rl.policies.lora.adapter import Adapter

FUNCTIONS = Path(__file__).with_name("functions.py")
PRIME = {"algo__name": "prime", "env__max_steps": 3, "prime__beta": 1}


@pytest.fixture
def train(checkpoints, tmp_path):
    """Return a function that trains or resumes a named run, and returns its metrics."""

    def run(name="run", kind="compact", **settings):
        run_quiz(quiz_config(checkpoints, kind, **settings), tmp_path / name)
        return read_metrics(tmp_path / name)

    return run


@pytest.mark.parametrize("home", [FUNCTIONS, "tests.rewards.functions"])
def test_rewards_add_up_by_weight_and_extras_are_logged(train, home):
    settings = {"reward__arguments__amount": "-1e-1", "reward__arguments__label": "007", "env__max_steps": 4}
    line, _ = train(reward__function=f"{home}:each_chunk", reward__success=2, reward__function_weight=3, **settings)
    won = line["success_rate"]  # a success takes one step, and a failure two chunks of two
    assert line["reward/function"] == pytest.approx(-0.1 * (2 - won))
    assert line["reward/function/steps"] == pytest.approx(4 - 3 * won)
    assert line["reward"] == pytest.approx(2 * won + 3 * line["reward/function"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"(?s)on an episode of left .*functions\.py.*rollout\.actions\[99\].*IndexError"),
        ("exits", r"(?s)functions\.py:exits, on an episode.*SystemExit: 0"),
        ("nan", "returned nan. It should return a finite number"),
        ("misshapen", "one for each of the 1 chunks"),
        ("each_chunk", "missing a required argument: 'amount'"),
        ("constnt", "Did you mean 'constant'"),
    ],
)
def test_a_bad_function_gets_a_clear_error(train, name, message):
    with pytest.raises(UserError, match=message):
        train(reward__function=f"{FUNCTIONS}:{name}")


def test_a_function_may_return_tensors_that_need_a_gradient(train):
    (line,) = train(reward__function=f"{FUNCTIONS}:from_a_network", run__iterations=1)
    assert (line["reward/function"], line["reward/function/score"]) == (0.75, 0.5)


def test_a_scored_episode_is_not_bootstrapped_as_well(train):
    settings = {"reward__success": 0, "algo__gamma": 1, "algo__value_clip": 10, "learner__value_lr": 3e-3}
    lines = train(reward__function=f"{FUNCTIONS}:constant", run__iterations=20, algo__critic_warmup=20, **settings)
    assert lines[-1]["value_mean"] == pytest.approx(0.3, abs=0.1)


def test_an_edited_function_is_imported_anew(tmp_path):
    for value in (1, 22):
        (tmp_path / "mine.py").write_text(f"def reward():\n    return {value}\n")
        assert load_plugin(f"{tmp_path}/mine.py:reward", "reward.function")() == value


def test_a_run_without_a_signal_stops_saves_and_says_what_to_check(train, tmp_path):
    settings = {"algo__name": "grpo", "reward__success": 0, "reward__function": f"{FUNCTIONS}:constant"}
    with pytest.raises(UserError, match=r"nothing to learn from for 3 iterations\. The rewards do not tell"):
        train(run__iterations=6, run__patience=3, **settings)
    assert saved_iteration(tmp_path / "run") == 3
    assert len(train(run__iterations=6, run__patience="null", **settings)) == 6


def test_ppo_that_never_succeeds_stops_too(checkpoints, cli, tmp_path):
    settings = words(rollout__episodes=4, env__max_steps=2, eval__episodes=1, eval__videos=0, run__dir=tmp_path)
    assert "hardly ever succeeds" in cli("train", *settings, policy__path=checkpoints / "compact", status=2)


@pytest.mark.parametrize("loss", ["ce", "dpo"])
def test_primes_adapter_learns_to_tell_successes_from_failures(train, tmp_path, loss):
    lines = train(run__iterations=15, rollout__episodes=96, prime__loss=loss, prime__lr=1e-2, learner__lr=1e-6, **PRIME)
    assert lines[0]["prime_loss"] == pytest.approx(0.6931, abs=1e-4)
    assert lines[-1]["prime_accuracy"] > 0.8
    own, second = (read_state(tmp_path / "run/latest" / part) for part in ("state", "prime"))
    assert {key.replace(".prime.", ".default.") for key in second} == set(own)  # adapters, and no second model
    assert not any("prime" in key for key in Adapter(tmp_path / "run/latest/adapter").weights.specs)


def test_when_prime_learns_decides_what_it_rewards(train, tmp_path):
    def weights(name, part="state", **settings):
        train(name, run__iterations=1, **PRIME | settings)
        state = read_state(tmp_path / name / "latest" / part)
        keys = sorted(key for key in state if key.startswith("weight/") and "lora_B" in key)
        return torch.cat([state[key].flatten() for key in keys])

    # Until it has learnt, it equals its reference and rewards nothing.
    without = weights("without", prime__weight=0)
    assert torch.equal(weights("after", prime__update="after"), without)
    before = weights("before", prime__update="before")
    assert not torch.equal(before, without)
    assert not torch.equal(weights("whole", prime__update="before", prime__granularity="whole"), before)
    assert weights("after", "prime").any()
    assert not weights("never", "prime", prime__update="never", prime__reference="old").any()
    assert torch.equal(weights("never", prime__update="never", prime__reference="old"), without)


def test_prime_resumes_to_the_same_weights(train, tmp_path):
    settings = PRIME | {"kind": "oft-tokens", "learner__activation_checkpointing": True}
    train("cut", run__iterations=1, **settings)
    for name in ("cut", "whole"):
        train(name, run__iterations=3, **settings)
    for part in ("state", "prime"):
        torch.testing.assert_close(
            *(read_state(tmp_path / n / "latest" / part) for n in ("cut", "whole")), atol=0, rtol=0
        )


@pytest.mark.slow
def test_a_reward_model_learns_from_rollouts_and_scores_training(quickstart, checkpoints, cli, tmp_path):
    start, rollouts, model = f"policy.path={quickstart / 'base'}", tmp_path / "rollouts", tmp_path / "model"
    assert "needs some of each" in cli("train-reward", quickstart / "demos", start, "--out", model, status=2)
    cli(
        "collect", "quickstart", start, "--out", rollouts, demos__source="policy", demos__keep="all", demos__episodes=50
    )
    cli("train-reward", rollouts, "quickstart", start, "--out", model, sft__steps=200, sft__lr=5e-3)
    assert read_json(model / "reward_model.json")["validation"]["accuracy"] > 0.7

    settings = words(reward__model=model, reward__success=0, run__iterations=1, eval__episodes=1, eval__videos=0)
    cli("train", start, *settings, run__dir=tmp_path / "run")
    (line,) = read_metrics(tmp_path / "run")
    assert line["reward"] == pytest.approx(line["reward/model"])
    assert line["reward"] == pytest.approx(line["success_rate"], abs=0.2)
    other = {"policy__path": checkpoints / "compact", "run__dir": tmp_path / "other"}
    assert "reads other images" in cli("train", *settings, status=2, **other)
