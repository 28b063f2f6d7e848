"""Sorting runs into groups that differ in nothing but their seeds."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vla_rl.checkpoint.config_changes import changeable_options
from vla_rl.errors import UserError, name_some, suggest
from vla_rl.evaluation.differences import require_same_rules
from vla_rl.evaluation.repeat import format_value
from vla_rl.evaluation.results import tasks_by_name
from vla_rl.study.runs import StudiedRun

# These say where a run is kept and what it writes. They change neither its results nor, much, its speed.
_BOOKKEEPING_PREFIXES = (
    "run.seed", "run.dir", "run.remote", "run.save_every", "run.keep_", "run.merge", "run.record", "run.patience",
    "run.threads", "run.gpu_memory_gib", "rollout.spill_dir", "cluster.address", "cluster.placement_timeout_s",
    "eval.every", "eval.videos", "eval.record", "sft.validate_every", "sft.log_every", "sft.save_every",
    "faults.", "log.", "offline.",
)  # fmt: skip


@dataclass(frozen=True)
class Group:
    settings: dict[str, str]  # the values of the keys that differ between groups
    repeat: int  # from 1; a further run of the same settings and seed is no new sample, so it gets another group
    runs: list[StudiedRun]
    name: str | None = None  # the user's, in place of the settings

    @property
    def label(self) -> str:
        if self.name is not None:
            return self.name
        label = ", ".join(f"{key}={value}" for key, value in self.settings.items()) or "All runs"
        return label if self.repeat == 1 else f"{label} (repeat {self.repeat})"

    @property
    def shares_a_fork(self) -> bool:
        origins = [(fork.run, fork.iteration) for run in self.runs if (fork := run.provenance.fork)]
        return len(set(origins)) < len(origins)

    @property
    def finished(self) -> list[StudiedRun]:
        return [run for run in self.runs if run.after]

    def has_run_in(self, folder: Path) -> bool:
        return any(run.folder.resolve().is_relative_to(folder.resolve()) for run in self.runs)


@dataclass(frozen=True)
class Study:
    keys: list[str]  # the settings that differ
    groups: list[Group]

    @property
    def runs(self) -> list[StudiedRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def metric_keys(self) -> set[str]:
        return {key for run in self.runs for line in run.metrics for key in line}

    def with_names(self, names: Mapping[Path, str]) -> Self:
        """Give each name to the group of the runs that are in that folder."""
        groups = list(self.groups)
        for folder, name in names.items():
            holders = [index for index, group in enumerate(groups) if group.has_run_in(folder)]
            if len(holders) != 1:
                raise UserError(f"A label names one group, and {folder} holds runs of {len(holders)}. Name one run.")
            (index,) = holders
            if groups[index].name not in (None, name):
                raise UserError(f"'{groups[index].name}' and '{name}' are labels of the same group. Keep one.")
            groups[index] = replace(groups[index], name=name)
        return replace(self, groups=groups)

    def check_metrics(self, keys: Sequence[str]) -> None:
        for key in keys:
            if key not in self.metric_keys:
                raise UserError(f"No run has the metric '{key}'. {suggest(key, sorted(self.metric_keys))}")

    def caveats(self) -> list[str]:
        """Return a sentence for each thing that makes the groups' figures less alike than they look."""
        caveats = []
        unfinished = [run.folder.name for run in self.runs if not run.after]
        if unfinished:
            caveats.append(f"Not finished, and so left out of the table: {name_some(unfinished)}.")
        if any(group.repeat > 1 for group in self.groups):
            caveats.append("Some runs have the same settings and seed. They are not pooled, and are shown as repeats.")
        if any(group.shares_a_fork for group in self.groups):
            caveats.append("Some seeds are forks of one save. Their interval leaves out the luck up to that save.")
        setups = [setup for run in self.runs for setup in run.provenance.setups]
        if len({setup.code.checksum for setup in setups}) > 1:
            versions = name_some({str(setup.code) for setup in setups})
            caveats.append(f"The runs were trained by different code: {versions}.")
        if len({(setup.hardware.get("device"), setup.hardware.get("processor")) for setup in setups}) > 1:
            caveats.append("The runs were trained on different devices or threads, so their hours do not compare.")
        return caveats + self._evaluation_caveats()

    def _evaluation_caveats(self) -> list[str]:
        evaluations = [run.after for run in self.runs if run.after]
        for results in evaluations[1:]:
            if tasks_by_name(results).keys() != tasks_by_name(evaluations[0]).keys():
                return ["The runs were evaluated on different tasks."]
            try:
                require_same_rules(evaluations[0], results)
            except UserError as error:
                return [str(error)]
        return []


def group_runs(
    runs: Sequence[StudiedRun], ignored_keys: Collection[str] = (), varied_keys: Collection[str] = ()
) -> Study:
    """`varied_keys` count, and come first, even where they would be taken for bookkeeping."""
    all_keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    for key in ignored_keys:
        if key not in all_keys:
            raise UserError(f"There is no setting '{key}' to ignore. {suggest(key, all_keys)}")
    local_keys = changeable_options()
    relevant_keys = [key for key in all_keys if not key.startswith(_BOOKKEEPING_PREFIXES) and key not in local_keys]
    candidates = dict.fromkeys([*(key for key in varied_keys if key != "run.seed"), *relevant_keys])
    keys = [key for key in candidates if key not in ignored_keys and _differs(runs, key)]

    members: dict[tuple[tuple[str, ...], int], list[StudiedRun]] = defaultdict(list)
    repeats: Counter[tuple[tuple[str, ...], int]] = Counter()
    for run in sorted(runs, key=lambda run: ([_sort_key(run.settings.get(key)) for key in keys], run.seed)):
        values = tuple(format_value(run.settings.get(key)) for key in keys)
        repeats[values, run.seed] += 1
        members[values, repeats[values, run.seed]].append(run)
    groups = [
        Group(dict(zip(keys, values, strict=True)), repeat, members[values, repeat]) for values, repeat in members
    ]
    return Study(keys, groups)


def _differs(runs: Sequence[StudiedRun], key: str) -> bool:
    return len({json.dumps(run.settings.get(key), sort_keys=True) for run in runs}) > 1


def _sort_key(value: Any) -> tuple[int, float, str]:
    """Unset values come first, then numbers by their size, then the rest by their text."""
    if value is None:
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, format_value(value))
