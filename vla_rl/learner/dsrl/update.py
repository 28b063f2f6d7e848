"""One step of soft actor-critic: the critics, their targets, the actor, and then the weight of its entropy."""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn

from vla_rl.algorithms import sac
from vla_rl.learner.dsrl.augmentation import augment
from vla_rl.learner.dsrl.critics import Critics
from vla_rl.learner.dsrl.options import DsrlOptions
from vla_rl.learner.dsrl.replay import Transitions
from vla_rl.learner.optimizer import Optimizer
from vla_rl.policies.steering import Steering, SteeringObservation


class SoftActorCritic:
    def __init__(self, actor: Steering, options: DsrlOptions, gamma: float, device: torch.device) -> None:
        self.actor = actor
        self.critics = Critics(actor, options.critics).to(device)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(options.initial_alpha), device=device))
        self._gamma = gamma
        self._polyak = options.polyak
        self._target_entropy = -actor.noise_size / 2 if options.target_entropy is None else options.target_entropy

    def standardize_by(self, vectors: Tensor) -> None:
        for network in (self.actor, self.critics, self.target_critics):
            network.encoder.standardize_by(vectors)

    def step(
        self, batch: Transitions, optimizers: dict[str, Optimizer], generator: torch.Generator
    ) -> dict[str, float] | None:
        """Return the step's metrics, or None if a gradient was not finite."""
        observation = augment(batch.observation, generator)
        next_observation = augment(batch.next_observation, generator)

        with torch.no_grad():
            next_noise, _ = self._sample(next_observation, generator)
            next_q = self.target_critics(next_observation, next_noise)
            reward = sac.step_costs(batch.reward, batch.terminated, self._gamma)
            target = sac.critic_target(reward, batch.terminated, next_q, self._gamma)
        q = self.critics(observation, batch.noise)
        critic_loss = sac.critic_loss(q, target)
        critic_loss.backward()
        grad_norm = optimizers["critic"].step()
        self._update_targets()

        noise, logp = self._sample(observation, generator)
        alpha = self.log_alpha.exp()
        actor_loss = sac.actor_loss(logp, self.critics(observation, noise), alpha)
        actor_loss.backward(inputs=list(self.actor.parameters()))
        actor_grad_norm = optimizers["policy"].step()

        sac.temperature_loss(self.log_alpha, logp, self._target_entropy).backward()
        optimizers["alpha"].step()
        if grad_norm is None or actor_grad_norm is None:
            return None
        return {
            "grad_norm": grad_norm,
            "critic_loss": critic_loss.item(),
            "actor_loss": actor_loss.item(),
            "q_value": q.mean().item(),
            "entropy": -logp.mean().item(),
            "alpha": alpha.item(),
        }

    def _sample(self, observation: SteeringObservation, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        draws = torch.randn(len(observation.vector), self.actor.noise_size, generator=generator)
        return self.actor.sample(observation, draws.to(observation.vector.device))

    @torch.no_grad()
    def _update_targets(self) -> None:
        for target, weight in zip(self.target_critics.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(weight, self._polyak)
