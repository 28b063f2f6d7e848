"""The three policies on OpenVLA's network: autoregressive tokens, OFT's parallel tokens and OFT's L1 head."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache

from vla_rl.errors import UserError
from vla_rl.policies.base import PAD, Decision, Inputs, Part, Policy, is_image_features
from vla_rl.policies.distributions import Gaussian, Tokens
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla.network import L1Head, Projector, TailMlp, VisionBackbone, language_model, output_rows
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec

_STOP = 2
_SPACE = 29871  # the bare space piece, which ended every prompt in training


@dataclass(frozen=True)
class OpenVlaSettings:
    config: dict[str, Any]  # config.json
    pixel_statistics: list[dict[str, Any]]
    tokenizer: Tokenizer
    view: View
    actions: Normalizer
    state: Normalizer | None = None
    chunk: int = 1
    film: bool = False
    stop_token: bool = True


class _OpenVla(Policy):
    """The sequence is BOS, patches, the state, padding, the prompt, then a tail that depends on the policy. With the
    padding in the middle, every row is read at the same places from the end."""

    causal: bool
    split_layers = (r"language_model\..*\.([qkv]|gate|up)_proj", r"language_model\..*\.(o|down)_proj")

    def __init__(self, settings: OpenVlaSettings) -> None:
        super().__init__()
        self.settings, self.view = settings, settings.view
        self.horizon = self.chunk = settings.chunk
        self.action_size, self.state_size = len(settings.actions), len(settings.state or ())
        self.language_model: Any = language_model(settings.config["text_config"], self.causal)
        self.perceives = not settings.film
        # From the prompt's last token to the stop token. Nothing reads the last layer's output before those.
        last = self.language_model.model.layers[-1]
        last.mlp = TailMlp(self.language_model.config, self.chunk * self.action_size + 2)
        self.feature_size = width = self.language_model.config.hidden_size
        self.vision_backbone = VisionBackbone(
            settings.config, settings.pixel_statistics, width if settings.film else None
        )
        self.projector = Projector(self.vision_backbone.width, 4 * self.vision_backbone.width, width, width)
        self.proprio_projector = Projector(self.state_size, width, width) if self.state_size else None

    def tokenize(self, instruction: str) -> list[int]:
        ids: list[int] = self.settings.tokenizer.encode(
            f"In: What action should the robot take to {instruction.lower()}?\nOut:"
        ).ids
        return [*ids, _SPACE]

    def embed(self, ids: Tensor) -> Tensor:
        return self.language_model.model.embed_tokens(ids)

    def perceive(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self.vision_backbone(images, None).to(self.dtype)

    def prefix(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Embeddings up to the end of the prompt, and the mask of those that are real."""
        real, order = (inputs.prompt[:, 1:] != PAD).sort(dim=1, stable=True)
        start, text = self.embed(inputs.prompt[:, :1]), self.embed(inputs.prompt[:, 1:].gather(1, order).clamp(min=0))
        language = None
        if self.settings.film:  # the mean of BOS, the prompt and the stop token
            total = start[:, 0] + (text * real[..., None]).sum(1) + self.embed(order.new_tensor(_STOP))
            language = total / (real.sum(1, keepdim=True) + 2)
        with self.autocast():
            images = inputs.images
            seen = [self.projector(images if is_image_features(images) else self.vision_backbone(images, language))]
            if self.proprio_projector and self.settings.state:
                seen.append(self.proprio_projector(self.settings.state.normalize(inputs.state).clamp(-1, 1))[:, None])
        embeddings = torch.cat([start, *seen, text], dim=1)
        return embeddings, pad(real, (embeddings.shape[1] - real.shape[1], 0), value=True)

    def transform(self, embeddings: Tensor, mask: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """Final hidden states, which are right from the prompt's last token on. `mask` covers the cached tokens too."""
        positions = (mask.cumsum(1) - 1)[:, -embeddings.shape[1] :]
        with self.autocast():
            output = self.language_model.model(
                inputs_embeds=embeddings,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=cache is not None,
            )
        return output.last_hidden_state

    def read_out(self, inputs: Inputs, tail: Tensor, count: int) -> Tensor:
        """`count` hidden states, from the prompt's last token on: each predicts the token after it."""
        embeddings, mask = self.prefix(inputs)
        hidden = self.transform(torch.cat([embeddings, tail], dim=1), pad(mask, (0, tail.shape[1]), value=True))
        return hidden[:, embeddings.shape[1] - 1 :][:, :count].float()

    def read_slots(self, inputs: Inputs) -> Tensor:
        """OFT's one pass, over an all-zero embedding for each value of the chunk and then the stop token."""
        count = self.chunk * self.action_size
        stop = self.embed(inputs.prompt.new_full((len(inputs.prompt), int(self.settings.stop_token)), _STOP))
        return self.read_out(inputs, pad(stop, (0, 0, count, 0)), count)

    def features(self, inputs: Inputs) -> Tensor:
        return self.read_slots(inputs)[:, 0]

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        super().check_robot(name, robot)
        if robot.gripper_columns != (self.action_size - 1,):
            raise UserError(f"{self.family} takes the last action value for the only gripper, and in {name} it is not.")

    def to_simulator(self, actions: np.ndarray) -> np.ndarray:
        """The policy's gripper runs from 0, closed, to 1, open."""
        return np.concatenate([actions[..., :-1], -np.sign(2 * actions[..., -1:] - 1)], axis=-1)

    def targets(self, actions: np.ndarray) -> Tensor:
        """The simulator's actions, normalised as in training."""
        own = np.concatenate([actions[..., :-1], (1 - actions[..., -1:]) / 2], axis=-1)
        normalised = self.settings.actions.normalize(torch.from_numpy(own).to(self.device))
        return normalised.nan_to_num().clamp(-1, 1)  # a constant value gives 0/0

    def part(self, name: str) -> Part | None:
        if found := re.match(r"vision_backbone\.(\w+)\.(.+)", name):
            last = len(getattr(self.vision_backbone, found[1]).blocks) - 1
            return None if found[2].startswith((f"blocks.{last}.", "norm.", "attn_pool.")) else "vision"
        if name.startswith(("language_model.lm_head", "action_head.")):
            return "head"
        return "language" if name.startswith(("language_model.model.", "projector.", "proprio_projector.")) else None

    def stored_name(self, name: str) -> str:
        return re.sub(r"(\.ls[12])\.gamma$", r"\1.scale_factor", name)

    def split_units(self) -> list[int]:
        return [self.language_model.config.num_key_value_heads]

    def blocks(self) -> list[nn.Module]:
        return [
            *(block for tower in self.vision_backbone.towers for block in tower.blocks[:-1]),
            *self.language_model.model.layers,
        ]


class _TokenPolicy(_OpenVla):
    """Actions are the vocabulary's last `bins` ids, in reverse: the highest id is the lowest value. A choice counts
    from the first of them. There are `bins` edges but one centre fewer, so the two lowest ids share the top value."""

    discrete = True

    def __init__(self, settings: OpenVlaSettings) -> None:
        super().__init__(settings)
        self._bins: int = settings.config["n_action_bins"]
        end = self.language_model.config.vocab_size - settings.config["pad_to_multiple_of"]
        self.ids = slice(end - self._bins, end)

    def distribution(self, hidden: Tensor, temperature: float, scored: Tensor | None = None) -> Tokens:
        return Tokens(output_rows(self.language_model.lm_head, hidden, self.ids), temperature, self.truncation, scored)

    def draw(self, hidden: Tensor, temperature: float, rngs: Sequence[np.random.Generator]) -> Tensor:
        """Token ids. As upstream, the greedy one is the best of the whole vocabulary, and may be no action."""
        if temperature == 0:
            return output_rows(self.language_model.lm_head, hidden, slice(None)).argmax(-1)
        return self.ids.start + self.distribution(hidden, temperature).sample(rngs)

    def decide(self, hidden: Tensor, choice: Tensor, temperature: float) -> Decision:
        shape = (len(hidden), self.chunk, self.action_size)
        choice = choice.clamp(0, self._bins - 1).view(shape)
        return Decision.of(self.distribution(hidden.view(*shape, -1), temperature, choice), choice, hidden[:, 0])

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        interval = (self._bins - 1 - choice.numpy()).clip(max=self._bins - 2)
        return self.settings.actions.unnormalize(-1 + (2 * interval + 1) / (self._bins - 1))

    def encode(self, normalised: Tensor) -> Tensor:
        edges = torch.from_numpy(np.linspace(-1, 1, self._bins)).to(normalised.device)
        return self._bins - torch.bucketize(normalised.double().clamp(-1, 1), edges, right=True)

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        return -self.score(inputs, self.encode(self.targets(actions)), 1.0).logp.mean(-1)


class AutoregressivePolicy(_TokenPolicy):
    family = "openvla"
    causal = True

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        (embeddings, mask), cache, states, ids = self.prefix(inputs), DynamicCache(), [], []
        for _ in range(self.action_size):
            states.append(self.transform(embeddings, mask, cache)[:, -1:].float())
            ids.append(self.draw(states[-1], temperature, rngs))
            embeddings, mask = self.embed(ids[-1]), pad(mask, (0, 1), value=True)
        return self.decide(torch.cat(states, dim=1), torch.cat(ids, dim=1) - self.ids.start, temperature)

    def features(self, inputs: Inputs) -> Tensor:
        return self.transform(*self.prefix(inputs))[:, -1].float()

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        given = self.embed(self.ids.start + choice[:, 0, :-1])
        return self.decide(self.read_out(inputs, given, self.action_size), choice, temperature)


class OftTokenPolicy(_TokenPolicy):
    family = "openvla-oft"
    causal = False

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        hidden = self.read_slots(inputs)
        return self.decide(hidden, self.draw(hidden, temperature, rngs) - self.ids.start, temperature)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        return self.decide(self.read_slots(inputs), choice, temperature)


class LearnedScale(nn.Module):
    """One scale for each of an action's values."""

    def __init__(self, action_size: int, initial: float) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.full((action_size,), math.log(initial)))

    def forward(self) -> Tensor:
        return self.log_scale.exp()


