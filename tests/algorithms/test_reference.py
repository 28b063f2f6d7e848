"""Every golden case: outputs of verl, RLinf, SimpleVLA-RL and PRIME. Where one records a quirk, a comment says how
it is converted."""

import math
import os
from pathlib import Path

import pytest
import torch

from tests.support import read_json
from vla_rl.algorithms import advantages as maths
from vla_rl.algorithms import losses, prime, weights
from vla_rl.algorithms.advantages import gae, grpo, keep_groups, whiten
from vla_rl.algorithms.losses import pool_log_ratio, ppo_loss, value_loss
from vla_rl.policies.distributions import Tokens, Truncation

GOLDEN = read_json(Path(os.environ.get("VLA_RL_REFERENCE") or Path(__file__).parent, "algorithms.json"))
COVERED = set()


def cases(*kinds):
    """Return a mark that runs a test on every golden case of these kinds."""
    chosen = [case for case in GOLDEN["cases"] if case["kind"] in kinds]
    assert chosen
    names = [case["name"] for case in chosen]
    COVERED.update(names)
    return pytest.mark.parametrize("case", [Case(case) for case in chosen], ids=names)


def test_no_case_is_left_out():
    assert {case["name"] for case in GOLDEN["cases"]} == COVERED


def tensor(values):
    """Convert nested lists, in which null stands for -inf."""
    if isinstance(values, list):
        return torch.stack([tensor(value).float() for value in values])
    if values is None:
        return torch.tensor(-math.inf)
    return torch.tensor(values)


class Case:
    """A golden case. Indexing it gives an input, and the `check` methods compare with its outputs."""

    def __init__(self, case):
        self.kind = case["kind"]
        self.params = case["params"]
        self.outputs = case["outputs"]
        self.inputs = {key: torch.tensor(value, dtype=torch.float32) for key, value in case["inputs"].items()}

    def __getitem__(self, key):
        return self.inputs[key]

    def check(self, **actual):
        for key, value in actual.items():
            torch.testing.assert_close(value.float(), tensor(self.outputs[key]).float(), **GOLDEN["tolerance"])

    def check_loss(self, loss):
        names = [key.removeprefix("grad_") for key in self.outputs if key.startswith("grad_")]
        gradients = torch.autograd.grad(loss, [self[name] for name in names], allow_unused=True, materialize_grads=True)
        self.check(loss=loss, **{f"grad_{name}": gradient for name, gradient in zip(names, gradients, strict=True)})

    @property
    def mask(self):
        return self["mask"].bool()

    def mean(self, values, mode="token-mean", mask=None):
        mask = self.mask if mask is None else mask
        return (values * weights.aggregation_weights(mask, mask.flatten(1).sum(1), mode, mask.shape[1])).sum()

    def check_aggregate(self, values):
        self.check_loss(self.mean(values, self.params["mode"]))

    def log_ratio(self):
        return self["logp"].requires_grad_() - self["old_logp"]

    def ppo(self, log_ratio, advantages):
        return ppo_loss(log_ratio, advantages, *(self.params[key] for key in ("clip_low", "clip_high", "dual_clip")))

    def value(self):
        delta = self.params["huber_delta"] or math.inf
        return value_loss(
            self["values"].requires_grad_(), self["old_values"], self["returns"], self.params["clip"], delta
        )


@cases("gae_chunked")
def test_gae(case):
    terminated, truncated = case["terminated"].bool(), case["truncated"].bool()
    # RLinf also bootstraps a step that is both terminated and truncated, and with `done` every termination. We do
    # not, so here those steps are passed as plain truncations.
    truncated = truncated | terminated if case.params["bootstrap"] == "done" else truncated
    (count, chunks, _), per_chunk = case["rewards"].shape, case["values"].shape[-1]
    rewards = case["rewards"].view(count, chunks * per_chunk, -1).sum(-1)
    values = case["values"].flatten(1)[:, : chunks * per_chunk + 1]
    ends = [  # by action, a chunk's flags are those of its last one
        torch.nn.functional.pad(part[..., None], (per_chunk - 1, 0)).flatten(1)
        for part in (case["final_values"], terminated & ~truncated, truncated)
    ]
    advantages, returns = gae(rewards, values, *ends, case.params["gamma"], case.params["lam"])
    if case.params["whiten"]:
        advantages = whiten(advantages, torch.ones_like(advantages).bool())
    case.check(advantages=advantages.view(count, chunks, -1), returns=returns.view(count, chunks, -1))


