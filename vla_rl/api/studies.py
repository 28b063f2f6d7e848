"""Running many settings and seeds, and summarising them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vla_rl.config.recipes import DEFAULT, Overrides
from vla_rl.display import Display, Terminal
from vla_rl.files import Paths, as_paths, expand_home
from vla_rl.folders import lock_folder


def sweep(
    recipe: str | Path | None,
    over: Mapping[str, Sequence[Any]],
    out: str | Path,
    settings: Overrides = (),
    *,
    parallel: int | None = None,
    display: Display | None = None,
) -> list[Path]:
    """Start or resume a run for each combination of the values in `over`, report on them, and return their folders.

    A run that fails does not stop the others. `vla_rl.errors.WorkerError` names it once they have finished.
    """
    from vla_rl.sweep.plan import plan_runs

    folder = expand_home(out)
    runs = plan_runs(recipe or DEFAULT, settings, over, folder)

    from vla_rl.sweep.runner import run_sweep

    run_sweep(runs, folder, list(over), parallel, display or Terminal())
    return [run.folder for run in runs]


def report(
    runs: Paths,
    out: str | Path,
    *,
    metrics: Sequence[str] = (),
    ignore: Sequence[str] = (),
    labels: Mapping[str | Path, str] | None = None,
    display: Display | None = None,
) -> list[dict[str, Any]]:
    """Group runs by the settings that differ, write their tables and figures, and return the rows of `summary.csv`.

    `metrics` are further keys of `metrics.jsonl` to draw. The settings in `ignore` do not tell groups apart.
    `labels` name groups, each by one of its runs.
    """
    from vla_rl.study.folder import claim_report_folder, write_study
    from vla_rl.study.grouping import group_runs
    from vla_rl.study.runs import find_runs

    study = group_runs(find_runs([expand_home(path) for path in as_paths(runs)]), ignored_keys=ignore)
    study = study.with_names({expand_home(run): label for run, label in (labels or {}).items()})
    study.check_metrics(metrics)
    folder = expand_home(out)
    with lock_folder(folder):
        claim_report_folder(folder)
        return write_study(study, folder, display or Terminal(), metrics)
