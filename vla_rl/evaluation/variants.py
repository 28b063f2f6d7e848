"""The table of a robustness benchmark: success by kind, for all variants, for each stock suite and for each level."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from vla_rl.evaluation.statistics import summarize
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Suite, Variant

EXAMPLES_FOLDER = "examples"


class _Outcome(NamedTuple):
    variant: Variant
    success: bool
    cluster: int  # shared by the episodes that were sampled together


def example_tasks(suite: Suite, tasks: Sequence[int]) -> dict[int, str]:
    """Return a task of each kind and level, or else of each kind and suite, with the file of its first frame."""
    files: dict[str, int] = {}
    for task in tasks:
        variant = suite.tasks[task].variant
        if variant:
            files.setdefault(f"{EXAMPLES_FOLDER}/{variant.kind}_{variant.level or variant.suite}.png", task)
    return {task: file for file, task in sorted(files.items())}


def describe_benchmark(suite: Suite, tasks: Sequence[int], trajectories: list[Trajectory]) -> dict[str, Any]:
    """Return the entry `benchmark` of a suite's results."""
    benchmark = suite.benchmark
    assert benchmark
    if len(tasks) != benchmark.sample_size:  # `env.tasks` chose among the sample
        benchmark = replace(benchmark, sample_size=None, sampled_from=None, sample_seed=None)
    is_sample = benchmark.sample_size is not None
    variants = {task: variant for task in sorted(tasks) if (variant := suite.tasks[task].variant)}
    outcomes = [
        _Outcome(variants[trajectory.episode.task], trajectory.success, trajectory.episode.task if is_sample else index)
        for index, trajectory in enumerate(trajectories)
    ]

    examples = []
    for task, file in example_tasks(suite, tasks).items():
        names = {"file": file, "name": suite.tasks[task].name, "instruction": suite.tasks[task].instruction}
        examples.append(asdict(variants[task]) | names)
    return {
        "kinds": list(benchmark.kinds),
        "prompts": benchmark.prompts,
        "variants": len(tasks),
        "all_variants": len(suite.tasks),
        "unavailable": benchmark.unavailable,
        "sampled_from": benchmark.sampled_from,
        "sample_seed": benchmark.sample_seed,
        "table": _table(list(variants.values()), outcomes),
        "examples": examples,
    }


def sampled_suites(suites: Sequence[dict[str, Any]]) -> set[str]:
    """Name those of the results' suites of which a sample ran. There, a variant's episodes count as one draw."""
    return {suite["suite"] for suite in suites if (suite.get("benchmark") or {}).get("sampled_from")}


def _table(variants: list[Variant], outcomes: list[_Outcome]) -> list[dict[str, Any]]:
    table = [_row("All", outcomes)]
    for name in dict.fromkeys(variant.suite for variant in variants):
        table.append(_row(name, [outcome for outcome in outcomes if outcome.variant.suite == name]))
    levels = {variant.level for variant in variants}
    if levels != {None}:
        for level in sorted(levels, key=lambda level: (level is None, level)):
            title = f"Level {level}" if level else "No level"
            table.append(_row(title, [outcome for outcome in outcomes if outcome.variant.level == level]))
    return table


def _row(title: str, outcomes: list[_Outcome]) -> dict[str, Any]:
    """The total is pooled over episodes, as in the papers."""
    by_kind: dict[str, list[_Outcome]] = {}
    for outcome in outcomes:
        by_kind.setdefault(outcome.variant.kind, []).append(outcome)
    kinds = {kind: _summarize(of_kind) for kind, of_kind in by_kind.items()}
    return {"title": title, "kinds": kinds, "total": _summarize(outcomes)}


def _summarize(outcomes: list[_Outcome]) -> dict[str, Any]:
    return summarize([outcome.success for outcome in outcomes], [outcome.cluster for outcome in outcomes])


def describe_coverage(benchmark: dict[str, Any]) -> str:
    """Say which variants a table is of, and under which prompts."""
    text = (
        f"{benchmark['variants']:,} of {benchmark['all_variants']:,} variants, with the {benchmark['prompts']} prompts."
    )
    if benchmark["sampled_from"]:
        text += f" They are a stratified sample of {benchmark['sampled_from']:,}, with seed {benchmark['sample_seed']}."
    if benchmark["unavailable"]:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in benchmark["unavailable"].items())
        text += f" Left out for lack of their assets: {counts}. So the total is not the paper's."
    return text


def describe_perturbations(stages: Sequence[dict[str, Any]]) -> str:
    """Put the entry `trained_on_perturbations` into words."""
    described = [", ".join(f"{key}={value}" for key, value in stage.items()) for stage in stages]
    return f"This policy was trained on perturbations: {'; then '.join(described)}."
