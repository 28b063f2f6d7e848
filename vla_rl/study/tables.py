"""A study's summary as CSV, as LaTeX and as text. Settings are the user's own words, and stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from vla_rl.reporting.plots import printable
from vla_rl.study.grouping import Study
from vla_rl.study.statistics import Summary, summarize_group

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`'"}  # arguments of `\\`, or parts of ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_RESULT_TITLES = ("Seeds", "Before RL (%)", "After RL (%)", "95% interval", "Gain", "Simulator steps", "Hours")
ONE_SEED_NOTE = "* With one seed, the interval is over its episodes, and says nothing of other seeds."


class Table(NamedTuple):
    """The summary as people read it. Its first columns are settings, and the rest figures."""

    setting_columns: int
    header: list[str]
    rows: list[list[str]]
    has_single_seeds: bool


def summary_rows(study: Study) -> list[dict[str, Any]]:
    return [{"setting": group.label, **group.settings, **summarize_group(group)._asdict()} for group in study.groups]


def as_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, rows[0]))
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. An apostrophe marks it as text."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def make_table(study: Study) -> Table:
    setting_titles, setting_rows = _setting_columns(study)
    summaries = [summarize_group(group) for group in study.groups]
    rows = []
    for settings, summary in zip(setting_rows, summaries, strict=True):
        rows.append([*map(printable, settings), *_result_cells(summary)])
    has_single_seeds = any(summary.seeds == 1 for summary in summaries)
    return Table(len(setting_titles), [*map(printable, setting_titles), *_RESULT_TITLES], rows, has_single_seeds)


def _setting_columns(study: Study) -> tuple[list[str], list[list[str]]]:
    """Return the titles of the columns that tell the groups apart, and each group's cells."""
    groups = study.groups
    if any(group.name is not None for group in groups):
        return ["Setting"], [[group.label] for group in groups]
    if any(group.repeat > 1 for group in groups):
        return [*study.keys, "Repeat"], [[*group.settings.values(), str(group.repeat)] for group in groups]
    return study.keys, [list(group.settings.values()) for group in groups]


def _result_cells(summary: Summary) -> list[str]:
    def points(share: float | None, sign: str = "") -> str:
        return "" if share is None else f"{100 * share:{sign}.1f}"

    if not summary.seeds:
        return ["0", *[""] * (len(_RESULT_TITLES) - 1)]
    interval = f"{points(summary.success_low)} to {points(summary.success_high)}{'*' if summary.seeds == 1 else ''}"
    return [
        str(summary.seeds),
        points(summary.success_before),
        points(summary.success_rate),
        interval,
        points(summary.gain, "+"),
        f"{summary.env_steps:,}",
        f"{summary.hours:.3g}",
    ]


def as_latex(table: Table, notes: Sequence[str]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    alignment = "l" * table.setting_columns + "r" * len(_RESULT_TITLES)
    lines = [
        r"% Needs \usepackage{booktabs}. Means over seeds, with Student's t interval. The gain is in points.",
        *(f"% {printable(note)}" for note in notes),
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
    ]
    if table.has_single_seeds:
        lines.append(rf"\multicolumn{{{len(alignment)}}}{{l}}{{\footnotesize {ONE_SEED_NOTE}}}")
    return "\n".join([*lines, r"\end{tabular}", ""])


def as_text(table: Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if column < table.setting_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join([*lines, *([ONE_SEED_NOTE] if table.has_single_seeds else [])])
