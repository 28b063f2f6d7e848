"""A study's curves as vector figures: each metric against each axis, with a line and a band for each group."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from vla_rl.checkpoint.metrics_file import VALIDATION_SUCCESS
from vla_rl.files import safe_name
from vla_rl.reporting.plots import plot_style, printable
from vla_rl.study.grouping import Study
from vla_rl.study.runs import AXES
from vla_rl.study.statistics import RATE_BOUNDS, UNBOUNDED, mean_curve

_STANDARD_METRICS = {VALIDATION_SUCCESS: "Success in validation", "success_rate": "Success in training"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_WIDTH_INCHES = 4.2
_PLOT_INCHES = 2.7
_LEGEND_LINE_INCHES = 0.18
_LEGEND_CHARACTERS = 60


class Drawing(NamedTuple):
    name: str  # of its files, without a suffix
    title: str
    axis_title: str
    files: dict[str, bytes]  # by suffix


def draw_figures(study: Study, more_metrics: Sequence[str]) -> Iterator[Drawing]:
    keys = [key for key in dict.fromkeys([*_STANDARD_METRICS, *more_metrics]) if key in study.metric_keys]
    stems: set[str] = set()
    for number, key in enumerate(keys):
        stem = f"{safe_name(key)}_{number}" if safe_name(key) in stems else safe_name(key)
        stems.add(stem)
        title = _STANDARD_METRICS.get(key, printable(key))
        for axis, axis_title in AXES.items():
            with plot_style():
                figure = _draw_curves(study, key, title, axis)
                files = {"svg": _export(figure, "svg", "Date"), "pdf": _export(figure, "pdf", "CreationDate")}
            yield Drawing(f"{stem}_by_{axis}", title, axis_title, files)


def _draw_curves(study: Study, key: str, title: str, axis: str) -> Figure:
    is_share = "success" in key.partition("/")[0] or key.startswith(("validation/success", "validation/suite_success"))
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    lines = []
    labels = []
    for index, group in enumerate(study.groups):
        curve = mean_curve(group, key, axis, RATE_BOUNDS if is_share else UNBOUNDED)
        if curve is None:
            continue
        xs, band = curve
        turn, color_index = divmod(index, len(_COLORS))
        color = _COLORS[color_index]
        line_style = _LINE_STYLES[turn % len(_LINE_STYLES)]
        axes.fill_between(xs, band.low, band.high, color=color, alpha=0.15, linewidth=0)
        lines += axes.plot(xs, band.mean, color=color, linestyle=line_style, marker="." if len(xs) < 4 else "")
        labels.append(textwrap.fill(printable(group.label), _LEGEND_CHARACTERS, max_lines=4))

    axes.set(xlabel=AXES[axis], ylabel=textwrap.fill(title, 40, max_lines=2))
    axes.set_xlim(left=0)
    if axis != "hours":
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10]))
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if is_share:
        axes.set_ylim(-0.01, 1.01)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_lines = sum(label.count("\n") + 1 for label in labels) if len(study.groups) > 1 else 0
    if legend_lines:
        figure.legend(lines, labels, loc="outside lower center", fontsize=8)
    figure.set_size_inches(_WIDTH_INCHES, _PLOT_INCHES + _LEGEND_LINE_INCHES * legend_lines)
    return figure


def _export(figure: Figure, suffix: str, date_field: str) -> bytes:
    """Without a date, the same runs give the same file."""
    content = io.BytesIO()
    figure.savefig(content, format=suffix, metadata={date_field: None})
    return content.getvalue()
