"""Advantages and losses against outputs of verl, RLinf and SimpleVLA-RL."""

import math
import os
from pathlib import Path

import pytest
import torch

from tests.support import read_json
from vla_rl.algorithms.advantages import gae, grpo, keep_groups, whiten
from vla_rl.algorithms.losses import pool_log_ratio, ppo_loss, value_loss
from vla_rl.policies.distributions import Tokens

GOLDEN = read_json(Path(os.environ.get("VLA_RL_REFERENCE") or Path(__file__).parent, "algorithms.json"))


def cases(*kinds, **only):
    """Those of these kinds whose parameters, where they have them, take the values in `only`."""
    chosen = [
        c for c in GOLDEN["cases"] if c["kind"] in kinds and all(c["params"].get(k, v) == v for k, v in only.items())
    ]
    assert chosen
    return pytest.mark.parametrize("case", [Case(case) for case in chosen], ids=[case["name"] for case in chosen])


class Case:
    def __init__(self, case):
        self.params, self.outputs = case["params"], case["outputs"]
        self.inputs = {key: torch.tensor(value, dtype=torch.float32) for key, value in case["inputs"].items()}

    def __getitem__(self, key):
        return self.inputs[key]

    def check(self, **actual):
        for key, value in actual.items():
            torch.testing.assert_close(value.float(), torch.tensor(self.outputs[key]).float(), **GOLDEN["tolerance"])

    def check_loss(self, loss):
        names = [key.removeprefix("grad_") for key in self.outputs if key.startswith("grad_")]
        gradients = torch.autograd.grad(loss, [self[name] for name in names], allow_unused=True, materialize_grads=True)
        self.check(loss=loss, **{f"grad_{name}": gradient for name, gradient in zip(names, gradients, strict=True)})

    def mean(self, values):
        return (values * self["mask"]).sum() / self["mask"].sum()

    def ppo(self, log_ratio, advantages):
        return ppo_loss(log_ratio, advantages, *(self.params[key] for key in ("clip_low", "clip_high", "dual_clip")))

    def value(self):
        delta = self.params["huber_delta"] or math.inf
        return value_loss(
            self["values"].requires_grad_(), self["old_values"], self["returns"], self.params["clip"], delta
        )


@cases("gae_chunked", reward_level="chunk")
def test_gae(case):
    terminated, truncated = case["terminated"].bool(), case["truncated"].bool()
    # RLinf also bootstraps a step that is both terminated and truncated, and with `done` every termination. We do
    # not, so here those steps are passed as plain truncations.
    truncated = truncated | terminated if case.params["bootstrap"] == "done" else truncated
    rewards, values, gamma, lam = (
        case["rewards"].sum(-1),
        case["values"][..., 0],
        case.params["gamma"],
        case.params["lam"],
    )
    advantages, returns = gae(rewards, values, case["final_values"], terminated & ~truncated, truncated, gamma, lam)
    if case.params["whiten"]:
        advantages = whiten(advantages, torch.ones_like(terminated))
    case.check(advantages=advantages[..., None], returns=returns[..., None])


def test_a_termination_is_not_bootstrapped_even_at_the_step_limit():
    yes, one = torch.tensor([[True]]), torch.ones(1, 1)
    assert gae(one, torch.zeros(1, 2), 5 * one, yes, yes, 0.9, 0.9)[1].item() == 1
    assert gae(one, torch.zeros(1, 2), 5 * one, ~yes, yes, 0.9, 0.9)[1].item() == pytest.approx(5.5)


@cases("gae_masked")
def test_gae_on_episodes_of_different_lengths(case):
    # verl skips masked steps, so each row's valid ones are moved to its front, and the last of them terminates.
    mask, order = case["mask"].bool().sort(dim=1, descending=True, stable=True)
    last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
    rewards, values = case["rewards"].gather(1, order), torch.nn.functional.pad(case["values"].gather(1, order), (0, 1))
    advantages, returns = gae(
        rewards, values, rewards * 0, last, last & False, case.params["gamma"], case.params["lam"]
    )
    back = order.argsort(1)
    case.check(advantages=whiten(advantages, mask).gather(1, back), returns=(returns * mask).gather(1, back))


@cases("grpo", divide_by_std=True)
def test_grpo(case):
    advantages = (case["rewards"] * case["mask"]).sum(1)
    for group in case["group"].unique():  # verl's groups are scattered, and of any size
        members = case["group"] == group
        if members.sum() > 1:  # verl leaves a lone episode's return as it is, and our config refuses groups of one
            advantages[members] = grpo(advantages[members], int(members.sum()))
    case.check(advantages=advantages[:, None] * case["mask"])


@cases("grpo_chunked")
def test_grpo_on_chunks(case):
    done = case["done"].flatten(1)
    ran = (done.cumsum(1) - done == 0).view_as(case["done"])
    if case.params["reward_level"] == "chunk":  # RLinf then counts a last chunk's rewards after the end, too
        ran = ran.any(-1, keepdim=True)
    case.check(advantages=grpo((case["rewards"] * ran).sum((1, 2)), case.params["group_size"])[:, None, None] * ran)


@cases("group_filter")
def test_group_filter(case):
    case.check(keep=keep_groups(case["success"], **case.params))


def test_a_group_exactly_at_a_bound_is_kept():
    returns = torch.tensor([1.0] + [0.0] * 9 + [1.0] * 9 + [0.0])
    assert keep_groups(returns, 10, 0.1, 0.9).all()


@cases("ppo", mode="token-mean")
def test_ppo(case):
    log_ratio = case["logp"].requires_grad_() - case["old_logp"]
    terms = case.ppo(log_ratio, case["advantages"])
    case.check_loss(case.mean(terms.loss * case.inputs.get("weights", 1)))
    metrics = {"clip_fraction": terms.clipped, "dual_clip_fraction": terms.dual_clipped, "approx_kl": -log_ratio}
    case.check(**{key: case.mean(values) for key, values in metrics.items() if key in case.outputs})


@cases("ppo_chunked", "actor_critic", max_episode_steps=None)
def test_ppo_by_token_action_and_chunk(case):
    executed = case["mask"].bool().expand(case["logp"].shape[:2])
    log_ratio, mask = pool_log_ratio(
        case["logp"].requires_grad_() - case["old_logp"], executed, case.params["logprob_level"]
    )
    mean = (case.ppo(log_ratio, case["advantages"][..., None]).loss * mask).sum() / mask.sum()
    loss = mean * mask.sum() / case["mask"].sum()  # RLinf divides by the count of the mask before it is broadcast
    if "values" in case.inputs:
        loss = loss * (not case.params["critic_warmup"]) + case.mean(case.value().loss)
    case.check_loss(loss)


@cases("value", mode="token-mean")
def test_value_loss(case):
    terms = case.value()
    case.check_loss(case.mean(terms.loss))
    if "clip_fraction" in case.outputs:
        case.check(clip_fraction=case.mean(terms.clipped))


@cases("entropy")
def test_entropy(case):
    entropy = Tokens(case["logits"].requires_grad_(), 1.0).entropy()
    case.check(entropy=entropy)
    case.check_loss(case.mean(entropy))


@cases("sampling", top_k=0, top_p=1.0)
def test_temperature(case):
    tokens = Tokens(case["logits"], case.params["temperature"])
    case.check(logp=tokens.log_probs, entropy=tokens.entropy())
