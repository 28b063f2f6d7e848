"""pi0 and pi0.5 as policies. A choice is the whole denoising chain, so that training can rescore its steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vla_rl.errors import UserError
from vla_rl.policies.base import Decision, Inputs, Part, Policy
from vla_rl.policies.distributions import Gaussian, standard_normal
from vla_rl.policies.openpi.conventions import DELTA_COLUMNS, Conventions, Statistics
from vla_rl.policies.openpi.flow import NoiseHead, sde_step
from vla_rl.policies.openpi.network import Naming, Prefix, run_expert, run_prefix, run_tower
from vla_rl.policies.openpi.prompts import Prompter
from vla_rl.sim.protocol import View


class Context(NamedTuple):
    """What every denoising step of a batch shares."""

    prefix: Prefix
    state: Tensor  # normalised, and padded to the network's width

    @property
    def features(self) -> Tensor:
        return torch.cat([self.prefix.mean, self.state], dim=1)


class Pi0Policy(Policy):
    """Explores by flow-SDE, in which one step of the chain is random, or with a `NoiseHead` as its `exploration` by
    flow-noise, in which all are. The temperature multiplies the noise."""

    family = "pi0"
    has_state_token = perceives = True
    split_layers = (r".*\.mlp\.(gate_proj|up_proj|fc1)", r".*\.mlp\.(down_proj|fc2)")  # Gemma has one key head

    def __init__(
        self,
        network: Any,
        naming: Naming,
        view: View,
        prompter: Prompter,
        conventions: Conventions,
        statistics: Statistics,
        noise_level: float,
    ) -> None:
        super().__init__()
        self.network, self._naming, self.view, self.prompter = network, naming, view, prompter
        self._statistics, self._delta, self._noise_level = statistics, conventions.delta_actions, noise_level
        self.horizon, self.chunk, self.steps = conventions.horizon, conventions.chunk, conventions.flow_steps
        self.action_size, self.stats_key = len(statistics.actions), statistics.key
        self.state_size = len(statistics.state) if self.has_state_token or prompter.with_state or self._delta else 0
        self.width: int = network.config.max_action_dim
        self.feature_size = network.config.vlm_config.text_config.hidden_size + self.width

    def tokenize(self, instruction: str) -> list[int]:
        return self.prompter.start(instruction)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return run_tower(self.network, images).to(self.dtype)

    def context(self, inputs: Inputs) -> Context:
        state = self._statistics.state.normalise(inputs.state) if self.state_size else inputs.state[:, :0]
        with self.autocast():
            prefix = run_prefix(self.network, inputs.images, self.prompter.finish(inputs.prompt, state))
        return Context(prefix, pad(state, (0, self.width - state.shape[1])))

    def velocity(self, context: Context, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            return run_expert(self.network, context.prefix, context.state if self.has_state_token else None, x, time)

    def transition(self, context: Context, x: Tensor, step: Tensor, random: Tensor, temperature: float) -> Gaussian:
        """Where x goes at each row's `step`. `random` is each row's random step under flow-SDE."""
        velocity, hidden = self.velocity(context, x, 1 - step / self.steps)
        if isinstance(self.exploration, NoiseHead):
            return Gaussian(x - velocity / self.steps, temperature * self.exploration(hidden))
        return sde_step(x, velocity, step, self.steps, temperature * self._noise_level * (step == random))

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        return self._denoise(inputs, standard_normal(rngs, (self.horizon, self.width), self.device), temperature, rngs)

    def starting_noise(self, given: np.ndarray | None) -> np.ndarray:
        shape = (self.horizon, self.width)
        if given is None:
            return np.random.default_rng().standard_normal(shape, np.float32)
        if np.shape(given) not in (shape, (1, *shape)):
            raise UserError(f"noise should have the shape {list(shape)}, not {list(np.shape(given))}.")
        return np.asarray(given, np.float32).reshape(shape)

    def greedy(self, inputs: Inputs, noise: Tensor) -> Tensor:
        return self._denoise(inputs, noise, 0.0, [np.random.default_rng(0)] * len(noise)).choice

    def _denoise(
        self, inputs: Inputs, start: Tensor, temperature: float, rngs: Sequence[np.random.Generator]
    ) -> Decision:
        context, chain, transitions = self.context(inputs), [start], []
        random = torch.tensor([rng.integers(self.steps) for rng in rngs], device=self.device)
        for step in range(self.steps):
            transitions.append(self.transition(context, chain[-1], torch.full_like(random, step), random, temperature))
            chain.append(transitions[-1].sample(rngs))
        return self._decide(
            context, self.pack(torch.stack(chain, dim=1), random), list(zip(transitions, chain[1:], strict=True))
        )

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        context, (chain, random), rows = self.context(inputs), self.unpack(choice), torch.arange(len(choice))
        every = [torch.full_like(random, step) for step in range(self.steps)]
        steps = every if isinstance(self.exploration, NoiseHead) else [random]
        outcomes = [
            (self.transition(context, chain[rows, k], k, random, temperature), chain[rows, k + 1]) for k in steps
        ]
        return self._decide(context, choice, outcomes)

    def _decide(self, context: Context, choice: Tensor, outcomes: list[tuple[Gaussian, Tensor]]) -> Decision:
        """Steps without noise add nothing. Flow-noise takes the mean over the chain, its start included."""
        share = 1.0
        if isinstance(self.exploration, NoiseHead):
            start = self.unpack(choice)[0][:, 0]
            outcomes = [(Gaussian(torch.zeros_like(start), torch.ones_like(start)), start), *outcomes]
            share = 1 / (self.steps + 1)
        terms = torch.stack([torch.stack([law.log_prob(x), law.entropy()]) for law, x in outcomes])
        logp, entropy = share * terms.sum(0)[..., : self.chunk, : self.action_size]
        return Decision(choice, logp, entropy, context.features)

    def features(self, inputs: Inputs) -> Tensor:
        return self.context(inputs).features

    @staticmethod
    def pack(chain: Tensor, random: Tensor) -> Tensor:
        """A chain [B, steps + 1, horizon, width] and each row's random step, as one tensor."""
        return torch.cat([chain.flatten(1), random[:, None]], dim=1)

    def unpack(self, choice: Tensor) -> tuple[Tensor, Tensor]:
        return choice[:, :-1].unflatten(1, (-1, self.horizon, self.width)), choice[:, -1].long()

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        actions = self.unpack(choice)[0][:, -1, :, : self.action_size]
        return self._statistics.actions.restore(actions.numpy()) + self._offset(state)

    def _offset(self, state: np.ndarray) -> np.ndarray:
        offset = np.zeros((len(state), 1, self.action_size))
        if self._delta:
            offset[:, 0, :DELTA_COLUMNS] = state[:, :DELTA_COLUMNS]
        return offset

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        raw = torch.from_numpy(actions - self._offset(inputs.state.cpu().numpy())).to(self.device)
        target = pad(self._statistics.actions.normalise(raw), (0, self.width - self.action_size))
        time = 0.001 + 0.999 * torch.rand(len(target), device=self.device) ** (1 / 1.5)  # Beta(1.5, 1)
        noise = torch.randn_like(target)
        velocity, _ = self.velocity(self.context(inputs), target.lerp(noise, time[:, None, None]), time)
        return (velocity - (noise - target)).square().mean(-1)

    def part(self, name: str) -> Part | None:
        if not name.startswith("network.") or ".embed_tokens" in name:  # the embedding is stored under two names
            return None
        if name.startswith("network.model.vlm."):
            return "vision" if ".vision_tower." in name else "language"
        return "head"

    def keeps_float32(self, name: str) -> bool:
        gemma_norm = "norm." in name and ".vision_tower." not in name
        return gemma_norm or not name.startswith("network.model.")

    def stored_name(self, name: str) -> str:
        return self._naming(name.removeprefix("network."))

    def blocks(self) -> list[nn.Module]:
        # Not the VLM's last layer: the actions depend on its keys and values but not on its output, so FSDP, which
        # watches a block's output, would not gather its weights for the backward pass.
        vlm = self.network.model.vlm
        return [*vlm.vision_tower.encoder.layers, *vlm.language_model.layers[:-1], *self.network.model.dit.layers]


class Pi05Policy(Pi0Policy):
    family = "pi05"
    has_state_token = False
