"""PPO, GRPO and their relatives: select episodes, estimate advantages, and follow the policy gradient."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms.losses import kl
from vla_rl.learner.algorithm import Algorithm, AlgorithmSettings, NetworkLoader, UpdateResult
from vla_rl.learner.micro_batch import executed_mask, newest_rows
from vla_rl.learner.on_policy.action_scorer import ActionScorer
from vla_rl.learner.on_policy.objective import COVARIANCE_LOSSES, Objective
from vla_rl.learner.on_policy.options import OnPolicyOptions
from vla_rl.learner.on_policy.prime import PRIME_ADAPTER, Prime
from vla_rl.learner.on_policy.rescoring import FLOAT32_RATIO_ERROR, draw_sample, rescore
from vla_rl.learner.on_policy.targets import compute_targets, count_executed, find_group_estimator, select_episodes
from vla_rl.learner.on_policy.update import PolicyUpdater
from vla_rl.learner.optimizer import Optimizer, cosine
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.lora.inject import adapter_of
from vla_rl.policies.tuning import make_trainable
from vla_rl.rewards.experience import Experience
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.collector import Progress, no_progress
from vla_rl.runtime.random_streams import Stream
from vla_rl.runtime.ranks import Ranks


class OnPolicy(Algorithm):
    """PPO takes its baseline from a critic. Every other estimator takes it from a group of episodes with one start."""

    options = OnPolicyOptions

    def __init__(self, settings: AlgorithmSettings) -> None:
        super().__init__(settings)
        algo = settings.algo
        prime = settings.prime
        self._has_critic = not algo.grouped
        self._stale = settings.rollout.staleness > 0
        self._uses_base = bool(algo.kl_weight or (prime.weight and prime.reference == "base"))

    def check_user_code(self) -> None:
        algo = self.settings.algo
        Objective(algo, self._stale)
        if algo.grouped:
            find_group_estimator(algo)

    def describe(self) -> str:
        algo = self.settings.algo
        return f"{algo.name}, with the {algo.loss} loss"

    def warnings(self) -> list[str]:
        learner = self.settings.learner
        if self.settings.algo.loss == "gpg" and learner.epochs * learner.minibatches > 1:
            return [
                "algo.loss=gpg has no ratio, and further steps on the same episodes can ruin the policy. "
                "Set learner.epochs=1 learner.minibatches=1."
            ]
        return []

    @property
    def buffer_columns(self) -> tuple[str, ...]:
        columns = ["images", "state", "prompt", "choice", "version", "value"]
        columns += ["executed", "advantage", "return", "old_logp"]
        if self._stale:
            columns.append("behaviour_logp")
        if self._uses_base:
            columns.append("reference_logp")
        return tuple(columns)

    # Networks and optimizers.

    def build_agent(self, networks: NetworkLoader) -> Agent:
        settings = self.settings
        policy = networks.load_policy()
        critic = self._load_separate_critic(networks)
        torch.manual_seed(settings.seed)
        policy.truncate(settings.rollout.top_k, settings.rollout.top_p)
        make_trainable(policy, settings.tuning, second_adapter=PRIME_ADAPTER if settings.prime.weight else None)
        if critic:
            make_trainable(critic, settings.tuning, features_only=True)
        values = policy.chunk if settings.algo.step == "action" else 1
        agent = Agent(policy, with_value_head=self._has_critic, value_count=values, critic=critic).eval()

        if settings.learner.reuse_vision and not settings.critic.path:  # another critic has other frozen weights
            agent.frozen_prefix = policy.find_frozen_prefix()
        return agent

    def _load_separate_critic(self, networks: NetworkLoader) -> Policy | None:
        critic = self.settings.critic
        if not critic.separate:
            return None
        return networks.load_network(critic.path, "critic.path") if critic.path else networks.load_policy()

    def make_optimizers(self, agent: Agent) -> dict[str, Optimizer]:
        """Give a separate critic and PRIME optimizers of their own. The value head goes with its network."""
        parameters: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in agent.trainable().items():
            if agent.critic and not name.startswith("policy."):
                parameters["critic"][name] = parameter
            elif adapter_of(name) == PRIME_ADAPTER:
                parameters["prime"][name] = parameter
            else:
                parameters["policy"][name] = parameter

        learner = self.settings.learner
        rates = {
            "policy": {"policy": learner.lr, "value_head": learner.value_lr},
            "critic": {"critic": self.settings.critic.lr or learner.lr, "value_head": learner.value_lr},
            "prime": {"policy": self.settings.prime.lr or learner.lr},
        }
        return {name: Optimizer(owned, rates[name], learner, self.ranks) for name, owned in parameters.items()}

    def setup(self, model: ParallelModel, ranks: Ranks) -> None:
        super().setup(model, ranks)
        settings = self.settings
        self._objective = Objective(settings.algo, self._stale)
        self.updater = PolicyUpdater(
            model, self.runner, self._objective, self.optimizers, settings.learner, settings.algo.target_kl, ranks
        )
        self._prime = None
        if settings.prime.weight:
            self._prime = Prime(settings, self.group_size, model.agent, self.runner, self.optimizers["prime"], ranks)

    # Which episodes are trained on.

    @property
    def max_rounds(self) -> int:
        return 1 + self.settings.algo.refills

    def groups_to_refill(self, experience: Experience) -> int:
        """Replace the groups that are left out, with as many as the share kept so far suggests."""
        wanted = self.settings.rollout.episodes
        kept = int(self._select(experience).sum())
        if experience.rounds == self.max_rounds or kept >= wanted:
            return 0
        episodes = (wanted - kept) * len(experience.trajectories) / max(1, kept)
        return math.ceil(min(wanted, episodes) / self.group_size)

    def _select(self, experience: Experience) -> Tensor:
        success_only = self.settings.success_only
        scores = [reward.parts["success"] if success_only else reward.total for reward in experience.rewards]
        partial_groups = self.settings.real_robot and not self.settings.prime.weight  # PRIME trains on whole groups
        return select_episodes(experience.trajectories, scores, self.settings.algo, success_only, partial_groups)

    # The update.

    def update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        """Advantages and loss weights are fixed over all ranks first, so the gradient is that of one process."""
        iteration = experience.iteration
        self._schedule_learning_rates(iteration)
        metrics: dict[str, float] = {"critic_warmup": self._is_critic_warmup(iteration)}
        target_metrics, has_signal = self.add_targets(experience, buffer)
        metrics |= target_metrics
        metrics |= self.add_old_logp(buffer)
        metrics |= self.train(buffer, iteration, progress)
        return UpdateResult(metrics, learned=has_signal and metrics["optimizer_steps"] > 0)

    def trial_update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        """Train on made-up advantages, since a policy that has not had time to succeed would get no update."""
        storage = experience.storage
        lengths = torch.tensor([[len(trajectory.chunks)] for trajectory in experience.trajectories])
        played = torch.arange(storage.max_chunks) < lengths
        shape = (*played.shape, *storage.data["value"].shape[2:])
        made_up = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        targets = {"executed": played * self.model.agent.policy.chunk, "advantage": made_up, "return": made_up}
        storage.add_columns(TensorDict(targets, played.shape))
        metrics = self.add_old_logp(buffer, may_use_own=False)  # the trial has one step, and the run has more
        metrics |= self.train(buffer, experience.iteration, progress)
        return UpdateResult(metrics, learned=metrics["optimizer_steps"] > 0)

    def add_targets(self, experience: Experience, buffer: ReplayBuffer) -> tuple[dict[str, float], bool]:
        """Give the rows their advantages and returns. Return the metrics, and whether they carry any signal."""
        storage = experience.storage
        chunk = self.model.agent.policy.chunk
        kept = self._select(experience)
        executed = count_executed(experience.trajectories, kept, chunk, storage.max_chunks)
        storage.add_columns(TensorDict({"executed": executed}, executed.shape))

        scorer = ActionScorer(self.runner, buffer, executed_mask(executed, chunk), self.ranks)
        success = torch.tensor([trajectory.success for trajectory in experience.trajectories])
        if self._uses_base:
            storage.data["reference_logp"] = scorer.base_logp
        action_rewards, metrics = self.network_rewards(scorer, buffer, kept, success)

        chunk_rewards = torch.zeros(executed.shape)
        for row, reward in enumerate(experience.rewards):
            chunk_rewards[row, : len(reward.by_chunk)] = torch.from_numpy(reward.by_chunk)
        action_rewards += _pay_at_last_action(chunk_rewards, executed, chunk)

        # Bootstrapping an episode that was scored as a whole would pay it twice, and so reward stalling near the goal.
        trajectories = [
            replace(trajectory, final_value=0.0) if reward.conclusive else trajectory
            for trajectory, reward in zip(experience.trajectories, experience.rewards, strict=True)
        ]
        outcomes = [reward.outcome for reward in experience.rewards]
        targets, target_metrics = compute_targets(
            trajectories, outcomes, chunk, storage.max_chunks, self.settings.algo, kept, action_rewards
        )
        storage.add_columns(targets)

        # A critic's own errors make advantages out of nothing, so with a critic it takes a reward too.
        rewarded = not self._has_critic or any(outcomes) or bool(chunk_rewards.any())
        return metrics | target_metrics, rewarded and bool(targets["advantage"].any())

    def network_rewards(
        self, scorer: ActionScorer, buffer: ReplayBuffer, kept: Tensor, success: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        """Return each action's reward from the policy's own network: the cost of leaving the base, and PRIME's."""
        algo = self.settings.algo
        rewards = torch.zeros(scorer.mask.shape)
        metrics: dict[str, float] = {}
        if not kept.any():
            return rewards, metrics
        if algo.kl_weight and algo.kl_as == "reward":
            token_costs = kl(scorer.policy_logp - scorer.base_logp, algo.kl_estimator or "k1")
            costs = scorer.sum_by_action(token_costs)
            metrics["reference_kl"] = (costs.sum() / scorer.mask.sum() / token_costs.shape[-1]).item()
            rewards -= algo.kl_weight * costs
        if self._prime and self.settings.prime.weight:
            prime_rewards, prime_metrics = self._prime.step(scorer, buffer, kept, success)
            rewards[kept] += self.settings.prime.weight * prime_rewards
            metrics |= prime_metrics
        return rewards, metrics

    def add_old_logp(self, buffer: ReplayBuffer, may_use_own: bool = True) -> dict[str, float]:
        """Add the log-probabilities that ratios are taken against.

        They are acting's, unless acting had older weights or rounded otherwise. Then the learner scores its own.
        """
        data = buffer.newest.data
        self._objective.uses_own_logp = False
        if not (self._stale or self.runner.low_precision):
            data["old_logp"] = data["behaviour_logp"]
            return {}

        rows = newest_rows(buffer, self.ranks)
        sample = None if rows is None or self._stale else draw_sample(self.runner, rows, self.ranks)
        if sample is not None:
            _, sample_error = rescore(self.runner, buffer, sample, self.ranks)
            agrees = sample_error <= FLOAT32_RATIO_ERROR
            self._objective.uses_own_logp = not agrees and may_use_own and self._trains_before_any_step
            if agrees or self._objective.uses_own_logp:
                data["old_logp"] = data["behaviour_logp"]
                return {"acting_ratio_error": sample_error}
        data["old_logp"], error = rescore(self.runner, buffer, rows, self.ranks)
        return {"acting_ratio_error": error}

    @property
    def _trains_before_any_step(self) -> bool:
        """Whether every row's only training pass has the weights that acted, and so gives `old_logp` by itself."""
        settings = self.settings
        passes_over_a_row = settings.learner.epochs * settings.rollout.keep_iterations
        needs_old_logp_first = self._stale or settings.algo.loss in COVARIANCE_LOSSES
        return passes_over_a_row == 1 and settings.learner.minibatches == 1 and not needs_old_logp_first

    def train(self, buffer: ReplayBuffer, iteration: int, progress: Progress = no_progress) -> dict[str, float]:
        rng = np.random.default_rng([self.settings.seed, iteration, Stream.MINIBATCHES])
        return self.updater.train(buffer, rng, value_only=self._is_critic_warmup(iteration), progress=progress)

    def _is_critic_warmup(self, iteration: int) -> bool:
        return self._has_critic and iteration <= self.settings.algo.critic_warmup

    def _schedule_learning_rates(self, iteration: int) -> None:
        learner = self.settings.learner
        if learner.schedule == "cosine":
            progress = (iteration - 1) / max(1, self.settings.iterations - 1)
            for optimizer in self.optimizers.values():
                optimizer.scale = cosine(progress, learner.final_lr_ratio)


def _pay_at_last_action(chunk_rewards: Tensor, executed: Tensor, chunk: int) -> Tensor:
    """Turn rewards [episodes, chunks] into [episodes, chunks, chunk], each at its chunk's last executed action."""
    last_executed = executed.unsqueeze(-1) - 1
    is_last = torch.arange(chunk) == last_executed
    return chunk_rewards.unsqueeze(-1) * is_last
