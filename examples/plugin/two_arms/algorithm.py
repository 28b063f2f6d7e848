"""Filtered behaviour cloning: try each start several times, and imitate the fastest successes. It has no critic."""

from statistics import fmean

import numpy as np
import torch
from pydantic import Field
from tensordict import TensorDict
from vla_rl.algorithms.advantages import executed_actions
from vla_rl.config.options import AlgorithmOptions
from vla_rl.learner.algorithm import Algorithm, NetworkLoader, UpdateResult
from vla_rl.learner.micro_batch import executed_mask
from vla_rl.learner.optimizer import Optimizer
from vla_rl.policies.agent import Agent
from vla_rl.policies.tuning import make_trainable
from vla_rl.rewards.experience import Experience
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.rollout.collector import Progress


class FilteredOptions(AlgorithmOptions):
    elites: int = Field(1, ge=1, description="How many episodes of each group are imitated, at most.")

    @classmethod
    def uses_groups(cls, name: str) -> bool:
        return True


class FilteredBehaviourCloning(Algorithm):
    options = FilteredOptions
    buffer_columns = ("images", "state", "prompt", "choice", "executed")

    def build_agent(self, networks: NetworkLoader) -> Agent:
        policy = networks.load_policy()
        torch.manual_seed(self.settings.seed)
        make_trainable(policy, self.settings.tuning)
        return Agent(policy).eval()

    def make_optimizers(self, agent: Agent) -> dict[str, Optimizer]:
        learner = self.settings.learner
        return {"policy": Optimizer(agent.trainable(), {"policy": learner.lr}, learner, self.ranks)}

    def update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        return self._imitate(self._select_elites(experience), experience, buffer)

    def trial_update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        """The doctor's episodes are too short to succeed, so imitate them all."""
        return self._imitate(list(range(len(experience.trajectories))), experience, buffer)

    def _select_elites(self, experience: Experience) -> list[int]:
        """Return the numbers of each group's fastest successes. A group's episodes are consecutive."""
        options = self.settings.algo.parse_options(FilteredOptions, "algo.*")
        trajectories = experience.trajectories
        elites = []
        for first in range(0, len(trajectories), self.group_size):
            group = range(first, min(first + self.group_size, len(trajectories)))
            successes = [number for number in group if trajectories[number].success]
            successes.sort(key=lambda number: trajectories[number].steps)
            elites += successes[: options.elites]
        return elites

    def _imitate(self, elites: list[int], experience: Experience, buffer: ReplayBuffer) -> UpdateResult:
        self._train_only_on(elites, experience)

        rng = np.random.default_rng([self.settings.seed, experience.iteration])
        grad_norms = []
        for minibatch in buffer.sample(self.settings.learner.minibatches, rng, self.ranks):
            self._accumulate_gradient(buffer, minibatch)
            grad_norm = self.optimizers["policy"].step()
            if grad_norm is not None:
                grad_norms.append(grad_norm)

        metrics: dict[str, float] = {"elites": len(elites), "optimizer_steps": len(grad_norms)}
        if grad_norms:
            metrics["grad_norm"] = fmean(grad_norms)
        return UpdateResult(metrics, learned=bool(grad_norms))

    def _train_only_on(self, elites: list[int], experience: Experience) -> None:
        """The buffer samples only those rows whose `executed` is above zero."""
        lengths = torch.zeros(len(experience.trajectories), dtype=torch.long)
        for number in elites:
            lengths[number] = experience.trajectories[number].steps
        executed = executed_actions(lengths, self.model.agent.policy.chunk, experience.storage.max_chunks)
        experience.storage.add_columns(TensorDict({"executed": executed}, executed.shape))

    def _accumulate_gradient(self, buffer: ReplayBuffer, minibatch: Minibatch) -> None:
        """Each rank sums over its own rows and divides by the count of all, so the number of ranks does not matter."""
        for _, batch in self.runner.batches(buffer, minibatch):
            decision, _ = self.runner.score(batch)
            mask = executed_mask(batch["executed"], self.model.agent.policy.chunk)
            log_likelihood = (decision.logp.sum(-1) * mask).sum()
            self.runner.backward(-log_likelihood / len(minibatch.all_rows))
