"""`report.html`, for an evaluation or a run. It needs no network and no scripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from vla_rl.evaluation.statistics import describe
from vla_rl.files import write_text


def write_report(
    folder: Path, title: str, evaluations: dict[str, dict[str, Any]], metrics: Sequence[dict[str, Any]] = ()
) -> None:
    """`evaluations` maps each one's folder, relative to `folder`, to its results."""
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        Path(__file__).with_name("report.html").read_text()
    )
    write_text(
        folder / "report.html",
        template.render(title=title, evaluations=evaluations, metrics=metrics, describe=describe),
    )
