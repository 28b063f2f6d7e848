"""Writes `report.html` for an evaluation, a comparison or a run. The page needs no network and no scripts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.checkpoint.inputs import describe_input_change, read_inputs
from vla_rl.checkpoint.metrics_file import read_metrics, validation_curve
from vla_rl.checkpoint.provenance import Provenance, read_provenance
from vla_rl.errors import UserError
from vla_rl.evaluation.failures import GRID_SIZE, map_starts, sort_failures
from vla_rl.evaluation.results import RESULTS_FILE, read_results
from vla_rl.evaluation.statistics import describe, describe_change, wilson_interval
from vla_rl.evaluation.variants import describe_coverage, describe_perturbations
from vla_rl.files import write_text

Metrics = Sequence[dict[str, Any]]  # a line for each iteration, as in `metrics.jsonl`
Series = list[tuple[int, float]]  # a chart's points: the iteration and the value

# Every release's pages have this line, from pages/base.html.
_OWN_STYLE = b"body { font: 16px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;"
_PHASES = ("sync", "collect", "infer", "idle", "simulate", "render", "update", "validation", "save")
_CHARTED_METRICS = (
    "entropy",
    "step_kl",
    "clip_fraction",
    "grad_norm",
    "explained_variance",
    "groups_kept",
    "reference_kl",
    "prime_accuracy",
    "q_value",
    "critic_loss",
    "alpha",
)


def check_report(folder: Path) -> None:
    """Refuse a folder whose `report.html` is somebody else's."""
    path = folder / "report.html"
    if path.exists() and not (path.is_file() and _OWN_STYLE in path.read_bytes()):
        raise UserError(f"vla-rl did not write {path}, and would replace it. Move it away, or name a new folder.")


def write_evaluation_report(folder: Path) -> None:
    """Write the report of a finished evaluation and, if it covers several suites, that of each."""
    results = read_results(folder)
    write_report(folder, "Evaluation", {".": results})
    for suite in results["suites"]:
        if suite["folder"] != ".":
            write_evaluation_report(folder / suite["folder"])


def write_run_report(run: Path, *stages: str) -> None:
    """Write a run's report, with the evaluations of these stages where they exist."""
    evaluations = {}
    for stage in stages:
        if (run / "eval" / stage / RESULTS_FILE).exists():
            evaluations[f"eval/{stage}"] = read_results(run / "eval" / stage)
    input_changes = [describe_input_change(change) for change in read_inputs(run).changes]
    write_report(run, run.resolve().name, evaluations, read_metrics(run), input_changes, read_provenance(run))


def write_comparison_report(folder: Path, comparison: dict[str, Any]) -> None:
    page = render("comparison.html", title="Comparison", comparison=comparison)
    write_text(folder / "report.html", page)


def write_report(
    folder: Path,
    title: str,
    evaluations: dict[str, dict[str, Any]],
    metrics: Metrics = (),
    input_changes: Sequence[str] = (),
    provenance: Provenance | None = None,
) -> None:
    """Write a page of evaluations and training curves.

    `evaluations` maps each one's folder, relative to `folder`, to its results.
    """
    keys = sorted({key for line in metrics for key in line})
    page = render(
        "evaluation.html",
        title=title,
        evaluations=evaluations,
        metrics=metrics,
        input_changes=input_changes,
        provenance=provenance,
        validation=_validation_points(metrics),
        instructions=_instructions_by_task(evaluations),
        suite_success=_series_by_name(metrics, keys, "suite_success/"),
        task_success=_series_by_name(metrics, keys, "success/"),
        charts=_update_charts(metrics, keys),
        seconds=_seconds_by_phase(metrics),
        peak_gib=_peak_memory(metrics, keys),
    )
    write_text(folder / "report.html", page)


def render(template: str, **values: Any) -> str:
    """Fill in a template of the folder `pages`."""
    loader = FileSystemLoader(Path(__file__).with_name("pages"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(
        describe=describe,
        describe_change=describe_change,
        describe_coverage=describe_coverage,
        describe_perturbations=describe_perturbations,
        interval=_success_interval,
        sort_failures=sort_failures,
        map_starts=map_starts,
        grid_size=GRID_SIZE,
        **values,
    )


def _validation_points(metrics: Metrics) -> list[dict[str, float]]:
    episodes = next((line["validation/episodes"] for line in metrics if line.get("validation/episodes")), 0)
    curve = validation_curve(metrics) if episodes else []
    return [{"iteration": iteration, "success_rate": rate, "episodes": episodes} for iteration, rate in curve]


def _instructions_by_task(evaluations: dict[str, dict[str, Any]]) -> dict[str, str]:
    instructions = {}
    for results in evaluations.values():
        for task in results["tasks"]:
            label = Path(task["suite"]).name
            instructions[task["name"]] = task["instruction"]
            instructions[f"{label}/{task['name']}"] = f"{label}: {task['instruction']}"
    return instructions


def _series_by_name(metrics: Metrics, keys: list[str], prefix: str) -> dict[str, Series]:
    return {key.removeprefix(prefix): metric_series(metrics, key) for key in keys if key.startswith(prefix)}


def _update_charts(metrics: Metrics, keys: list[str]) -> dict[str, Series]:
    charted_keys = [key for key in keys if key in _CHARTED_METRICS or key.startswith("reward/")]
    return {key: metric_series(metrics, key) for key in charted_keys}


def _seconds_by_phase(metrics: Metrics) -> dict[str, float]:
    seconds = {}
    for phase in _PHASES:
        seconds[phase] = sum(line.get(f"{phase}_seconds", 0) for line in metrics)
    return seconds


def _peak_memory(metrics: Metrics, keys: list[str]) -> dict[str, float]:
    """Return the most GiB that each phase, or each part of the run, took in any iteration."""
    peaks = {}
    for key in keys:
        if key.endswith("_gib"):
            peaks[key.removesuffix("_gib")] = max(line.get(key, 0) for line in metrics)
    return peaks


def metric_series(metrics: Metrics, key: str) -> Series:
    """Leave out the iterations in which the metric is missing or not finite."""
    return [(line["iteration"], line[key]) for line in metrics if key in line and math.isfinite(line[key])]


def _success_interval(line: dict[str, Any]) -> tuple[float, float]:
    episodes = line["episodes"] - line.get("faults", 0)  # which the rate leaves out
    return wilson_interval(round(line["success_rate"] * episodes), episodes)
