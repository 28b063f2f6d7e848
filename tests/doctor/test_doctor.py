import re
from types import SimpleNamespace

import pytest
import torch

from tests.support import read_json, reference, words
from tests.support.training import quiz_config, quiz_spec
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.doctor.preflight import check_recipe
from vla_rl.learner.memory_estimate import estimate_memory
from vla_rl.learner.memory_trace import act, backward, example_inputs
from vla_rl.policies.compact.policy import CompactPolicy
from vla_rl.policies.registry import published_model
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.registry import find_suite
from vla_rl.trainer import Trainer

SMALL = words(env__workers=1, env__episodes_per_worker=4, rollout__batch_size=4)


def verdicts(printed):
    """Return `ok`, `FAIL` or `skip` for each check that the doctor printed."""
    return {name: verdict for verdict, name in re.findall(r"^(ok|FAIL|skip) +(\w+)", printed, re.MULTILINE)}


def test_a_healthy_recipe_passes_and_leaves_nothing(cli, tmp_path):
    printed = cli("doctor", *SMALL, run__dir=tmp_path / "run")
    assert list(verdicts(printed).values()) == ["ok"] * 12
    assert "192 episodes give up to 1920 chunks" in printed
    assert not list(tmp_path.iterdir())


def test_acting_and_scoring_that_disagree_are_caught(cli, tmp_path, monkeypatch):
    score = CompactPolicy.score
    monkeypatch.setattr(CompactPolicy, "score", lambda self, inputs, choice, _: score(self, inputs, choice, 2.0))
    printed = cli("doctor", *SMALL, run__dir=tmp_path, status=2)
    assert (verdicts(printed)["trial"], verdicts(printed)["time"]) == ("FAIL", "skip")
    assert "acting and scoring disagree" in printed


def test_every_failure_is_listed_with_its_fix(checkpoints, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("vla_rl.doctor.checks.version", lambda name: "0.0.1")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**30, available=2**30))
    settings = {"policy__path": checkpoints / "compact", "learner__micro_batch": 10**6, "algo__loss": "no.py:loss"}
    printed = cli("doctor", run__dir=tmp_path, status=2, **settings)
    assert "failed: versions, settings, memory" in printed
    assert all(
        fix in printed for fix in ("pip install 'accelerate", "no.py cannot be imported", "Lower learner.micro_batch")
    )


def test_the_gpg_loss_warns_of_more_than_one_step(recwarn):
    suite = find_suite("tabletop")
    check_recipe(load_config(None, words(algo__loss="gpg", learner__epochs=1, learner__minibatches=1)), suite)
    assert not [warning for warning in recwarn if "gpg" in str(warning.message)]
    with pytest.warns(UserWarning, match="learner.minibatches=1"):
        check_recipe(load_config(None, ["algo.loss=gpg"]), suite)


@pytest.mark.parametrize("kind", ["compact", "oft-l1", "pi05"])
def test_the_estimate_is_near_what_the_allocator_gives_out(checkpoints, tmp_path, kind):
    config = quiz_config(checkpoints, kind, rollout__batch_size=64, learner__micro_batch=64)
    agent = Trainer(quiz_spec(config), tmp_path, Ranks()).model.agent
    given = act(agent, example_inputs(agent, 64, 8))
    with torch.profiler.profile(profile_memory=True) as profile:
        backward(agent, *given)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max().item()
    # A weight that trains also has Adam's two moments.
    resident = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in agent.parameters())
    estimate = estimate_memory(quiz_spec(config).build_agent(), config, 8)
    assert estimate.updating - resident == pytest.approx(peak, rel=0.2)


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_the_meta_model_without_files_has_the_published_shapes(family):
    published = read_json(reference(f"{family}_real_shapes.json"))
    policy = published_model(schema.Policy(family=family))
    shapes = {policy.stored_name(name): list(tensor.shape) for name, tensor in policy.named_parameters()}
    assert shapes == {name: shape for name, shape in published["tensors"].items() if "gemma_expert.lm_head" not in name}


@pytest.mark.slow
def test_a_full_size_recipe_is_estimated_without_weights(libero_assets, cli, tmp_path):
    printed = cli("doctor", "libero_oft_grpo_1gpu", run__dir=tmp_path, status=2)
    assert "Add policy.path" in printed
    assert 16 < float(re.search(r"about ([\d.]+) GiB a rank to update", printed)[1]) < 30  # the weights are 14
