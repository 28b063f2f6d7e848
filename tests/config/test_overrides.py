"""An override that would have no effect, or not the one that was meant, is named."""

import pytest

from vla_rl.config.commands import _EXCEPTIONS, _READ_PREFIXES, _REPLACEMENTS
from vla_rl.config.recipes import flatten, load_config


@pytest.mark.parametrize(
    ("command", "override", "advice"),
    [
        ("eval missing --out out", "run.seed=1", "eval.seeds"),
        ("eval missing --out out", "policy.path=other", "its first argument"),
        ("eval missing --out out", "rollout.temperature=1.6", "eval.temperature"),
        ("compare a b --out out", "eval.episodes=3", ""),
        ("serve missing", "eval.temperature=1", ""),
        ("sft missing --out out", "learner.lr=1e-6", "sft.lr"),
        ("train-reward missing --out out", "algo.name=grpo", ""),
        ("collect env.suite=missing --out out", "rollout.episodes=3", "demos.episodes"),
    ],
)
def test_a_key_that_a_command_does_not_read_is_named(tmp_path, monkeypatch, cli, command, override, advice):
    monkeypatch.chdir(tmp_path)
    arguments = command.removesuffix(" --out out").split()
    out = ["--out", "out"] if command.endswith("out") else []
    key, _ = override.split("=")
    with pytest.warns(UserWarning, match=f"does not read {key}.*{advice}"):
        cli(*arguments, override, *out, status=2)


@pytest.mark.filterwarnings("error")
def test_a_recipe_may_hold_other_commands_keys():
    assert load_config("quickstart", ["eval.episodes=3", "env.workers=1"], command="eval").eval.episodes == 3


def test_the_commands_name_keys_that_exist():
    keys = flatten(load_config())
    for prefixes in (*_READ_PREFIXES.values(), *_REPLACEMENTS.values(), *_EXCEPTIONS.values()):
        assert [prefix for prefix in prefixes if not any(key.startswith(prefix) for key in keys)] == []


def test_an_empty_value_is_named():
    with pytest.warns(UserWarning, match="reward.function is given an empty value"):
        load_config(None, ["reward.function="])


def test_a_switch_where_a_number_belongs_is_named(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("algo:\n  kl_weight: on\n  entropy_bonus: off\nrun:\n  keep_best: on\n")

    with pytest.warns(UserWarning, match="algo.kl_weight takes a number") as caught:
        config = load_config(recipe)

    assert len(caught) == 1
    assert (config.algo.kl_weight, config.algo.entropy_bonus, config.run.keep_best) == (1, 0, True)


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("collect", ["policy.path=model"], "policy.path unless you set demos.source=policy"),
        ("collect", ["demos.source=policy", "demos.noise=1"], "demos.noise with demos.source=policy"),
        ("collect", ["demos.instruction=go"], "demos.instruction"),
        ("sft", ["env.tasks=[0]", "demos.episodes=2"], "demos.episodes.*env.tasks"),
        ("sft", ["policy.path=model", "compact.chunk=8"], "compact.chunk with policy.path"),
        ("sft", ["lora.rank=8"], "lora.rank without policy.path"),
        ("train", ["policy.path=model", "sft.steps=8"], "sft.steps with policy.path"),
        ("compare", ["env.tasks=[0]"], "env.tasks"),
    ],
)
def test_an_unread_key_of_a_section_that_is_read_is_named(command, overrides, message):
    with pytest.warns(UserWarning, match=f"does not read .*{message}"):
        load_config(None, overrides, command)
