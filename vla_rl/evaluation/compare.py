"""Comparing two evaluations episode by episode."""

import warnings
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.comparison_videos import Side, render_changed_episodes
from vla_rl.evaluation.differences import describe_differences, require_same_rules
from vla_rl.evaluation.identity import is_same_suite
from vla_rl.evaluation.results import Results, read_results, settings_by_suite, tasks_by_name
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import PairedOutcome, paired
from vla_rl.evaluation.variants import sampled_suites
from vla_rl.files import write_json

FORMAT = 4


class _EpisodeKey(NamedTuple):
    """What identifies an episode in both evaluations."""

    suite: str
    task: str  # its name
    init_state: int
    seed: int
    reset_index: int


def compare(first: Path, second: Path, folder: Path, settings: EvalSettings, display: Display) -> dict[str, Any]:
    """Write in `folder`, and return, how the second evaluation differs from the first on the episodes that both ran."""
    second_results = read_results(second)
    first_results = _with_moved_suites(read_results(first), second_results)
    require_same_rules(first_results, second_results)

    first_outcomes = _outcomes(first_results)
    second_outcomes = _outcomes(second_results)
    sampled = sampled_suites([*first_results["suites"], *second_results["suites"]])
    pairs = _pair_outcomes(first_outcomes, second_outcomes, sampled)
    if not pairs:
        raise UserError(f"{first} and {second} have no episode in common. Evaluate both on the same suite and tasks.")
    task_comparisons = _compare_tasks(first_results, _pair_outcomes(first_outcomes, second_outcomes, sampled=()))
    differences = describe_differences(first_results, second_results)
    for difference in differences:
        warnings.warn(difference, stacklevel=1)

    changed_suites = [task["suite"] for task in task_comparisons if task["gained"] or task["lost"]]
    sides = (Side(first, first_results), Side(second, second_results))
    videos = []
    for suite in dict.fromkeys(changed_suites):
        videos += render_changed_episodes(suite, *sides, folder / "videos", settings, display)

    comparison = {
        "format": FORMAT,
        "checkpoints": [first_results["checkpoint"], second_results["checkpoint"]],
        "protocol": first_results["protocol"],
        **paired(list(pairs.values())),
        "unpaired": len(first_outcomes) + len(second_outcomes) - 2 * len(pairs),
        "differences": differences,
        "trained_on_perturbations": [side.results.get("trained_on_perturbations", []) for side in sides],
        "kinds": _compare_kinds(second_results, pairs),
        "tasks": task_comparisons,
        "videos": [video.describe(str(video.path.relative_to(folder))) for video in videos],
    }
    write_json(folder / "comparison.json", comparison)
    return comparison


def _with_moved_suites(results: Results, other: Results) -> Results:
    """Give each suite the name that it has in the other results, where its files were only moved."""
    own_suites = settings_by_suite(results)
    other_suites = settings_by_suite(other)
    new_names = {}
    for name in own_suites.keys() - other_suites.keys():
        for other_name in other_suites.keys() - own_suites.keys():
            if is_same_suite(own_suites[name], other_suites[other_name]):
                new_names[name] = other_name
    renamed = {}
    for key in ("suites", "tasks", "records"):
        renamed[key] = [row | {"suite": new_names.get(row["suite"], row["suite"])} for row in results[key]]
    return results | renamed


def _outcomes(results: Results) -> dict[_EpisodeKey, bool]:
    """Return whether each episode succeeded."""
    task_names = {(suite, task["task"]): name for (suite, name), task in tasks_by_name(results).items()}
    outcomes = {}
    for record in results["records"]:
        task = task_names[record["suite"], record["task"]]
        key = _EpisodeKey(record["suite"], task, record["init_state"], record["seed"], record["reset_index"])
        outcomes[key] = record["success"]
    return outcomes


def _pair_outcomes(
    first: dict[_EpisodeKey, bool], second: dict[_EpisodeKey, bool], sampled: Collection[str]
) -> dict[_EpisodeKey, PairedOutcome]:
    """In the `sampled` suites, it is whole variants that were drawn, so each counts as one start."""
    pairs = {}
    for key in first:
        if key in second:
            start = (key.suite, key.task, None if key.suite in sampled else key.init_state)
            pairs[key] = PairedOutcome(start, first[key], second[key])
    return pairs


def _compare_tasks(results: Results, pairs: dict[_EpisodeKey, PairedOutcome]) -> list[dict[str, Any]]:
    """Return the paired test of each task that has episodes in both evaluations."""
    pairs_by_task = defaultdict(list)
    for key, pair in pairs.items():
        pairs_by_task[key.suite, key.task].append(pair)
    comparisons = []
    for suite_and_name, task in tasks_by_name(results).items():
        if suite_and_name in pairs_by_task:
            identity = {key: task[key] for key in ("suite", "task", "name", "instruction")}
            comparisons.append(identity | paired(pairs_by_task[suite_and_name]))
    return comparisons


def _compare_kinds(results: Results, pairs: dict[_EpisodeKey, PairedOutcome]) -> list[dict[str, Any]]:
    """Return the paired test of each kind of a benchmark's variants."""
    tasks = tasks_by_name(results)
    pairs_by_kind = defaultdict(list)
    for key, pair in pairs.items():
        variant = tasks[key.suite, key.task].get("variant")
        if variant:
            pairs_by_kind[key.suite, variant["kind"]].append(pair)
    return [
        {"suite": suite["suite"], "kind": kind} | paired(pairs_by_kind[suite["suite"], kind])
        for suite in results["suites"]
        for kind in (suite.get("benchmark") or {}).get("kinds", ())
        if (suite["suite"], kind) in pairs_by_kind
    ]
