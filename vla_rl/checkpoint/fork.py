"""Starting a run from a save of another, for `run.fork`. It takes over whatever still fits under its own settings."""

import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.config_changes import find_conflicts
from vla_rl.checkpoint.inputs import read_inputs
from vla_rl.checkpoint.metrics_file import read_metrics, write_metrics
from vla_rl.checkpoint.provenance import ForkOrigin, read_provenance, record_fork
from vla_rl.checkpoint.run_folder import check_folder
from vla_rl.checkpoint.saves import latest_save, run_of, save_path, saved_iteration
from vla_rl.checkpoint.state import open_saved_state
from vla_rl.config.recipes import flatten, is_run, load_config
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, name_some
from vla_rl.folders import has_content, new_folder
from vla_rl.model_files import save_info
from vla_rl.model_files.save_info import SaveInfo, follow_lost_link, read_save_info
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter

# Stored episodes hold rewards, advantages and observations that these sections decided.
_EPISODE_SECTIONS = ("policy.", "env.", "rollout.", "algo.", "critic.", "reward.", "prime.", "tune.")
_SCORE_SECTIONS = ("policy.", "env.")  # which decide a success rate
_IMITATION_SECTIONS = ("compact.", "demos.", "sft.")  # which decide a base that a run makes for itself


@dataclass(frozen=True)
class Fork:
    save: Path
    info: SaveInfo
    base: Checkpoint  # the one that the save was trained on
    parent: Path | None  # the save's run, unless it was copied out of that
    changed_settings: dict[str, tuple[object, object]]
    keeps_scores: bool  # whether the save's success rates compare with those that this run will measure

    @classmethod
    def find(cls, config: Config, run: Path, given_base: Checkpoint | None) -> Self | None:
        """Return the save to fork from. It is None without `run.fork`, and once the run has a save of its own."""
        if config.run.fork is None or saved_iteration(run):
            return None
        remote = check_folder(run, config)
        if remote and remote.iteration:
            return None

        save = _find_save(Path(config.run.fork))
        damage = find_damage(save)
        if damage:
            raise UserError(f"{damage} Fork another save.")
        info = read_save_info(save)
        if config.run.iterations <= info.iteration:
            raise UserError(
                f"A fork goes on counting from its save's iteration, {info.iteration}. Set run.iterations above that."
            )
        parent = run_of(save, Path(config.run.fork))
        base = _find_base(save, info, parent, given_base)
        if parent is None:
            return cls(save, info, base, parent, changed_settings={}, keeps_scores=False)

        recorded = load_config(parent / "config.yaml")
        changed_settings = _changed_settings(recorded, config)
        if given_base is None:
            _warn_of_unused_imitation_settings(recorded, config, changed_settings)
        same_tasks = not any(key.startswith(_SCORE_SECTIONS) for key in changed_settings)
        keeps_scores = same_tasks and config.eval.validates_like(recorded.eval)
        return cls(save, info, base, parent, changed_settings, keeps_scores)

    def why_episodes_are_stale(self, run: Path) -> str | None:
        """Return None if the episodes that the save holds for later updates are still good for the fork in `run`."""
        if self.parent is None:
            return "the settings that played them are not known"
        changed_keys = {key for key in self.changed_settings if key.startswith(_EPISODE_SECTIONS)}
        parent_files = read_inputs(self.parent).inputs
        own_files = read_inputs(run).inputs
        changed_keys |= {key for key in own_files.keys() & parent_files.keys() if own_files[key] != parent_files[key]}
        return f"{name_some(changed_keys)} changed" if changed_keys else None

    def check_agent(self, agent: Agent, config: Config) -> None:
        """Refuse settings under which the policy would not act as the save's does. `agent` is on the meta device."""
        shapes = {f"weight/{name}": tuple(parameter.shape) for name, parameter in agent.trainable().items()}
        saved_shapes = open_saved_state(self.save, "state").shapes
        learned = [key for key in saved_shapes if key.startswith("weight/") and _network_of(key) == "policy"]
        lost = [key.removeprefix("weight/policy.") for key in learned if shapes.get(key) != saved_shapes[key]]
        advice = (
            "Keep its lora.* and tune.* settings. For other adapters, merge the save with `vla-rl merge` and give the "
            "result as policy.path, without run.fork."
        )
        if lost and "algo.name" in self.changed_settings:
            advice += " If the two algorithms train different networks, as DSRL and PPO do, keep algo.name too."
        if lost:
            raise UserError(f"{self.save} has trained weights that this run lacks: {name_some(lost)}. {advice}")
        saved_scale = Adapter(self.save / "adapter").scale
        if any(".lora_" in key for key in learned) and abs(saved_scale - config.lora.scale) > 1e-9:
            raise UserError(f"{self.save} scales its adapters by {saved_scale:g}, not {config.lora.scale:g}. {advice}")
        if self._starts_new_critic(agent) and config.algo.critic_warmup <= self.info.iteration:
            warnings.warn(
                f"The fork's critic starts untrained, and algo.critic_warmup counts from iteration 1. To warm it up "
                f"for N iterations, set that to {self.info.iteration} + N.",
                stacklevel=1,
            )

    def _starts_new_critic(self, agent: Agent) -> bool:
        if agent.value_head is None:
            return False
        name = "critic" if agent.critic else "state"
        if not self._can_restore(name):
            return True
        saved_shapes = open_saved_state(self.save, name).shapes
        weights = agent.value_head.named_parameters(prefix="weight/value_head")
        return any(saved_shapes.get(key) != weight.shape for key, weight in weights)

    def _can_restore(self, name: str) -> bool:
        """Whether the save has this state. A separate critic's does not fit another `critic.path`."""
        if name == "critic" and "critic.path" in self.changed_settings:
            return False
        return name == "state" or (self.save / name).is_dir()

    def prepare_folder(self, run: Path, needs_base: bool) -> None:
        """Give the locked folder `run` its history so far and, if it has no `policy.path` for it, the base."""
        if needs_base and not has_content(run / "base"):
            with new_folder(run / "base") as scratch:
                shutil.copytree(self.base.folder, scratch, dirs_exist_ok=True)
        history = read_metrics(self.parent) if self.parent else []
        write_metrics(run, [line for line in history if line["iteration"] <= self.info.iteration])
        origin = ForkOrigin(
            save=str(self.save),
            run=self.info.run,
            iteration=self.info.iteration,
            changed_settings=self.changed_settings,
            used_test_starts=self.parent is not None and _used_test_starts(self.parent),
        )
        record_fork(run, origin)

    def restore(self, states: Mapping[str, dict[str, Tensor]], alone: bool) -> list[str]:
        """Load the weights and the optimizers' states that fit. Return the names of the networks that start anew."""
        new_networks = []
        for name, state in states.items():
            if not self._can_restore(name):
                new_networks.append(name)
                continue
            saved = open_saved_state(self.save, name)
            fitting: dict[str, Tensor] = {}
            for network, tensors in _by_network(state).items():
                matches = {key: tensor for key, tensor in tensors.items() if saved.shapes.get(key) == tensor.shape}
                if network == "policy" or len(matches) == len(tensors):  # the policy may have gained adapters
                    fitting |= matches
                else:
                    new_networks.append(network)
            saved.load_part(fitting, alone)
        return list(dict.fromkeys(new_networks))


