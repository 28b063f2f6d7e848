"""Training adapters on a quantised base."""

from functools import partial
from statistics import fmean

import numpy as np
import pytest
import torch
from torch import nn

from tests.learner.test_learning import BY_KIND, GOAL, MIN_GAIN, SETTINGS, train_until_learned
from tests.support import read_json, tiny, words
from tests.support.quiz import QuizSuite
from tests.support.training import (
    GRPO,
    Collected,
    assert_one_ranks_gradient,
    assert_same_gradient,
    graded_reward,
    open_cluster,
    predictions,
    quiz_config,
    quiz_spec,
    run_quiz,
    run_quizzes,
    saved_state,
    without_actors,
)
from vla_rl import UserError, load_policy
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.evaluation.differences import describe_differences
from vla_rl.learner.sharding import ParallelModel
from vla_rl.model_files.card import read_card
from vla_rl.policies.base import set_parameter
from vla_rl.policies.lora.adapter import Adapter
from vla_rl.policies.quantized_linear import QuantizedLinear

pytestmark = pytest.mark.slow

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NF4 = {"policy__quantization": "nf4"}
INT8 = {"policy__quantization": "int8"}
RECOMPUTE = {"learner__activation_checkpointing": True}
KL_AND_PRIME = GRPO | {"algo__name": "prime", "algo__kl_weight": 0.1}
CASES = [
    pytest.param("openvla", INT8, id="openvla"),
    pytest.param("oft-tokens", NF4 | KL_AND_PRIME | RECOMPUTE, id="kl-prime"),
    pytest.param("oft-film", NF4 | {"critic__separate": True}, id="critic"),
    pytest.param("pi0", INT8 | {"tune__head": "full", "tune__vision": "frozen"}, id="full-expert"),
    pytest.param("pi05", NF4 | RECOMPUTE, id="pi05"),
]


def quantized_layers(module):
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, QuantizedLinear)}


def dequantize(agent):
    """Put plain layers with the dequantised weights in place of the quantised ones."""
    for name, layer in quantized_layers(agent).items():
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        set_parameter(plain, "weight", layer.weight, trainable=False)
        plain.bias = layer.bias
        agent.set_submodule(name, plain)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_the_ratio_starts_at_one(checkpoints, tmp_path, kind, settings, device):
    run = Collected(quiz_config(checkpoints, kind, run__device=device, **settings), tmp_path)
    assert all(quantized_layers(network) for network in run.agent.networks())
    first = run.update(1)
    assert "acting_ratio_error" not in first  # so the ratio is against acting's own log-probabilities
    assert first["first_ratio_error"] < 1e-3
    assert run.update(2)["first_ratio_error"] > 1e-2  # the same rows, now stale


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_the_gradient_is_that_of_the_dequantised_model(checkpoints, tmp_path, kind, settings, dtype, device):
    config = quiz_config(checkpoints, kind, run__device=device, policy__dtype=dtype, rollout__episodes=8, **settings)
    run = Collected(config, tmp_path)
    assert quantized_layers(run.agent)
    quantized, _ = run.gradient()
    dequantize(run.agent)
    plain, _ = run.gradient()
    assert_same_gradient(quantized, plain)


def test_what_trains_in_full_is_not_quantised(checkpoints):
    agent = quiz_spec(quiz_config(checkpoints, "pi0", tune__head="full", **NF4)).build_agent()
    assert {agent.policy.part(name) for name in quantized_layers(agent.policy)} == {"vision", "language"}

    everything = {f"tune__{part}": "full" for part in ("vision", "language", "head")}
    with pytest.warns(UserWarning, match="has no effect"):
        quiz_spec(quiz_config(checkpoints, "pi0", **everything | NF4)).build_agent()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "quantization"), [("oft-tokens", "nf4"), ("pi05", "int8")])
def test_reward_rises(checkpoints, tmp_path, kind, quantization, device):
    settings = SETTINGS | BY_KIND[kind] | {"policy__quantization": quantization, "run__device": device}
    rewards = train_until_learned(quiz_config(checkpoints, kind, algo__name="grpo", **settings), tmp_path)
    assert fmean(rewards[-3:]) > max(GOAL, rewards[0] + MIN_GAIN)


def test_the_merge_goes_into_the_original_weights(checkpoints, tmp_path):
    run_quiz(quiz_config(checkpoints, "oft-l1", **NF4), tmp_path, graded_reward)
    adapter = tmp_path / "latest/adapter"
    merged = tmp_path / "latest/merged"
    assert "quantization" not in read_card(adapter).policy | read_card(merged).policy

    original = tiny.load(checkpoints, "oft-l1").weights
    merged_policy = load_policy(merged)
    assert not quantized_layers(merged_policy)
    changes = Adapter(adapter).changes(original)
    on_quantized_base = load_policy(adapter, quantization="nf4")
    for layer_name in quantized_layers(on_quantized_base):
        name = layer_name.replace(".base_layer", ".weight")
        lora_a, lora_b = changes[name].read_lora()
        assert lora_b.any()
        expected = original.read(name) + changes[name].scale * lora_b @ lora_a
        torch.testing.assert_close(merged_policy.weights.read(name), expected)

    np.testing.assert_allclose(predictions(merged_policy), predictions(load_policy(adapter)), atol=1e-4)
    assert np.abs(predictions(merged_policy) - predictions(on_quantized_base)).max() > 1e-3


