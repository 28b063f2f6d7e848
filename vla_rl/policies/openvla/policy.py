"""The three policies on OpenVLA's network: autoregressive tokens, OFT's parallel tokens and OFT's L1 head.

B is the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from vla_rl.policies.base import Decision, Inputs, Part
from vla_rl.policies.distributions import Gaussian, Tokens
from vla_rl.policies.openvla.base import OpenVlaPolicy, OpenVlaSettings
from vla_rl.policies.openvla.network import build_action_head, compute_logits


class _TokenPolicy(OpenVlaPolicy):
    """A policy that gives one token for each action value.

    The action tokens are the vocabulary's last `n_action_bins` ids, in reverse: the highest id is the lowest value. A
    choice counts from the first of these ids. That number of bin edges has one bin fewer between them, so the two
    lowest ids share the top value.
    """

    discrete = True

    def __init__(self, settings: OpenVlaSettings) -> None:
        super().__init__(settings)
        self._num_bins: int = settings.config["n_action_bins"]
        vocab_size = self.language_model.config.vocab_size - settings.config["pad_to_multiple_of"]
        self.ids = slice(vocab_size - self._num_bins, vocab_size)  # of the action tokens

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        num_centres = self._num_bins - 1
        bin_index = (num_centres - choice.numpy()).clip(max=num_centres - 1)
        bin_centre = -1 + (2 * bin_index + 1) / num_centres
        return self.settings.action_normalizer.unnormalize(bin_centre)

    def encode(self, normalized: Tensor) -> Tensor:
        """Return the choice that stands for normalised actions."""
        edges = torch.from_numpy(np.linspace(-1, 1, self._num_bins)).to(normalized.device)
        num_edges_below = torch.bucketize(normalized.double().clamp(-1, 1), edges, right=True)
        return self._num_bins - num_edges_below

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        choice = self.encode(self.targets(actions))
        return -self.score(inputs, choice, 1.0).logp.mean(-1)

    def _distribution(self, hidden: Tensor, temperature: float, scored: Tensor | None = None) -> Tokens:
        logits = compute_logits(self.language_model.lm_head, hidden, self.ids)
        return Tokens(logits, temperature, self.truncation, scored)

    def _sample_token_ids(self, hidden: Tensor, temperature: float, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Draw a token for each hidden state.

        As upstream, the greedy one is the best of the whole vocabulary, so it may not be an action token.
        """
        if temperature == 0:
            logits = compute_logits(self.language_model.lm_head, hidden, slice(None))
            return logits.argmax(-1)
        return self.ids.start + self._distribution(hidden, temperature).sample(rngs)

    def _decision(self, hidden: Tensor, choice: Tensor, temperature: float) -> Decision:
        """Score a choice, given the hidden states [B, chunk * action size, width] that predict it."""
        shape = (len(hidden), self.chunk, self.action_size)
        choice = choice.clamp(0, self._num_bins - 1).view(shape)
        distribution = self._distribution(hidden.view(*shape, -1), temperature, choice)
        return Decision.of(distribution, choice, hidden[:, 0])


class AutoregressivePolicy(_TokenPolicy):
    """The original OpenVLA, which decodes the tokens of a single action one after another."""

    family = "openvla"
    causal = True

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        embeddings, mask = self.prefix(inputs)
        cache = DynamicCache()
        hidden_states = []
        token_ids = []
        for _ in range(self.action_size):
            hidden = self.run_language_model(embeddings, mask, cache)[:, -1:].float()
            token_id = self._sample_token_ids(hidden, temperature, rngs)
            hidden_states.append(hidden)
            token_ids.append(token_id)
            embeddings = self.embed(token_id)
            mask = pad(mask, (0, 1), value=True)

        choice = torch.cat(token_ids, dim=1) - self.ids.start
        return self._decision(torch.cat(hidden_states, dim=1), choice, temperature)

    def features(self, inputs: Inputs) -> Tensor:
        prefix = self.prefix(inputs)
        return self.run_language_model(prefix.embeddings, prefix.mask)[:, -1].float()

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        # With teacher forcing, every token but the last is an input, and one pass predicts them all.
        suffix = self.embed(self.ids.start + choice[:, 0, :-1])
        hidden = self.action_hidden_states(inputs, suffix)
        return self._decision(hidden, choice, temperature)


class OftTokenPolicy(_TokenPolicy):
    """OpenVLA-OFT with the token head, which decodes all tokens of a chunk in one pass."""

    family = "openvla-oft"
    causal = False

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        hidden = self.read_slots(inputs)
        choice = self._sample_token_ids(hidden, temperature, rngs) - self.ids.start
        return self._decision(hidden, choice, temperature)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        return self._decision(self.read_slots(inputs), choice, temperature)


class OftContinuousPolicy(OpenVlaPolicy):
    """OpenVLA-OFT with the L1 head. Greedy actions are the head's output, and RL explores with noise around it."""

    family = "openvla-oft"
    causal = False

    def __init__(self, settings: OpenVlaSettings, distribution_class: type[Gaussian]) -> None:
        super().__init__(settings)
        self._distribution_class = distribution_class
        self.action_head = build_action_head(self.feature_size, self.action_size)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the normalised actions [B, chunk, action size], and the features for a value head."""
        hidden = self.read_slots(inputs)
        hidden_by_action = hidden.reshape(len(hidden), self.chunk, -1)
        return self.action_head["model"](hidden_by_action), hidden[:, 0]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        mean, features = self(inputs)
        distribution = self._distribution(mean, temperature)
        return Decision.of(distribution, distribution.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        mean, features = self(inputs)
        return Decision.of(self._distribution(mean, temperature), choice, features)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return self.settings.action_normalizer.unnormalize(choice.numpy())

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        predicted, _ = self(inputs)
        return (predicted - self.targets(actions)).abs().mean(-1)

    def part(self, name: str) -> Part | None:
        if name.startswith("language_model.lm_head"):  # the L1 head takes its place
            return None
        return super().part(name)

    def keeps_float32(self, name: str) -> bool:
        return name.startswith("action_head.")  # a bfloat16 output would be coarse beside the noise around it

    def _distribution(self, mean: Tensor, temperature: float) -> Gaussian:
        return self._distribution_class(mean, temperature * self.exploration())


def build_policy(
    settings: OpenVlaSettings, oft: bool, l1_head: bool, distribution_class: type[Gaussian]
) -> OpenVlaPolicy:
    """Build the right one of the three policies. Only that with the L1 head uses `distribution_class`."""
    if l1_head:
        return OftContinuousPolicy(settings, distribution_class)
    if oft:
        return OftTokenPolicy(settings)
    return AutoregressivePolicy(settings)
