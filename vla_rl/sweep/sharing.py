"""Sharing the stages before RL: if runs have the same settings for a stage, one makes it and the others copy it."""

import json
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from vla_rl.checkpoint.config_changes import decides_learning
from vla_rl.checkpoint.inputs import read_inputs
from vla_rl.config.commands import may_imitate, reads_key
from vla_rl.config.recipes import flatten, is_run, load_config
from vla_rl.config.schema import Config
from vla_rl.evaluation.results import RESULTS_FILE
from vla_rl.folders import LOCK_FILE, has_content, new_folder
from vla_rl.sweep.plan import PlannedRun

_EVALUATION = "eval/before"
STAGE_NAMES = {"demos": "the demonstrations", "base": "the imitated policy", _EVALUATION: "the first evaluation"}


class SharedStages:
    """A stage is known by its folder in a run, and by the settings that decide it."""

    def __init__(self, runs: Sequence[PlannedRun]) -> None:
        self._runs = runs
        # What an earlier command made of the user's own scenes or code is not handed on: they may have been edited.
        self._source_runs = [run for run in runs if not _depends_on_user_files(run.folder)]
        self._keys = {run.name: _stage_keys(run.config) for run in runs}

    def must_wait(self, run: PlannedRun, running: Iterable[PlannedRun]) -> bool:
        """Whether one of the running runs is about to make a stage that this one lacks."""
        for stage in self._missing_stages(run):
            is_under_way = any(self._have_same(run, other, stage) for other in running)
            if is_under_way and self._find_finished_stage(run, stage) is None and not self._is_skipped(run, stage):
                return True
        return False

    def copy_into(self, run: PlannedRun) -> list[str]:
        """Give a run, whose lock the caller holds, what others have made. Return those stages."""
        copied = []
        for stage in self._missing_stages(run):
            source = self._find_finished_stage(run, stage)
            if source:
                with new_folder(run.folder / stage) as scratch:
                    ignore = shutil.ignore_patterns(".*")
                    shutil.copytree(
                        source / stage, scratch, ignore=ignore, copy_function=_link_or_copy, dirs_exist_ok=True
                    )
                copied.append(stage)
        return copied

    def _missing_stages(self, run: PlannedRun) -> list[str]:
        return [stage for stage in self._keys[run.name] if not has_content(run.folder / stage)]

    def _have_same(self, run: PlannedRun, other: PlannedRun, stage: str) -> bool:
        return self._keys[other.name].get(stage) == self._keys[run.name][stage]

    def _is_skipped(self, run: PlannedRun, stage: str) -> bool:
        """A run that was evaluated without this stage shows that its `policy.path` could already act."""
        others = [other for other in self._runs if self._have_same(run, other, stage)]
        return any(_is_finished(other.folder, _EVALUATION) for other in others)

    def _find_finished_stage(self, run: PlannedRun, stage: str) -> Path | None:
        for other in self._source_runs:
            if self._have_same(run, other, stage) and _is_finished(other.folder, stage) and is_run(other.folder):
                recorded = load_config(other.folder / "config.yaml")  # the sweep may have had other settings then
                if _stage_keys(recorded).get(stage) == self._keys[run.name][stage]:
                    return other.folder
        return None


def _stage_keys(config: Config) -> dict[str, str]:
    settings = flatten(config)

    def decisive_keys(command: str) -> set[str]:
        return {key for key in settings if reads_key(command, key, config) and decides_learning(key)}

    evaluation = decisive_keys("eval") | {"policy.path", "run.fork", "rollout.batch_size"}
    evaluation |= {key for key in settings if key.startswith("eval.") and reads_key("eval", key, config)}
    stages = {_EVALUATION: evaluation}
    if may_imitate(config) and config.run.fork is None:
        demos = decisive_keys("collect")
        if config.policy.path:  # a bare model says which cameras are recorded
            demos |= {key for key in settings if key.startswith("policy.")}
        base = demos | decisive_keys("sft")
        stages = {"demos": demos, "base": base, _EVALUATION: base | evaluation}
    return {stage: json.dumps({key: settings[key] for key in sorted(keys)}) for stage, keys in stages.items()}


def _depends_on_user_files(run: Path) -> bool:
    return not read_inputs(run).inputs.keys().isdisjoint(("env.suite", "policy.family"))


def _is_finished(run: Path, stage: str) -> bool:
    folder = run / stage
    if stage == _EVALUATION:
        return (
            (folder / RESULTS_FILE).exists() and (folder / "report.html").exists() and not (folder / LOCK_FILE).exists()
        )
    return has_content(folder)


def _link_or_copy(source: str, destination: str) -> None:
    """Weights and frames are never written again, so runs share their room on the disk. People do edit the rest."""
    if source.endswith((".safetensors", ".hdf5", ".parquet", ".mp4")):
        with suppress(OSError):
            os.link(source, destination)
            return
    shutil.copy2(source, destination)