def test_a_termination_is_not_bootstrapped_even_at_the_step_limit():
    yes = torch.tensor([[True]])
    reward = torch.ones(1, 1)
    assert gae(reward, torch.zeros(1, 2), 5 * reward, yes, yes, 0.9, 0.9)[1].item() == 1
    assert gae(reward, torch.zeros(1, 2), 5 * reward, ~yes, yes, 0.9, 0.9)[1].item() == pytest.approx(5.5)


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


@cases("done_mask")
def test_the_action_that_ends_an_episode_counts(case):
    (_, chunks, chunk), done = case["done"].shape, case["done"].flatten(1)
    lengths = torch.where(done.any(1), done.argmax(1) + 1, chunks * chunk)
    executed = maths.executed_actions(lengths, chunk, chunks)
    case.check(mask=torch.arange(chunk) < executed[..., None], length=executed.sum(1))


@cases("grpo", "rloo", "gpg_advantage")
def test_group_baselines(case):
    returns = (case["rewards"] * case["mask"]).sum(1)
    # verl's groups are scattered, and of any size. It leaves a lone episode's return as it is, and our config refuses
    # groups of one. GPG's scale is that of the whole batch, so each group's own is exchanged for it.
    scale = len(returns) / returns.count_nonzero().clamp(min=1) if case.kind == "gpg_advantage" else 1
    advantages = returns.clone()
    for group in case["group"].unique():
        members = case["group"] == group
        own, size = returns[members], int(members.sum())
        if size > 1 and case.kind == "grpo":
            advantages[members] = grpo(own, size, case.params["divide_by_std"])
        elif size > 1 and case.kind == "rloo":
            advantages[members] = maths.rloo(own, size)
        elif size > 1:
            advantages[members] = maths.gpg(own, size) * own.count_nonzero().clamp(min=1) / size
    case.check(advantages=scale * advantages[:, None] * case["mask"])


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


@cases("aggregate")
def test_aggregation(case):
    case.check_aggregate(case["x"].requires_grad_())


@cases("ppo")
def test_ppo(case):
    log_ratio = case.log_ratio()
    terms = case.ppo(log_ratio, case["advantages"])
    case.check_aggregate(terms.loss * case.inputs.get("weights", 1))
    metrics = {"clip_fraction": terms.clipped, "dual_clip_fraction": terms.dual_clipped, "approx_kl": -log_ratio}
    case.check(**{key: case.mean(values) for key, values in metrics.items() if key in case.outputs})


@cases("ppo_chunked", "actor_critic")
def test_ppo_by_token_action_and_chunk(case):
    executed = case.mask.expand(case["logp"].shape[:2])
    log_ratio, mask = pool_log_ratio(case.log_ratio(), executed, case.params["logprob_level"])
    # RLinf divides by the count of the mask before it is broadcast or, normalising lengths, by the count of all slots.
    shares, divisor = mask / mask.sum(), case["mask"].sum()
    limit = case.params["max_episode_steps"]
    if limit:
        shares, divisor = weights.length_normalized(shares, case["episode_length"], limit), mask.numel()
    loss = (case.ppo(log_ratio, case["advantages"][..., None]).loss * shares).sum() * mask.sum() / divisor
    if "values" in case.inputs:
        loss = loss * (not case.params["critic_warmup"]) + case.mean(case.value().loss)
    case.check_loss(loss)


@cases("sapo")
def test_sapo(case):
    taus = case.params["tau_pos"], case.params["tau_neg"]
    case.check_aggregate(losses.sapo_loss(case.log_ratio(), case["advantages"], *taus))


@cases("gpg")
def test_gpg(case):
    case.check_aggregate(losses.gpg_loss(case["logp"].requires_grad_(), case["advantages"]))


@cases("clip_cov")
def test_clip_cov(case):
    params = case.params
    scores = weights.covariances(case["advantages"], case["logp"].detach(), case.mask)
    in_range = (params["cov_low"] < scores) & (scores < params["cov_high"])
    chosen = weights.largest(scores, in_range, case.mask, params["fraction"])
    arguments = case.log_ratio(), case["advantages"]
    case.check_aggregate(losses.clip_cov_loss(*arguments, chosen, params["clip_low"], params["clip_high"]))
    case.check(
        dropped_fraction=case.mean(
            chosen & ~ppo_loss(*arguments, params["clip_low"], params["clip_high"], None).clipped
        )
    )