def test_a_loaded_adapter_acts_as_in_training_and_gives_way_to_a_later_one(checkpoints, tmp_path):
    """The server swaps adapters in this way when it follows a run."""
    settings = NF4 | {"tune__head": "full"}
    run_quiz(quiz_config(checkpoints, "pi05", run__iterations=1, **settings), tmp_path, graded_reward)
    served = load_policy(tmp_path / "latest/adapter", quantization="nf4")
    config = quiz_config(checkpoints, "pi05", **settings)
    run_quiz(config, tmp_path, graded_reward)
    earlier = predictions(served)
    Adapter(tmp_path / "latest/adapter").attach(served)

    agent = quiz_spec(config).build_agent()
    agent.read_weights(torch.device("cpu"))
    assert quantized_layers(served).keys() == quantized_layers(agent.policy).keys()
    Adapter(tmp_path / "latest/adapter").attach(agent.policy)
    np.testing.assert_allclose(predictions(served), predictions(agent.policy), atol=1e-6)
    assert np.abs(predictions(served) - earlier).max() > 1e-4


def test_resuming_is_exact(checkpoints, tmp_path):
    config = quiz_config(checkpoints, "oft-tokens", **NF4)
    run_quiz(config, tmp_path / "whole", graded_reward)
    run_quiz(config.changed("run", iterations=1), tmp_path / "resumed", graded_reward)
    run_quiz(config, tmp_path / "resumed", graded_reward)
    torch.testing.assert_close(saved_state(tmp_path / "resumed"), saved_state(tmp_path / "whole"), atol=0, rtol=0)


def test_two_ranks_give_one_ranks_gradient(checkpoints, tmp_path):
    cases = [
        ("oft-l1", NF4 | {"critic__separate": True}, {}),
        ("pi05", INT8 | RECOMPUTE, {"learner__offload": True}),
        ("openvla", NF4, {"learner__ranks": 2, "learner__replicas": 2}),
    ]
    with open_cluster(load_config(None, ["learner.ranks=2", "run.device=cpu"])) as cluster:
        assert_one_ranks_gradient(checkpoints, tmp_path, cluster, cases)


def test_rollout_actors_keep_the_result(checkpoints, tmp_path):
    config = quiz_config(checkpoints, "oft-l1", rollout__actors=1, run__threads=1, **NF4)
    with open_cluster(config) as cluster:
        cluster.run(partial(run_quizzes, [(config, tmp_path / "actors")], suite=QuizSuite()), Silent())
        cluster.run(partial(without_actors, [(config, tmp_path / "own")]), Silent())
    torch.testing.assert_close(saved_state(tmp_path / "actors"), saved_state(tmp_path / "own"), atol=0, rtol=0)


def test_tensor_parallelism_is_refused_before_weights_are_read(checkpoints):
    agent = quiz_spec(quiz_config(checkpoints, "openvla", **INT8)).build_agent()
    with pytest.raises(UserError, match=r"policy.quantization=int8. Set learner.tensor_parallel=1"):
        ParallelModel(agent, schema.Learner(ranks=2, tensor_parallel=2), 2, torch.device("cpu"))
    assert all(layer.qweight.is_meta for layer in quantized_layers(agent).values())


def test_the_commands(checkpoints, cli, tmp_path):
    policy = {f"policy__{key}": value for key, value in tiny.KINDS["oft-tokens"].options.items()}
    env = {"env__tasks": "[lift_red_block]", "env__workers": 1}
    cli("collect", "env.tasks=[lift_red_block]", "demos.episodes=1", "--out", tmp_path / "demos")
    sft = words(policy__path=checkpoints / "tokens", sft__steps=2, **policy | NF4)
    cli("sft", tmp_path / "demos", *sft, "--out", tmp_path / "sft")
    assert "quantization" not in read_card(tmp_path / "sft/merged").policy

    run = tmp_path / "run"
    evaluation = env | {"env__max_steps": 4, "eval__episodes": 2, "eval__videos": 0}
    training = evaluation | {"policy__path": tmp_path / "sft/merged", "run__dir": run, "rollout__episodes": 4}
    assert "differ in" not in cli("train", run__iterations=1, **training | NF4)
    before, after = (read_json(run / "eval" / stage / "results.json") for stage in ("before", "after"))
    assert [results["suites"][0]["settings"]["policy"]["quantization"] for results in (before, after)] == ["nf4"] * 2
    assert after["checkpoint"] == str((run / "latest/adapter").resolve())
    assert "policy.quantization was nf4 and is now int8" in cli("train", run__iterations=2, status=2, **training | INT8)

    cli("eval", run / "latest/merged", *words(**evaluation), "--out", tmp_path / "merged")
    merged = read_json(tmp_path / "merged/results.json")
    assert describe_differences(after, merged) == ["The sides differ in policy.quantization: nf4 and None."]

    # Release 0.1.0 recorded neither the key nor checksums.
    released_settings = merged["suites"][0]["settings"]
    del released_settings["files"], released_settings["policy"]["quantization"]
    assert describe_differences(after, merged) == ["The sides differ in policy.quantization: nf4 and None."]
