"""Finding a checkpoint's files, and filling a network from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vla_rl.config import schema
from vla_rl.config.options import Options, OptionsT
from vla_rl.errors import MissingStatistics, UserError, name_some
from vla_rl.files import read_json
from vla_rl.model_files import hub
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.model_files.weights import EXPLORATION_FILE, Weights
from vla_rl.policies.base import Policy, set_parameter
from vla_rl.policies.options import StatisticsOptions

# Where an adapter and its merge keep files that the base lacked and the user named.
TOKENIZER_FILE, STATISTICS_FILE = "paligemma_tokenizer.model", "norm_stats.json"


def find_folder(name: str | Path) -> Path:
    """A local folder, or a hub model, which is downloaded to the hub's cache."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{path} is a file. Name the checkpoint's folder.")
    if not hub.is_hub_name(name):
        raise UserError(
            f"There is no folder {path}. A checkpoint is a folder, or a hub name such as openvla/openvla-7b."
        )
    return hub.download(name)


def refuse_options(options: schema.Policy, what: str, *accepted: str) -> None:
    """Refuse the families' keys that would have no effect on `what`, which takes only the `accepted` ones."""
    for key in options.foreign_keys(Options):
        if key not in accepted:
            raise UserError(f"policy.{key} does not apply to {what}. Remove it.")


def leave_unread(policy: Policy, dtype: str) -> None:
    """Make every parameter a frozen one on the meta device, of the dtype that it will be read as."""
    policy.dtype = getattr(torch, dtype)
    for name, parameter in list(policy.named_parameters()):
        own = torch.float32 if policy.keeps_float32(name) else policy.dtype
        set_parameter(policy, name, torch.empty(parameter.shape, dtype=own, device="meta"), trainable=False)


@dataclass(frozen=True)
class Source:
    """All that a family's loader is given."""

    folder: Path
    weights: Weights
    options: schema.Policy
    suite: str | None  # where the policy will run, if that is known
    device: torch.device
    adapter_folder: Path | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        return read_json(path) if path.exists() else {}

    def find(self, name: str) -> Path | None:
        """An adapter's file comes before the base's."""
        folders = [folder for folder in (self.adapter_folder, self.folder) if folder]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def accept_options(self, what: str, *names: str) -> None:
        refuse_options(self.options, f"{what}, which {self.folder} holds", *names)

    def parse_options(self, model: type[OptionsT]) -> OptionsT:
        """Return the `policy.*` keys of a family's model, validated by it."""
        return self.options.parse_options(model, f"policy.* for {self.folder}")

    def choose_statistics(self, keys: Sequence[str], own: Sequence[str], shared: Sequence[str] = ()) -> str:
        """The key that was named, else the suite's, else (with no suite) the only one of the checkpoint's `own`.

        `shared` are further keys that belong to this suite.
        """
        stats_key = self.parse_options(StatisticsOptions).stats_key
        named = stats_key or self.suite
        if named is None and len(own) == 1:
            return own[0]
        wanted = [named, f"{named}_no_noops", *([] if stats_key else shared)]
        if found := [key for key in wanted if key in keys]:
            return str(found[0])
        problem = f"has no action statistics for '{named}'" if named else "has several sets of action statistics"
        raise MissingStatistics(f"{self.folder} {problem}. Set policy.stats_key to one of: {', '.join(keys)}.")

    def fill(self, policy: Policy, ignored: Collection[str] = ()) -> None:
        """Give weights to a policy whose parameters are on the meta device. The files must match it exactly, apart
        from tensors whose names start with one of `ignored`. For the meta device, the weights are left unread."""
        wanted = {policy.stored_name(name): tensor.shape for name, tensor in policy.named_parameters()}
        specs = self.weights.specs
        if missing := wanted.keys() - specs.keys():
            raise UserError(
                f"{self.folder} is missing the tensors {name_some(missing)}. It is incomplete, or not {policy.family}."
            )
        if unexpected := [key for key in specs if key not in wanted and not key.startswith(tuple(ignored))]:
            raise UserError(
                f"{self.folder} holds tensors that are unexpected in {policy.family}: {name_some(unexpected)}."
            )
        for key, shape in wanted.items():
            if specs[key].shape != shape:
                raise UserError(
                    f"{self.folder}: {key} has the shape {list(specs[key].shape)}, where {list(shape)} was expected."
                )
        policy.weights = self.weights
        leave_unread(policy, self.options.dtype)
        if self.device.type != "meta":
            policy.read_weights(self.device)

    def explore_with(self, policy: Policy, module: nn.Module) -> None:
        """Give a filled policy its learned noise, as an earlier run left it if there is one of this kind."""
        if path := self.find(EXPLORATION_FILE):
            file = SafetensorsFile(path)
            shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
            if shapes == {key: spec.shape for key, spec in file.specs.items()}:
                module.load_state_dict({key: file.read(key) for key in file.specs})
        policy.exploration = module.to(policy.device).requires_grad_(False)