@cases("kl_cov")
def test_kl_cov(case):
    scores = weights.covariances(case["advantages"], case["logp"].detach(), case.mask)
    chosen = weights.largest(scores, case.mask, case.mask, case.params["fraction"])
    case.check_aggregate(losses.kl_cov_loss(case.log_ratio(), case["advantages"], chosen, case.params["kl_coef"]))


@cases("is_weights")
def test_importance_weights(case):
    level = {"token": "token", "sequence": "chunk"}[case.params["level"]]  # a row is one chunk of one-token actions
    drift, mask = pool_log_ratio((case["proximal_logp"] - case["behaviour_logp"])[..., None], case.mask, level)
    found = weights.importance_weights(drift, mask, case.params["cap"], case.params["normalize"])
    case.check(weights=found[..., 0] * case["mask"])


@cases("decoupled")
def test_decoupled_ppo(case):
    logp, behaviour = case["logp"].requires_grad_(), case["behaviour_logp"]
    if "version" in case.inputs:  # RLinf guesses the probabilities from before the update, where we rescore the rows
        age = (case.params["current_version"] - case["version"])[:, None]
        proximal = behaviour.lerp(logp.detach(), torch.where(age >= 1, 1 - 1 / age, 0.0))
    else:
        proximal = case["proximal_logp"]
    correction = weights.importance_weights(proximal - behaviour, case.mask, math.inf, normalise=False)
    counted = case.mask & (correction <= (case.params["weight_cap"] or math.inf))
    case.check_loss(case.mean(case.ppo(logp - proximal, case["advantages"]).loss * correction, mask=counted))


@cases("value")
def test_value_loss(case):
    terms = case.value()
    case.check_aggregate(terms.loss)
    if "clip_fraction" in case.outputs:
        case.check(clip_fraction=case.mean(terms.clipped))


@cases("kl")
def test_kl(case):
    found = losses.kl(case["logp"].requires_grad_() - case["ref_logp"], case.params["estimator"])
    case.check(kl=found, grad_logp=torch.autograd.grad(found.sum(), case["logp"])[0])


@cases("entropy")
def test_entropy(case):
    entropy = Tokens(case["logits"].requires_grad_(), 1.0).entropy()
    case.check(entropy=entropy)
    case.check_aggregate(entropy)


@cases("sampling")
def test_sampling(case):
    truncation = Truncation(case.params["top_k"] or None, case.params["top_p"])
    tokens = Tokens(case["logits"], case.params["temperature"], truncation)
    case.check(logp=tokens.log_probs, entropy=tokens.entropy())


@cases("last_step")
def test_a_score_goes_on_the_last_step(case):
    case.check(rewards=case["scores"][:, None] * maths.last_steps(case.mask))


@cases("prime_reward")
def test_prime_reward(case):
    q, whole = (case["logp"] - case["ref_logp"]) * case["mask"], case.params["granularity"] == "whole"
    rewards = prime.process_rewards(q, case.mask, whole)
    size = maths.rewards_to_go(tensor(case.outputs["rewards"]), 1.0).abs().max()  # ours are always normalised
    case.check(normalized=rewards, rewards=rewards * size)


@cases("prime_ce", "prime_dpo")
def test_prime_losses(case):
    totals = ((case["logp"].requires_grad_() - case["ref_logp"]) * case["mask"]).sum(1)
    success, beta, size = case["success"].bool(), case.params["beta"], case.params["group_size"]
    if case.kind == "prime_dpo":
        case.check_loss(prime.dpo_losses(totals, success, beta, size).mean())
    else:
        case.check_loss(prime.ce_losses(totals, success, beta).mean())
        case.check(pair_accuracy=prime.pair_accuracy(totals, success, size))


@cases("prime_advantage")
def test_prime_advantage(case):
    params = case.params
    last = maths.last_steps(case.mask)
    sources = {"process": (case["process_rewards"], case.mask), "outcome": (case["success"][:, None] * last, last)}
    returns = sum(
        params[f"{name}_coef"] * maths.leave_one_out_returns(*source, params["group_size"], params[f"{name}_gamma"])
        for name, source in sources.items()
    )
    case.check(returns=returns, advantages=whiten(returns, case.mask))
