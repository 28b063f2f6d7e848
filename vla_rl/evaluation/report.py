"""`report.html`, for an evaluation, a comparison or a run. It needs no network and no scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.evaluation.statistics import describe, describe_change
from vla_rl.files import write_text


def write_report(
    folder: Path, title: str, evaluations: dict[str, dict[str, Any]], metrics: Sequence[dict[str, Any]] = ()
) -> None:
    """`evaluations` maps each one's folder, relative to `folder`, to its results."""
    _write(folder, "evaluation.html", title=title, evaluations=evaluations, metrics=metrics)


def write_comparison(folder: Path, comparison: dict[str, Any]) -> None:
    _write(folder, "comparison.html", title="Comparison", comparison=comparison)


def _write(folder: Path, template: str, **values: Any) -> None:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("pages")), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template(template).render(describe=describe, describe_change=describe_change, **values)
    write_text(folder / "report.html", page)
