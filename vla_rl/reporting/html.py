"""`report.html`, for an evaluation, a comparison or a run. It needs no network and no scripts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.evaluation.statistics import describe, describe_change, wilson_interval
from vla_rl.files import read_json, write_text

_PHASES = ("sync", "collect", "infer", "idle", "simulate", "render", "update", "save")
_CHARTED = (
    "entropy",
    "step_kl",
    "clip_fraction",
    "grad_norm",
    "explained_variance",
    "groups_kept",
    "reference_kl",
    "prime_accuracy",
)


def write_report(
    folder: Path, title: str, evaluations: dict[str, dict[str, Any]], metrics: Sequence[dict[str, Any]] = ()
) -> None:
    """`evaluations` maps each one's folder, relative to `folder`, to its results."""
    split = {name: sum(line.get(f"{name}_seconds", 0) for line in metrics) for name in _PHASES}
    keys = sorted({key for line in metrics for key in line})
    charts = {key: _series(metrics, key) for key in keys if key in _CHARTED or key.startswith("reward/")}
    names = {task["name"]: task["instruction"] for results in evaluations.values() for task in results["tasks"]}
    tasks = {key.removeprefix("success/"): _series(metrics, key) for key in keys if key.startswith("success/")}
    peaks = {
        key.removesuffix("_gib"): max(line.get(key, 0) for line in metrics) for key in keys if key.endswith("_gib")
    }
    course = {"charts": charts, "tasks": tasks, "instructions": names, "split": split, "peaks": peaks}
    write_text(
        folder / "report.html",
        render("evaluation.html", title=title, evaluations=evaluations, metrics=metrics, **course),
    )


def write_evaluation_report(folder: Path) -> None:
    """Write the report of a finished evaluation and, if it covers several suites, that of each."""
    results = read_json(folder / "results.json")
    write_report(folder, "Evaluation", {".": results})
    for suite in results["suites"]:
        if suite["folder"] != ".":
            write_evaluation_report(folder / suite["folder"])


def write_run_report(run: Path, *stages: str) -> None:
    """Write a run's report, with the evaluations of these stages where they exist."""
    paths = {f"eval/{stage}": run / "eval" / stage / "results.json" for stage in stages}
    evaluations = {folder: read_json(path) for folder, path in paths.items() if path.exists()}
    write_report(run, run.resolve().name, evaluations, read_metrics(run))


def _series(metrics: Sequence[dict[str, Any]], key: str) -> list[tuple[int, float]]:
    return [(line["iteration"], line[key]) for line in metrics if math.isfinite(line.get(key, math.nan))]


def write_comparison(folder: Path, comparison: dict[str, Any]) -> None:
    write_text(folder / "report.html", render("comparison.html", title="Comparison", comparison=comparison))


def render(template: str, **values: Any) -> str:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("pages")), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template(template).render(
        describe=describe, describe_change=describe_change, interval=_interval, **values
    )


def _interval(line: dict[str, Any]) -> tuple[float, float]:
    return wilson_interval(round(line["success_rate"] * line["episodes"]), line["episodes"])
