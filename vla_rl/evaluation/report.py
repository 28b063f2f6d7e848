"""`report.html`, for an evaluation, a comparison or a run. It needs no network and no scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.evaluation.statistics import describe, describe_change, wilson_interval
from vla_rl.files import write_text


def write_report(
    folder: Path, title: str, evaluations: dict[str, dict[str, Any]], metrics: Sequence[dict[str, Any]] = ()
) -> None:
    """`evaluations` maps each one's folder, relative to `folder`, to its results."""
    write_text(folder / "report.html", render("evaluation.html", title=title, evaluations=evaluations, metrics=metrics))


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
