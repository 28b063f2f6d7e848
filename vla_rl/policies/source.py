"""Finding a checkpoint's files, and filling a network from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.policies.base import Policy
from vla_rl.policies.weights import Weights


def find_folder(name: str | Path) -> Path:
    """A local folder, or a hub model, which is downloaded to the hub's cache."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{path} is a file. Name the checkpoint's folder.")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.parent.is_dir():
        raise UserError(
            f"There is no folder {path}. A checkpoint is a folder, or a hub name such as openvla/openvla-7b."
        )
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name)))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(
            f"'{name}' is not a folder, and could not be downloaded from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, the network and `hf auth login`."
        ) from None


def name_some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


@dataclass(frozen=True)
class Source:
    """All that a family's loader is given."""

    folder: Path
    options: schema.Policy
    suite: str | None  # where the policy will run, if that is known
    device: torch.device

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @cached_property
    def weights(self) -> Weights:
        return Weights.of_model(self.folder)

    def fill(self, policy: Policy) -> None:
        """Give a policy that was built on the meta device its weights. The files must match it exactly."""
        wanted = {policy.stored_name(name): (name, tensor.shape) for name, tensor in policy.named_parameters()}
        stored = self.weights.stored
        if missing := wanted.keys() - stored.keys():
            raise UserError(
                f"{self.folder} lacks the tensors {name_some(missing)}. It is incomplete, or not {policy.family}."
            )
        if unexpected := stored.keys() - wanted.keys():
            raise UserError(
                f"{self.folder} holds tensors that {policy.family} has no place for: {name_some(unexpected)}."
            )
        for key, (_, shape) in wanted.items():
            if stored[key].shape != shape:
                raise UserError(
                    f"{self.folder}: {key} is {list(stored[key].shape)}, but config.json implies {list(shape)}."
                )
        if self.device.type == "meta":
            return
        dtype = getattr(torch, self.options.dtype)
        for key, (name, _) in wanted.items():
            owner, _, attribute = name.rpartition(".")
            tensor = self.weights.read(key).to(self.device, dtype)
            setattr(policy.get_submodule(owner), attribute, nn.Parameter(tensor, requires_grad=False))
