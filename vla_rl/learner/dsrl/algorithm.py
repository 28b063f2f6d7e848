"""Each iteration's chunks join a replay buffer, and soft actor-critic learns from that which noise to start from."""

import math
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.errors import UserError, name_some
from vla_rl.learner.algorithm import Algorithm, AlgorithmSettings, NetworkLoader, UpdateResult
from vla_rl.learner.dsrl.options import DsrlOptions
from vla_rl.learner.dsrl.replay import TransitionBuffer, episode_rows
from vla_rl.learner.dsrl.update import SoftActorCritic
from vla_rl.learner.optimizer import Optimizer
from vla_rl.model_files.card import SteeringConfig
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.flow import FlowPolicy
from vla_rl.policies.quantization import quantize_frozen_layers
from vla_rl.policies.steering import Steering
from vla_rl.rewards.experience import Experience
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.collector import Progress
from vla_rl.runtime.random_streams import Stream

_UNREAD_LEARNER_KEYS = {"epochs", "minibatches", "chunk_share", "schedule", "final_lr_ratio", "reuse_vision"}


class Dsrl(Algorithm):
    options = DsrlOptions

    def __init__(self, settings: AlgorithmSettings) -> None:
        super().__init__(settings)
        self._options = settings.algo.parse_options(DsrlOptions, "algo.* for dsrl")
        self.replay = TransitionBuffer(self._options.replay_size)
        self._updates_done = torch.tensor(0)  # a tensor, so that resuming can write into it

    def describe(self) -> str:
        return "dsrl, which trains only a small network that chooses the policy's noise"

    def describe_own_batches(self, max_rows: int) -> str:
        return f"up to {self._count_steps(max_rows)} steps draw {self._options.batch_size} each from the replay buffer"

    def warnings(self) -> list[str]:
        settings = self.settings
        on_policy_keys = type(settings.algo).model_fields.keys() - {"name", "gamma"}
        changed_keys = {
            "algo": settings.algo.model_dump(include=on_policy_keys, exclude_defaults=True),
            "learner": settings.learner.model_dump(include=_UNREAD_LEARNER_KEYS, exclude_defaults=True),
            "rollout": settings.rollout.model_dump(include={"keep_iterations"}, exclude_defaults=True),
            "critic": settings.critic.model_dump(exclude_defaults=True),
            "prime": {"weight"} if settings.prime.weight else (),
            "tune": settings.tuning.tune.model_dump(exclude_defaults=True),
            "lora": settings.tuning.lora.model_dump(exclude_defaults=True),
        }
        unread = [f"{section}.{key}" for section, keys in changed_keys.items() for key in keys]
        return [f"algo.name=dsrl does not read {name_some(unread)}."] if unread else []

    def check_policy(self, policy: Policy) -> None:
        if not isinstance(policy, FlowPolicy):
            raise UserError(
                f"DSRL chooses a flow policy's noise, and this {policy.family} policy has none. Use pi0, pi0.5 or "
                "SmolVLA, or make a compact or vlm policy with policy.head=flow."
            )
        if self._options.pixels and not policy.view.cameras:
            raise UserError("algo.pixels needs a policy that reads a camera. Unset it.")

    def build_agent(self, networks: NetworkLoader) -> Agent:
        policy = networks.load_policy()
        self.check_policy(policy)
        assert isinstance(policy, FlowPolicy)
        policy.truncate(self.settings.rollout.top_k, self.settings.rollout.top_p)  # which refuses them
        quantize_frozen_layers(policy)

        options = self._options
        config = SteeringConfig(noise_bound=options.noise_bound, hidden_size=options.hidden_size, pixels=options.pixels)
        torch.manual_seed(self.settings.seed)
        policy.noise_steering = Steering(config, policy.feature_size, policy.state_size, policy.width)
        agent = Agent(policy).eval()
        agent.stores_features = True
        return agent

    def make_optimizers(self, agent: Agent) -> dict[str, Optimizer]:
        """The critics are made here, and are no part of the agent, since acting does not need them."""
        policy = agent.policy
        assert policy.noise_steering
        torch.manual_seed(self.settings.seed + 1)
        self.sac = SoftActorCritic(policy.noise_steering, self._options, self.settings.algo.gamma, policy.device)
        parameters = {
            "policy": agent.trainable(),
            "critic": dict(self.sac.critics.named_parameters(prefix="critic")),
            "alpha": {"alpha": self.sac.log_alpha},
        }
        learner = self.settings.learner
        rates = {"policy": learner.lr, "critic": learner.value_lr, "alpha": learner.value_lr}
        return {name: Optimizer(owned, rates, learner, self.ranks) for name, owned in parameters.items()}

    def update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        new_transitions = self._remember(experience)
        is_warmup = len(self.replay) < self._options.warmup_transitions
        steps = 0 if is_warmup else self._count_steps(new_transitions)
        metrics = self._train(steps, experience.iteration, progress)
        metrics["replay_warmup"] = is_warmup
        # Until something is earned, all noise is equally bad. That may rightly take a while, but not for ever.
        has_signal = self.replay.has_reward() and metrics["optimizer_steps"] > 0
        return UpdateResult(metrics, learned=has_signal or (is_warmup and new_transitions > 0))

    def trial_update(self, experience: Experience, buffer: ReplayBuffer, progress: Progress) -> UpdateResult:
        steps = self._count_steps(self._remember(experience))
        return UpdateResult(self._train(steps, experience.iteration, progress), learned=steps > 0)

    def _count_steps(self, new_transitions: int) -> int:
        return math.ceil(self._options.updates_per_transition * new_transitions)

    def _remember(self, experience: Experience) -> int:
        """Add an iteration's episodes to the replay buffer, and return how many transitions they have."""
        policy = self.model.agent.policy
        assert isinstance(policy, FlowPolicy)
        played = [index for index, trajectory in enumerate(experience.trajectories) if trajectory.chunks]
        episodes = [episode_rows(experience, index, policy) for index in played]
        self.replay.add(episodes)
        return sum(len(rows) - 1 for rows in episodes)

    def _train(self, steps: int, iteration: int, progress: Progress) -> dict[str, float]:
        if steps and not self._updates_done:
            self.sac.standardize_by(self.replay.vectors())
        rng = np.random.default_rng([self.settings.seed, iteration, Stream.SAC_BATCHES])
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))

        step_metrics = []
        for step in range(steps):
            batch = self.replay.sample(self._options.batch_size, generator, self.model.agent.policy.device)
            metrics = self.sac.step(batch, self.optimizers, generator)
            if metrics:
                step_metrics.append(metrics)
            progress(step + 1, steps)
        self._updates_done += steps

        keys = step_metrics[0] if step_metrics else ()
        means = {key: fmean(metrics[key] for metrics in step_metrics) for key in keys}
        return means | {"optimizer_steps": len(step_metrics), "transitions": len(self.replay)}

    # What a save holds.

    @property
    def buffer_columns(self) -> tuple[str, ...]:
        return ()  # the replay buffer keeps what it needs, in far less room than the frames take

    def state(self) -> dict[str, dict[str, Tensor]]:
        states = super().state()
        states["critic"] |= self.sac.target_critics.state_dict(prefix="target/")
        states["critic"]["updates_done"] = self._updates_done
        return states

    def export_rows(self, buffer: ReplayBuffer) -> dict[str, Tensor]:
        return {} if self.replay.rows is None else dict(self.replay.rows.items())

    def restore_rows(self, buffer: ReplayBuffer, exports: list[dict[str, Tensor]]) -> None:
        self.replay.add([TensorDict(rows, [len(rows["earned"])]) for rows in exports])
