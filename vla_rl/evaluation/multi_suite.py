"""Evaluating one checkpoint on several suites."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import LOG_FILE
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.results import RESULTS_FILE, merge_results, read_results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.files import safe_name, write_json
from vla_rl.folders import lock_folder, require_new, set_aside_content
from vla_rl.policies.loading import Checkpoint
from vla_rl.runtime.ranks import Launch, run_alone
from vla_rl.sim.mixture import suite_label
from vla_rl.sim.protocol import Suite
from vla_rl.sim.task_selection import select_in_each


def plan_evaluations(settings: EvalSettings, suites: Sequence[Suite], checkpoint: Checkpoint) -> list[Evaluation]:
    """Return an evaluation of each suite, on its share of `env.tasks`."""
    tasks_of_suites = select_in_each(suites, settings.env.tasks)
    return [
        Evaluation(settings, suite, checkpoint, tasks) for suite, tasks in zip(suites, tasks_of_suites, strict=True)
    ]


def evaluate_suites(
    evaluations: list[Evaluation], out: Path, display: Display, launch: Launch = run_alone, replace: bool = False
) -> dict[str, Any]:
    """Run the evaluations, and return their joint results. If there are several, each gets a subfolder of `out`."""
    folders = [safe_name(suite_label(evaluation.suite)) for evaluation in evaluations]
    if replace:
        _set_aside_other_suites(out, folders, display)
    if len(evaluations) == 1:
        return evaluations[0].run(out, display, replace, launch)

    if len(set(folders)) < len(folders):
        raise UserError(f"Two of the suites have the same name: {', '.join(folders)}.")
    _require_own_folder(out, folders)

    results_by_folder = {}
    for folder, evaluation in zip(folders, evaluations, strict=True):
        with lock_folder(out / folder):
            results_by_folder[folder] = evaluation.run(out / folder, display, replace, launch)
    results = merge_results(results_by_folder)
    write_json(out / RESULTS_FILE, results)
    return results


def _set_aside_other_suites(out: Path, folders: list[str], display: Display) -> None:
    """One suite's evaluation lies in `out` itself, and it replaces another suite's there by itself."""
    own_logs = {out / LOG_FILE} if len(folders) == 1 else {out / folder / LOG_FILE for folder in folders}
    logs = {*out.glob(LOG_FILE), *out.glob(f"*/{LOG_FILE}")}
    logs -= {*out.glob(f"*.*/{LOG_FILE}")}  # those that were set aside before: no suite's folder has a dot
    if logs - own_logs:
        kept = set_aside_content(out, "earlier", LOG_FILE)
        display.say(f"Evaluating afresh. The evaluation of other suites is now {kept}.")


def _require_own_folder(out: Path, folders: list[str]) -> None:
    """Refuse a folder that holds anything but the beginning or the whole of an evaluation of these suites."""
    if not any((out / folder / LOG_FILE).is_file() for folder in folders):
        require_new(out)
    if (out / RESULTS_FILE).exists():
        try:
            stored_folders = {suite["folder"] for suite in read_results(out)["suites"]}
        except UserError as error:
            raise UserError(f"{error} Move it away, or name a new folder.") from None
        if not stored_folders <= set(folders):
            raise UserError(f"{out} holds an evaluation of other suites. Name a new folder.")
