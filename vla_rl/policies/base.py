"""What every policy family offers. B is the batch, K the actions of a chunk and D the values of an action."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import Box
from vla_rl.model_files.weights import Weights
from vla_rl.policies.distributions import Distribution, Truncation
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec

Part = Literal["vision", "language", "head"]
PAD = -1  # fills prompts on the right, whatever the family's own padding token is


class Inputs(NamedTuple):
    images: Tensor  # uint8 [B, cameras, height, width, 3] after the policy's view, or what `perceive` made of them
    state: Tensor  # float32 [B, state size], as the simulator gives it
    prompt: Tensor  # int64 [B, length]

    @classmethod
    def of(cls, queries: Sequence["Query"]) -> "Inputs":
        images, states = np.stack([one.images for one in queries]), np.stack([one.state for one in queries])
        prompts = nn.utils.rnn.pad_sequence([one.prompt for one in queries], batch_first=True, padding_value=PAD)
        return cls(torch.from_numpy(images), torch.from_numpy(states).float(), prompts)

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(tensor.to(device) for tensor in self))


class Query(NamedTuple):
    """One checked observation, for `predict_batch`."""

    images: np.ndarray
    state: np.ndarray
    prompt: Tensor
    noise: np.ndarray


class Decision(NamedTuple):
    choice: Tensor  # [B, ...]: what was drawn, in the form that `score` and `decode` take
    logp: Tensor  # float32 [B, K, D]
    entropy: Tensor  # float32 [B, K, D]
    features: Tensor  # [B, feature_size], for a value head; they do not depend on the choice

    @classmethod
    def of(cls, distribution: Distribution, choice: Tensor, features: Tensor) -> "Decision":
        return cls(choice, distribution.log_prob(choice), distribution.entropy(), features)


def is_image_features(images: Tensor) -> bool:
    """Whether `Inputs.images` holds what `Policy.perceive` returned. Frames are uint8, and features floating point."""
    return images.is_floating_point()


def set_parameter(root: nn.Module, name: str, values: Tensor, trainable: bool) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(owner), attribute, nn.Parameter(values, requires_grad=trainable))


class Policy(nn.Module, ABC):
    """A network and its action distribution. LoRA, the value head and sharding are applied from outside."""

    family: ClassVar[str]
    view: View
    weights: Weights  # the files that it is read from
    horizon: int  # actions predicted
    chunk: int  # how many of them are executed and scored: K
    action_size: int
    feature_size: int
    discrete: ClassVar[bool] = False  # whether actions are tokens
    # For tensor parallelism: patterns of linear layers that are split by output, and of those that then sum the parts.
    split_layers: ClassVar[tuple[str, str] | None] = None
    perceives: bool = False  # whether the towers read nothing but the images, so that it has `perceive`
    state_size: int = 0  # 0 when the state is not read

    def __init__(self) -> None:
        super().__init__()
        self.dtype = torch.float32
        self.register_buffer("_here", torch.empty(0, device="cpu"), persistent=False)
        self.truncation = Truncation()  # for `Tokens`
        self.stats_key: str | None = None
        self.exploration = nn.Module()  # learned noise for RL: always trained, and no part of the published layout
        self.borrowed_files: dict[str, Path] = {}  # needed but not in the checkpoint's folder, by the name to save as

    @abstractmethod
    def tokenize(self, instruction: str) -> list[int]: ...

    @abstractmethod
    def act(self, inputs: Inputs, temperature: float, rngs: Sequence[np.random.Generator]) -> Decision:
        """Draw a chunk for each row, from that row's generator. Temperature 0 is greedy."""

    @abstractmethod
    def score(self, inputs: Inputs, choice: Tensor, temperature: float) -> Decision:
        """What `act` would report now, had it drawn `choice`."""

    @abstractmethod
    def decode(self, choice: Tensor, state: np.ndarray) -> np.ndarray:
        """Un-normalised actions [B, horizon, D], in the checkpoint's own convention."""

    @abstractmethod
    def imitation_loss(self, inputs: Inputs, actions: np.ndarray) -> Tensor:
        """[B, horizon] losses for demonstrated actions [B, horizon, D], given in the simulator's convention."""

    @abstractmethod
    def part(self, name: str) -> Part | None:
        """Where a parameter or module belongs, for `tune.*`. None for those that never train."""

    def features(self, inputs: Inputs) -> Tensor:
        """Those of a `Decision`, for a network that only judges. Override it to skip the work of choosing."""
        return self.act(inputs, 0.0, [np.random.default_rng(0)] * len(inputs.images)).features

    def perceive(self, images: Tensor) -> Tensor:
        """The vision towers' output, in floating point. `act` and `score` take it in place of the images."""
        raise NotImplementedError

    def truncate(self, top_k: int | None, top_p: float | None) -> None:
        if (top_k or top_p) and not self.discrete:
            raise UserError(f"top_k and top_p choose among tokens, and this {self.family} policy has none. Unset them.")
        self.truncation = Truncation(top_k, top_p)

    def keeps_float32(self, name: str) -> bool:
        """Whether a frozen parameter is exempt from `policy.dtype`."""
        return False

    def autocast(self) -> torch.autocast:
        """Lets float32 trainable weights work beside frozen bfloat16 ones."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def check_robot(self, name: str, robot: RobotSpec) -> None:
        """Refuse the robot of a suite or dataset, `name`, if this policy cannot drive it."""
        self.view.check(robot)
        self.check_fits(name, robot.action_size, robot.state_size)

    def check_fits(self, name: str, action_size: int, state_size: int) -> None:
        if self.action_size != action_size or self.state_size not in (0, state_size):
            raise UserError(
                f"This policy has {self.action_size} action and {self.state_size} state values, but {name} "
                f"has {action_size} and {state_size}. It was made for another robot."
            )

    def to_simulator(self, actions: np.ndarray) -> np.ndarray:
        return actions

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are sharded and recomputed one by one."""
        return []

    def stored_name(self, name: str) -> str:
        """What the checkpoint's files call this parameter or module."""
        return name

    @property
    def device(self) -> torch.device:
        """Where it computes. Its weights may be elsewhere: offloaded, or still unread."""
        return self.get_buffer("_here").device

    def split_units(self) -> list[int]:
        """Counts, such as of attention heads, that tensor parallelism has to divide evenly."""
        return []

    def read_weight(self, name: str, box: Box = ()) -> Tensor:
        return self.weights.read(self.stored_name(name.replace(".base_layer.", ".")), box)

    def read_weights(self, device: torch.device) -> None:
        """Read the parameters that are still on the meta device, one by one, and move the rest."""
        for name, parameter in list(self.named_parameters()):
            if parameter.is_meta:
                set_parameter(self, name, self.read_weight(name).to(device, parameter.dtype), parameter.requires_grad)
        self.to(device)

    def prompts(self, instructions: Sequence[str]) -> Tensor:
        rows = [torch.tensor(self.tokenize(instruction)) for instruction in instructions]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)

    @torch.no_grad()
    def predict(
        self,
        images: Sequence[np.ndarray],
        instruction: str,
        state: np.ndarray | None = None,
        noise: np.ndarray | None = None,
    ) -> np.ndarray:
        """The greedy chunk [horizon, D] for upright uint8 images, scene first: un-normalised, before any gripper rule.

        Images and state that the checkpoint does not read are ignored. `noise` is for flow policies.
        """
        return self.predict_batch([self.query(images, instruction, state, noise)])[0]

    @torch.no_grad()
    def predict_batch(self, queries: Sequence[Query]) -> np.ndarray:
        noise = torch.from_numpy(np.stack([one.noise for one in queries])).to(self.device)
        choice = self.greedy(Inputs.of(queries).to(self.device), noise)
        return self.decode(choice.cpu(), np.stack([one.state for one in queries]))

    def starting_noise(self, given: np.ndarray | None) -> np.ndarray:
        """What even a greedy choice depends on. Only flow policies have any."""
        return np.zeros(0, np.float32)

    def greedy(self, inputs: Inputs, noise: Tensor) -> Tensor:
        return self.act(inputs, 0.0, [np.random.default_rng(0)] * len(noise)).choice

    def observe(self, images: Sequence[np.ndarray], instruction: str, state: np.ndarray | None = None) -> Inputs:
        """A batch of one."""
        return Inputs.of([self.query(images, instruction, state)])

    def query(
        self,
        images: Sequence[np.ndarray],
        instruction: str,
        state: np.ndarray | None = None,
        noise: np.ndarray | None = None,
    ) -> Query:
        cameras = self.view.cameras
        arrays = [np.asarray(image) for image in images]
        if len(arrays) < len(cameras) or any(a.dtype != np.uint8 or a.shape[2:] != (3,) or not a.size for a in arrays):
            raise UserError(f"This policy takes a list of uint8 images [height, width, 3]: {', '.join(cameras)}.")
        if self.state_size and (state is None or np.shape(state) != (self.state_size,)):
            raise UserError(f"This policy reads the robot's state. Pass state= with {self.state_size} values.")
        values, noise = np.array(state if self.state_size else [], np.float64), self.starting_noise(noise)
        if not (np.isfinite(values).all() and np.isfinite(noise).all()):
            raise UserError("The state or the noise is not finite.")
        frames = np.stack([self.view.apply(image) for image in arrays[: len(cameras)]])
        return Query(frames, values, self.prompts([instruction])[0], noise)
