"""The table of a robustness benchmark: success by kind, for all variants, for each stock suite and for each level."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from vla_rl.evaluation.statistics import summarize
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Suite, Variant

EXAMPLES_FOLDER = "examples"

_Outcome = tuple[Variant, bool]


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
    assert suite.benchmark
    variants = {task: variant for task in tasks if (variant := suite.tasks[task].variant)}
    outcomes = [(variants[trajectory.episode.task], trajectory.success) for trajectory in trajectories]

    table = [_row("All", outcomes)]
    for name in dict.fromkeys(variants[task].suite for task in sorted(variants)):
        table.append(_row(name, [(variant, success) for variant, success in outcomes if variant.suite == name]))
    levels = {variant.level for variant in variants.values()}
    if levels != {None}:
        for level in sorted(levels, key=lambda level: (level is None, level)):
            title = f"Level {level}" if level else "No level"
            table.append(_row(title, [(variant, success) for variant, success in outcomes if variant.level == level]))

    examples = [
        asdict(variants[task])
        | {"file": file, "name": suite.tasks[task].name, "instruction": suite.tasks[task].instruction}
        for task, file in example_tasks(suite, tasks).items()
    ]
    counts = {"variants": len(tasks), "all_variants": len(suite.tasks)}
    return (
        asdict(suite.benchmark) | counts | {"kinds": list(suite.benchmark.kinds), "table": table, "examples": examples}
    )


def _row(title: str, outcomes: list[_Outcome]) -> dict[str, Any]:
    """The total is pooled over episodes, as in the papers."""
    by_kind: dict[str, list[bool]] = {}
    for variant, success in outcomes:
        by_kind.setdefault(variant.kind, []).append(success)
    return {
        "title": title,
        "kinds": {kind: summarize(successes) for kind, successes in by_kind.items()},
        "total": summarize([success for _, success in outcomes]),
    }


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
