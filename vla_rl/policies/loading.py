"""From a checkpoint's name to a policy."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vla_rl.config import schema
from vla_rl.config.parsing import validate
from vla_rl.config.recipes import is_run
from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files import hub, save_info
from vla_rl.model_files.card import FILE as CARD_FILE
from vla_rl.model_files.card import ModelCard, read_card
from vla_rl.model_files.shards import model_folder
from vla_rl.model_files.tensor_files import is_present
from vla_rl.model_files.weights import STEERING_FILE
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Family
from vla_rl.policies.flow import FlowPolicy
from vla_rl.policies.lora.adapter import Adapter, has_adapter_files, is_adapter
from vla_rl.policies.registry import (
    extra_weight_files,
    families,
    family_options,
    find_family,
    open_weights,
    recorded_options,
)
from vla_rl.policies.source import CONFIG_FILE, Source, find_folder, read_module_state
from vla_rl.policies.steering import Steering
from vla_rl.runtime.devices import choose_device
from vla_rl.sim.protocol import View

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
        adapter = Adapter(find_folder(adapter_path)) if adapter_path else None
        if adapter:
            path = adapter.with_revision(str(path))
        checkpoint = cls._open(path, adapter)
        if checkpoint.adapter and checkpoint.adapter.came_with(checkpoint.folder):
            warnings.warn(
                f"{checkpoint.adapter.folder} came with the weights in {checkpoint.folder}, and OpenVLA's trainers "
                "save those already merged. If so, the adapter is now applied twice: load that folder alone.",
                stacklevel=1,
            )
        return checkpoint

    @classmethod
    def base_of(cls, adapter: Adapter, path: str | None = None) -> "Checkpoint":
        """Open an adapter on the model `path`, or else on the one that it names."""
        if path:
            return cls._open(adapter.with_revision(path), adapter)
        path = adapter.base()
        try:
            folder = find_folder(path)
        except UserError as error:
            raise UserError(
                f"The base of the adapter {adapter.folder} was not found. {error} "
                "If it has moved, name it in `vla-rl merge --base`."
            ) from None
        return cls._in_folder(path, folder, adapter)

    @classmethod
    def _open(cls, path: str | Path, adapter: Adapter | None) -> "Checkpoint":
        folder = find_folder(path)
        if adapter is None and (folder / save_info.FILE).is_file() and is_adapter(folder / "adapter"):
            return cls._open(folder / "adapter", None)  # a run's save stands for its adapter
        if adapter is None and is_adapter(folder):
            return cls.base_of(Adapter(folder))
        if adapter is None and has_adapter_files(folder):
            warnings.warn(
                f"{folder} holds a model and an adapter, which is taken to be merged into it. If it is not, run "
                f"`vla-rl merge {folder} --base {folder} --force --out DIR`.",
                stacklevel=1,
            )
        return cls._in_folder(path, folder, adapter)

    @classmethod
    def _in_folder(cls, path: str | Path, folder: Path, adapter: Adapter | None) -> "Checkpoint":
        """Open the model that `path` was found to be in `folder`."""
        if is_run(folder):
            raise UserError(f"{folder} is a run, not a checkpoint. Use {folder / 'latest' / 'merged'}.")
        if is_adapter(folder):
            raise UserError(f"{folder} is an adapter itself. Merge it before adding another.")
        folder = model_folder(folder)
        if adapter:
            adapter.check(folder, open_weights(folder))
        is_on_hub = hub.is_hub_name(path) and not Path(path).is_dir()
        name = str(path) if is_on_hub else str(folder)
        return cls(name, folder, adapter)

    @classmethod
    def trainable(cls, path: str) -> "Checkpoint":
        """Open a checkpoint that new adapters can name as their base."""
        checkpoint = cls.find(path)
        if checkpoint.adapter:
            raise UserError(f"{path} is an adapter. Train on its merged model, which `vla-rl merge` writes.")
        if checkpoint.card.steering:
            raise UserError(
                f"{path} is steered, and its steering fits only these very weights. Train on the policy that it "
                "started from, or resume its run with more run.iterations."
            )
        return checkpoint

    @classmethod
    def to_train(cls, given: schema.Policy) -> "Checkpoint":
        """Open `policy.path` as `trainable` does. The family that is named may first refuse it by its config."""
        assert given.path
        family = families().get(str(given.family))
        if family and type(family).check_config is not Family.check_config:
            config_path = find_folder(given.path, only=[CONFIG_FILE]) / CONFIG_FILE
            if is_present(config_path):
                family.check_config(read_json(config_path), given.path)
        return cls.trainable(given.path)

    @property
    def card(self) -> ModelCard:
        if self.adapter and self.adapter.card.base:
            return self.adapter.card
        return read_model_card(self.folder)

    def fingerprint(self) -> str:
        fingerprint = open_weights(self.folder).fingerprint()
        if self.adapter:
            return f"{fingerprint}+{self.adapter.fingerprint()}"
        return fingerprint

    def options(self, given: schema.Policy, suite: str | None) -> schema.Policy:
        """Return the keys that the checkpoint was trained with, overridden by those that the user set."""
        card = self.card
        recorded = dict(card.policy)
        if suite in card.stats_keys:
            recorded["stats_key"] = card.stats_keys[suite]
        elif suite not in (None, card.suite) and not card.has_own_robot:
            recorded.pop("stats_key", None)  # another suite's statistics are never used unasked
        chosen = given.model_dump(exclude_unset=True, exclude_none=True)
        if ":" in str(recorded.get("family")) and "family" not in chosen:  # a checkpoint does not get to choose code
            raise UserError(
                f"{self.folder} holds a plug-in family. To import it, set policy.family={recorded['family']}."
            )
        return validate(schema.Policy, recorded | chosen, str(self.folder))

    def source(self, given: schema.Policy, suite: str | None, device: torch.device = _META) -> Source:
        weights = open_weights(self.folder)
        source = Source(self.folder, weights, self.options(given, suite), suite, device)
        if self.adapter is None:
            return source
        changes = self.adapter.changes(weights)
        changed_tensors = frozenset(name for name, change in changes.items() if not change.is_only_plain_lora)
        return replace(source, adapter_folder=self.adapter.home, changed_tensors=changed_tensors)

    def family(self, given: schema.Policy, suite: str | None) -> Family:
        return find_family(self.source(given, suite))

    def bare_view(self, given: schema.Policy, suite: str | None) -> View | None:
        """Return what a policy made of this model would see, if it is a bare one. Only imitation can make it act."""
        source = self.source(given, suite)
        family = find_family(source)
        return family.bare_view(source, family_options(family, source))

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
        self._warn_of_overridden_options(source.options)
        self._apply_card(policy, source.options)
        self.attach_trained(policy, with_adapter=device.type != "meta")
        return policy.requires_grad_(False).eval()

    def attach_trained(self, policy: Policy, with_adapter: bool = True) -> None:
        """Give a policy of this base the adapter and the steering. It does not change until both have been read."""
        steering = self._read_steering(policy)
        if self.adapter and with_adapter:
            self.adapter.attach(policy)
        policy.noise_steering = steering

    def _read_steering(self, policy: Policy) -> Steering | None:
        config = self.card.steering
        if config is None:
            return None
        path = (self.adapter.folder if self.adapter and self.adapter.card.base else self.folder) / STEERING_FILE
        if not isinstance(policy, FlowPolicy):
            raise UserError(f"{path} steers a flow policy, and this {policy.family} policy is none.")
        with torch.device("meta"):
            steering = Steering(config, policy.feature_size, policy.state_size, policy.width)
        steering.load_state_dict(read_module_state(path, steering), assign=True)
        return steering.to(policy.device, torch.float32).requires_grad_(False)

    def _warn_of_overridden_options(self, options: schema.Policy) -> None:
        """A recipe may hold a preset or a family that gives the weights another meaning. Numbers only tune them."""
        in_force = options.model_dump(mode="json", exclude_none=True)
        for key, recorded in self.card.policy.items():
            if isinstance(recorded, str) and in_force.get(key, recorded) != recorded:
                warnings.warn(
                    f"This checkpoint was trained with policy.{key}={recorded}, and is run with {in_force[key]}.",
                    stacklevel=1,
                )

    def _apply_card(self, policy: Policy, options: schema.Policy) -> None:
        """Tell the policy what is known of the robot and the prompt that it was trained for."""
        card = self.card
        policy.robot = card.robot
        policy.advantage_prompt = card.prompt_suffix
        policy.allowed_mismatches = options.allow_mismatch
        policy.action_units = options.action_units or card.action_units or policy.action_units
        if card.square_frames:
            policy.view = replace(policy.view, keep_aspect=False)


def read_model_card(folder: Path) -> ModelCard:
    """Read a model's card. One from another trainer gets the `policy.*` keys that this trainer's files record."""
    card = read_card(folder) if is_present(folder / CARD_FILE) else ModelCard()
    return card if card.policy else card.model_copy(update={"policy": recorded_options(folder)})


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
    quantization: str | None = None,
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
        "quantization": quantization,
    }
    given = validate(schema.Policy, {key: value for key, value in keys.items() if value is not None}, "load_policy")
    given.check_installed()  # before a download
    return Checkpoint.find(path, adapter).load(given, None, choose_device(str(device)))
