"""From a checkpoint's name to a policy."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from vla_rl.config import schema
from vla_rl.config.parsing import validate
from vla_rl.errors import UserError, suggest
from vla_rl.plugins import load_plugin
from vla_rl.policies.base import Policy
from vla_rl.policies.card import Card, read_card
from vla_rl.policies.lora import Adapter, is_adapter
from vla_rl.policies.source import Source, find_folder
from vla_rl.policies.weights import OFT_PARTS, Weights
from vla_rl.ranks import choose_device

# Each module has `load(source: Source, family: str) -> Policy`.
FAMILIES = {
    "compact": "vla_rl.policies.compact.policy",
    "openvla": "vla_rl.policies.openvla.loading",
    "openvla-oft": "vla_rl.policies.openvla.loading",
    "pi0": "vla_rl.policies.openpi.loading",
    "pi05": "vla_rl.policies.openpi.loading",
}


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, and the adapter on top of it if there is one."""

    name: str  # of the model: an absolute path or a hub name
    folder: Path
    adapter: Adapter | None

    @classmethod
    def find(cls, path: str | Path, adapter: str | Path | None = None) -> "Checkpoint":
        folder = find_folder(path)
        if (folder / "latest").is_dir() and (folder / "config.yaml").is_file():
            raise UserError(f"{folder} is a run, not a checkpoint. Use {folder / 'latest' / 'merged'}.")
        found = Adapter(find_folder(adapter)) if adapter else None
        if is_adapter(folder):
            if found:
                raise UserError(f"{folder} is an adapter itself. Merge it before adding another.")
            found = Adapter(folder)
            path = found.base()
            try:
                folder = find_folder(path)
            except UserError as error:
                raise UserError(f"The base of the adapter {found.folder} was not found. {error}") from None
        if found:
            found.check(folder, Weights.of_model(folder))
        return cls(str(folder.resolve()) if Path(path).expanduser().is_dir() else str(path), folder, found)

    @classmethod
    def trainable(cls, path: str) -> "Checkpoint":
        """A checkpoint that new adapters can name as their base."""
        checkpoint = cls.find(path)
        if checkpoint.adapter:
            raise UserError(f"{path} is an adapter. Train on its merged model, which `vla-rl merge` writes.")
        return checkpoint

    @property
    def card(self) -> Card:
        return self.adapter.card if self.adapter and self.adapter.card.base else read_card(self.folder)

    def fingerprint(self) -> str:
        weights = [Weights.of_model(self.folder), *([self.adapter.weights] if self.adapter else [])]
        return "+".join(part.fingerprint() for part in weights)

    def options(self, given: schema.Policy, suite: str | None) -> schema.Policy:
        """What the user set, over what the checkpoint was trained with."""
        card = self.card
        recorded = dict(card.policy)
        if suite is not None and suite != card.suite:
            recorded.pop("stats_key", None)  # another suite's statistics are never used unasked
        chosen = given.model_dump(exclude_unset=True, exclude_none=True)
        if ":" in str(recorded.get("family")) and "family" not in chosen:  # a checkpoint does not get to choose code
            raise UserError(
                f"{self.folder} holds a plug-in family. To import it, set policy.family={recorded['family']}."
            )
        return validate(schema.Policy, recorded | chosen, str(self.folder))

    def source(self, given: schema.Policy, suite: str | None, device: torch.device) -> Source:
        home = self.adapter.home if self.adapter else None
        return Source(self.folder, Weights.of_model(self.folder), self.options(given, suite), suite, device, home)

    def outline(self, given: schema.Policy, suite: str | None) -> Policy:
        """The policy with its files and options checked, and its weights unread."""
        return self.load(given, suite, torch.device("meta"))

    def load(self, given: schema.Policy, suite: str | None, device: torch.device) -> Policy:
        if self.adapter and any(self.adapter.home.glob(OFT_PARTS)) and self.adapter.home != self.folder.resolve():
            raise UserError(
                f"{self.adapter.folder} needs the heads in {self.adapter.home}. Load that folder, or merge first."
            )
        source = self.source(given, suite, device)
        if (named := source.options.family) and ":" in named:
            policy: Policy = load_plugin(named, "policy.family")(source)
            if not isinstance(policy, Policy) or not hasattr(policy, "weights"):
                raise UserError(
                    f"{named} should return a vla_rl.policies.base.Policy, after calling source.fill on it."
                )
        else:
            family = find_family(source)
            policy = import_module(FAMILIES[family]).load(source, family)
        if self.adapter and device.type != "meta":
            self.adapter.attach(policy)
        return policy.requires_grad_(False).eval()


def published_outline(options: schema.Policy, depths: tuple[int, int] | None = None) -> Policy:
    """The network of `policy.family` at its published size, or with other depths, for measuring."""
    if options.family not in (families := [family for family in FAMILIES if family != "compact"]):
        raise UserError(
            f"Without policy.path, policy.family is '{options.family}'. {suggest(str(options.family), families)}"
        )
    module = import_module(FAMILIES[str(options.family)].replace(".loading", ".published"))
    return module.outline(options, depths).requires_grad_(False).eval()


def find_family(source: Source) -> str:
    named = source.options.family
    if named is not None and named not in FAMILIES:
        raise UserError(f"There is no policy family '{named}'. {suggest(named, FAMILIES)}")
    possible = _possible_families(source)
    if named is None and len(possible) > 1:
        raise UserError(
            f"The files in {source.folder} fit both {' and '.join(possible)}. Set policy.family to the right one."
        )
    if named is not None and named not in possible:
        raise UserError(f"{source.folder} holds {' or '.join(possible)}, but policy.family is {named}.")
    return named or possible[0]


def _possible_families(source: Source) -> tuple[str, ...]:
    model_type, names = source.config.get("model_type"), source.weights.specs
    if model_type == "vla-rl-compact":
        return ("compact",)
    if model_type == "openvla":
        # Token OFT has the very files of OpenVLA. Only OFT has separate parts, and its loader explains a mismatch.
        has_parts = any(source.folder.glob(OFT_PARTS)) and source.options.family != "openvla"
        return ("openvla-oft",) if has_parts else ("openvla", "openvla-oft")
    if any("paligemma_with_expert." in name for name in names):
        return ("pi05",) if any(name.endswith("norm.dense.weight") for name in names) else ("pi0",)
    if any(name.startswith(("img.", "llm.")) for name in names):
        raise UserError(
            f"{source.folder} is in RLinf's fused layout (img.*, llm.*). Convert it to openpi's PyTorch layout."
        )
    cause = "is not a checkpoint of a known family" if source.config else "has no config.json, and is not pi0"
    raise UserError(f"{source.folder} {cause}. The families are {', '.join(FAMILIES)}.")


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
    options |= {"family": family, "stats_key": stats_key, "preset": preset, "eval_transform": eval_transform}
    options |= {"tokenizer": tokenizer and str(tokenizer), "dtype": str(dtype).removeprefix("torch.")}
    given = validate(schema.Policy, {key: value for key, value in options.items() if value is not None}, "load_policy")
    return Checkpoint.find(path, adapter).load(given, None, choose_device(str(device)))