def _find_save(named: Path) -> Path:
    """Links are resolved here, once, since the parent may still be training."""
    save = latest_save(named) if is_run(named) else named
    if save is None:
        raise UserError(f"run.fork is {named}, which has not saved yet.")
    if save.name in ("adapter", "merged"):
        save = save.parent
    if save.name.isdecimal() and save.parent.name == "saves":
        save = save_path(save.parent.parent, int(save.name))  # with its leading zeros
    save = follow_lost_link(save / "adapter").parent.resolve()
    if not (save / save_info.FILE).is_file():
        kept = [path.parent.name for path in save.parent.glob(f"*/{save_info.FILE}")]
        hint = f"{save.parent} has {name_some(kept)}, and run.keep_every keeps more." if kept else ""
        raise UserError(f"run.fork is {named}, which is not a save. Name a run, RUN/best or RUN/saves/NUMBER. {hint}")
    return save


def _find_base(save: Path, info: SaveInfo, parent: Path | None, given_base: Checkpoint | None) -> Checkpoint:
    if given_base:
        if given_base.fingerprint() != info.base:
            own_base = Adapter(save / "adapter").base()
            raise UserError(f"{save} was trained on other weights than policy.path. Its base was {own_base}.")
        return given_base
    if parent is None or not has_content(parent / "base"):
        raise UserError(f"{save} was trained on {Adapter(save / 'adapter').base()}. Name that in policy.path.")
    return _find_base(save, info, parent, Checkpoint.trainable(str(parent / "base")))


def _changed_settings(recorded: Config, config: Config) -> dict[str, tuple[object, object]]:
    """Return the settings that decide what is learned and differ from the parent's, as (old, new)."""
    before = flatten(recorded)
    after = flatten(config)
    keys = find_conflicts(before, after, files_may_move=True)
    return {key: (before.get(key), after.get(key)) for key in keys if key != "run.fork"}


def _warn_of_unused_imitation_settings(recorded: Config, config: Config, changed_keys: Iterable[str]) -> None:
    unused = [key for key in changed_keys if key.startswith(_IMITATION_SECTIONS)]
    if config.policy.path not in (None, recorded.policy.path):
        unused.append("policy.path")
    if unused:
        warnings.warn(
            f"The fork trains the base that its parent imitated. Changing {name_some(unused)} makes no new one.",
            stacklevel=1,
        )


def _used_test_starts(run: Path) -> bool:
    return load_config(run / "config.yaml").rollout.starts == "evaluation" or read_provenance(run).inherits_test_starts


def _by_network(state: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    networks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        networks[_network_of(key)][key] = tensor
    return networks


def _network_of(key: str) -> str:
    """Return `value_head` for `exp_avg/value_head.0.weight`. The exploration noise counts as a network of its own."""
    name = key.rpartition("/")[2]
    return "exploration" if name.startswith("policy.exploration.") else name.partition(".")[0]
