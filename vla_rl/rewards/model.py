"""A learned reward: a policy's network under a small head, which reads an episode's last observations and instruction.

Its score is the probability of success: the logistic function of the head's mean output over those observations.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tensordict import TensorDict
from torch import Tensor

from vla_rl.config import schema
from vla_rl.config.parsing import Section, validate
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.files import check_format, read_json, write_json
from vla_rl.learner.sharding import Layout
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Inputs, Policy, set_parameter
from vla_rl.policies.card import Base
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.tensor_files import SafetensorsFile
from vla_rl.policies.tuning import make_trainable
from vla_rl.ranks import Ranks
from vla_rl.rewards.function import Rollout

FORMAT = 1
_SETTINGS_FILE, _TENSOR_FILE = "reward_model.json", "reward_model.safetensors"


class Settings(Section):
    format: int = FORMAT
    base: Base
    suite: str
    policy: schema.Policy
    tune: schema.Tune
    lora: schema.Lora
    frames: int
    stride: int  # actions between two of them
    validation: dict[str, float]


def make_judge(network: Policy, config: Config) -> Agent:
    torch.manual_seed(config.run.seed)
    make_trainable(network, config, judges=True)
    return Agent(network, critic=True).eval()


def last_frames(end: int, frames: int, stride: int) -> np.ndarray:
    """The first observation stands in for those that a short episode lacks."""
    return (end - stride * np.arange(frames)[::-1]).clip(min=0)


def write_model(folder: Path, settings: Settings, trained: dict[str, Tensor]) -> None:
    content = settings.model_dump(mode="json") | {"policy": settings.policy.model_dump(mode="json", exclude_unset=True)}
    write_json(folder / _SETTINGS_FILE, content)
    save_file(trained, folder / _TENSOR_FILE)


def read_settings(folder: Path) -> Settings:
    if not (path := folder / _SETTINGS_FILE).is_file():
        raise UserError(f"reward.model: {folder} has no {_SETTINGS_FILE}. `vla-rl train-reward` makes one.")
    check_format((content := read_json(path)).get("format"), FORMAT, path)
    return validate(Settings, content, str(path))


class RewardModel:
    """Making one checks it against the policy whose episodes it will see. `place` then reads and shards it."""

    def __init__(self, config: Config, policy: Policy) -> None:
        folder = Path(config.reward.model or "")
        self._settings = settings = read_settings(folder)
        base = Checkpoint.trainable(settings.base.locate(folder))
        if base.fingerprint() != settings.base.fingerprint:
            raise UserError(f"{folder} was trained on other weights than those now in {base.name}.")
        if ":" in (settings.policy.family or "") and settings.policy.family != config.policy.family:
            raise UserError(f"{folder} needs the plug-in {settings.policy.family}, which only policy.family may name.")
        self._network = base.outline(settings.policy, settings.suite)
        if (self._network.view, settings.stride) != (policy.view, policy.chunk):
            raise UserError(
                f"{folder} reads other images, or chunks of another length, than this policy's episodes have."
            )
        self._file = SafetensorsFile(folder / _TENSOR_FILE)
        self._config = config.model_copy(update={"tune": settings.tune, "lora": settings.lora})

    def place(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks, self._judge = ranks, make_judge(self._network, self._config)
        shapes = {name: parameter.shape for name, parameter in self._judge.trainable().items()}
        if shapes != {name: spec.shape for name, spec in self._file.specs.items()}:
            raise UserError(f"{self._file.path} does not fit the network that {_SETTINGS_FILE} describes.")
        for name in shapes:
            set_parameter(self._judge, name, self._file.read(name), trainable=False)
        self._layout = Layout(self._judge, self._config.learner, ranks.size, device)

    @torch.no_grad()
    def score(self, rollouts: Sequence[Rollout], instructions: Sequence[str]) -> list[float]:
        """Every rank must call it, each with its own episodes and all with the same list of possible instructions."""
        frames, size = self._settings.frames, max(1, self._config.learner.micro_batch // self._layout.peers)
        prompts = dict(zip(instructions, self._network.prompts(instructions), strict=True))
        rows = [(one, at) for one in rollouts for at in last_frames(len(one.states) - 1, frames, 1)]
        examples = self._ranks.join([(one.images[at].shape, one.states[at].shape) for one, at in rows[:1]])
        logits = [torch.zeros(0)]
        for first in range(0, size * math.ceil(max(self._ranks.gather(len(rows))) / size), size):
            images, states = np.zeros((size, *examples[0][0]), np.uint8), np.zeros((size, *examples[0][1]), np.float32)
            prompt = prompts[instructions[0]].repeat(size, 1)
            for row, (one, at) in enumerate(rows[first : first + size]):
                images[row], states[row], prompt[row] = one.images[at], one.states[at], prompts[one.instruction]
            batch = TensorDict({"images": images, "state": states, "prompt": prompt}, size).to(self._network.device)
            batch = self._layout.pool(batch)
            logits.append(self._layout.own(self._judge.appraise(Inputs(*(batch[key] for key in Inputs._fields)))).cpu())
        scores = torch.cat(logits)[: len(rows)].view(-1, frames).mean(1).sigmoid()
        if not scores.isfinite().all():
            raise UserError(f"The scores from {self._file.path} are not finite. Train it again, with a lower sft.lr.")
        return scores.tolist()
