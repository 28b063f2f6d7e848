"""Writing a study: `report.html`, `summary.csv`, `summary.tex` and `figures/`. `report.json` lists the figures."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.statistics import describe
from vla_rl.files import atomic_write, check_format, read_json, write_json, write_text
from vla_rl.folders import make_folder, remove_files, require_new
from vla_rl.reporting.html import render
from vla_rl.study.figures import draw_figures
from vla_rl.study.grouping import Study
from vla_rl.study.runs import StudiedRun
from vla_rl.study.tables import ONE_SEED_NOTE, as_csv, as_latex, as_text, make_table, summary_rows

REPORT_FILE = "report.json"
FORMAT = 1
_FIGURES = "figures"


def claim_report_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier report, which is replaced."""
    if not (folder / REPORT_FILE).exists():
        require_new(folder)
    _earlier_figures(folder)


def write_study(
    study: Study, folder: Path, display: Display, more_metrics: Sequence[str] = (), notes: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Write into a folder whose lock the caller holds, and return the rows of the summary."""
    rows = summary_rows(study)
    table = make_table(study)
    caveats = study.caveats()
    drawings = list(draw_figures(study, more_metrics))
    files = {f"{drawing.name}.{suffix}": data for drawing in drawings for suffix, data in drawing.files.items()}

    remove_files(folder / _FIGURES, [name for name in _earlier_figures(folder) if name not in files])
    write_json(folder / REPORT_FILE, {"format": FORMAT, "figures": list(files)})
    make_folder(folder / _FIGURES)
    for name, data in files.items():
        with atomic_write(folder / _FIGURES / name) as scratch:
            scratch.write_bytes(data)
    write_text(folder / "summary.csv", as_csv(rows))
    write_text(folder / "summary.tex", as_latex(table, caveats))
    page = render(
        "study.html",
        title=folder.resolve().name,
        table=table,
        one_seed_note=ONE_SEED_NOTE,
        notes=[*notes, *caveats],
        drawings=drawings,
        runs=[_describe_run(run, group.label, folder) for group in study.groups for run in group.runs],
    )
    write_text(folder / "report.html", page)

    display.say("\n".join([as_text(table), *caveats]))
    display.say(f"Report: {folder / 'report.html'}, beside summary.csv, summary.tex and {_FIGURES}/")
    return rows


def _earlier_figures(folder: Path) -> list[str]:
    path = folder / REPORT_FILE
    if not path.exists():
        return []
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    names = content.get("figures")
    if not isinstance(names, list) or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"vla-rl did not write {path}, or it is damaged. Name a new folder.")
    return names


def _describe_run(run: StudiedRun, label: str, folder: Path) -> dict[str, Any]:
    page = run.folder / "report.html"
    setups = run.provenance.setups
    done = run.metrics[-1]["iteration"] if run.metrics else 0
    return {
        "name": run.folder.resolve().name,
        "link": f"./{os.path.relpath(page.resolve(), folder.resolve())}" if page.exists() else None,
        "label": label,
        "seed": run.seed,
        "result": describe(run.after) if run.after else f"at iteration {done} of {run.settings['run.iterations']}",
        "code": str(setups[-1].code) if setups else "not recorded",
    }