class OftContinuousPolicy(_OpenVla):
    """For RL, noise is put around the L1 head's output. Greedy actions are that output itself."""

    family = "openvla-oft"
    causal = False

    def __init__(self, settings: OpenVlaSettings, noise: type[Gaussian]) -> None:
        super().__init__(settings)
        self._noise = noise
        self.action_head = nn.ModuleDict({"model": L1Head(self.feature_size, self.action_size)})

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Normalised actions and features."""
        hidden = self.read_slots(inputs)
        return self.action_head["model"](hidden.reshape(len(hidden), self.chunk, -1)), hidden[:, 0]

    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        mean, features = self(inputs)
        distribution = self._noise(mean, temperature * self.exploration())
        return Decision.of(distribution, distribution.sample(rngs), features)

    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        mean, features = self(inputs)
        return Decision.of(self._noise(mean, temperature * self.exploration()), choice, features)

    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        return self.settings.actions.unnormalize(choice.numpy())

    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        return (self(inputs)[0] - self.targets(actions)).abs().mean(-1)

    def part(self, name: str) -> Part | None:
        return None if name.startswith("language_model.lm_head") else super().part(name)

    def keeps_float32(self, name: str) -> bool:
        return name.startswith("action_head.")  # a bfloat16 output would be coarse beside the noise around it
