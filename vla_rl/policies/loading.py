"""From a checkpoint's name to a policy."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vla_rl.config import schema
from vla_rl.config.parsing import validate
from vla_rl.config.recipes import is_run
from vla_rl.errors import UserError
from vla_rl.model_files.card import ModelCard, read_card
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Family
from vla_rl.policies.lora.adapter import Adapter, is_adapter
from vla_rl.policies.registry import extra_weight_files, family_options, find_family, open_weights
from vla_rl.policies.source import Source, find_folder
from vla_rl.runtime.devices import choose_device

_META = torch.device("meta")


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, and the adapter on top of it if there is one.

    In its methods, `given` holds the user's `policy.*` keys, and `suite` names where the policy will run, if known.
    """

    name: str  # of the model: an absolute path or a hub name
    folder: Path
    adapter: Adapter | None

    @classmethod
    def find(cls, path: str | Path, adapter_path: str | Path | None = None) -> "Checkpoint":
        """Open a model, a model with an adapter, or an adapter that knows its base."""
        folder = find_folder(path)
        if is_run(folder):
            raise UserError(f"{folder} is a run, not a checkpoint. Use {folder / 'latest' / 'merged'}.")
        adapter = Adapter(find_folder(adapter_path)) if adapter_path else None
        if is_adapter(folder):
            if adapter:
                raise UserError(f"{folder} is an adapter itself. Merge it before adding another.")
            adapter = Adapter(folder)
            path = adapter.base()
            try:
                folder = find_folder(path)
            except UserError as error:
                raise UserError(f"The base of the adapter {adapter.folder} was not found. {error}") from None
        if adapter:
            adapter.check(folder, open_weights(folder))
        is_local = Path(path).expanduser().is_dir()
        name = str(folder.resolve()) if is_local else str(path)
        return cls(name, folder, adapter)

    @classmethod
    def trainable(cls, path: str) -> "Checkpoint":
        """Open a checkpoint that new adapters can name as their base."""
        checkpoint = cls.find(path)
        if checkpoint.adapter:
            raise UserError(f"{path} is an adapter. Train on its merged model, which `vla-rl merge` writes.")
        return checkpoint

    @property
    def card(self) -> ModelCard:
        if self.adapter and self.adapter.card.base:
            return self.adapter.card
        return read_card(self.folder)

    def fingerprint(self) -> str:
        fingerprint = open_weights(self.folder).fingerprint()
        if self.adapter:
            return f"{fingerprint}+{self.adapter.weights.fingerprint()}"
        return fingerprint

    def options(self, given: schema.Policy, suite: str | None) -> schema.Policy:
        """Return the keys that the checkpoint was trained with, overridden by those that the user set."""
        card = self.card
        recorded = dict(card.policy)
        if suite is not None and suite != card.suite and not card.has_own_robot:
            recorded.pop("stats_key", None)  # another suite's statistics are never used unasked
        chosen = given.model_dump(exclude_unset=True, exclude_none=True)
        if ":" in str(recorded.get("family")) and "family" not in chosen:  # a checkpoint does not get to choose code
            raise UserError(
                f"{self.folder} holds a plug-in family. To import it, set policy.family={recorded['family']}."
            )
        return validate(schema.Policy, recorded | chosen, str(self.folder))

    def source(self, given: schema.Policy, suite: str | None, device: torch.device = _META) -> Source:
        adapter_folder = self.adapter.home if self.adapter else None
        return Source(self.folder, open_weights(self.folder), self.options(given, suite), suite, device, adapter_folder)

    def family(self, given: schema.Policy, suite: str | None) -> Family:
        return find_family(self.source(given, suite))

    def meta_model(self, given: schema.Policy, suite: str | None) -> Policy:
        """Return the policy on the meta device: its files and options are checked, and its weights are not read."""
        return self.load(given, suite, _META)

    def load(self, given: schema.Policy, suite: str | None, device: torch.device) -> Policy:
        adapter = self.adapter
        if adapter and adapter.home != self.folder.resolve() and extra_weight_files(adapter.home):
            raise UserError(f"{adapter.folder} needs the heads in {adapter.home}. Load that folder, or merge first.")
        source = self.source(given, suite, device)
        family = find_family(source)
        policy = family.load(source, family_options(family, source))
        if not isinstance(policy, Policy) or not hasattr(policy, "weights"):
            raise UserError(
                f"{source.options.family or family.name} should return a vla_rl.policies.base.Policy, "
                "after calling source.fill on it."
            )
        self._apply_card(policy, source.options)
        if adapter and device.type != "meta":
            adapter.attach(policy)
        return policy.requires_grad_(False).eval()

    def _apply_card(self, policy: Policy, options: schema.Policy) -> None:
        """Tell the policy what is known of the robot that it was trained for."""
        card = self.card
        policy.robot = card.robot
        policy.allowed_mismatches = options.allow_mismatch
        policy.action_units = options.action_units or card.action_units or policy.action_units
        if card.square_frames:
            policy.view = replace(policy.view, keep_aspect=False)


def load_policy(
    path: str | Path,
    family: str | None = None,
    stats_key: str | None = None,
    adapter: str | Path | None = None,
    preset: str | None = None,
    tokenizer: str | Path | None = None,
    eval_transform: bool | None = None,
    device: str | torch.device = "cpu",
    dtype: str = "float32",
    **options: Any,
) -> Policy:
    """Load a published model, a merged one, or an adapter that knows its base, from a folder or by hub name.

    The arguments are the `policy.*` keys of a recipe. Those left as None take the value that the checkpoint was trained
    with here, or else the default; `eval_transform` is on by default.
    """
    keys = {
        **options,
        "family": family,
        "stats_key": stats_key,
        "preset": preset,
        "eval_transform": eval_transform,
        "tokenizer": tokenizer and str(tokenizer),
        "dtype": str(dtype).removeprefix("torch."),
    }
    given = validate(schema.Policy, {key: value for key, value in keys.items() if value is not None}, "load_policy")
    return Checkpoint.find(path, adapter).load(given, None, choose_device(str(device)))
