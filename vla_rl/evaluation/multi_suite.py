"""Evaluating one checkpoint on several suites."""

from pathlib import Path
from typing import Any

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.results import RESULTS_FILE, merge_results
from vla_rl.files import require_new, safe_name, write_json
from vla_rl.runtime.ranks import Launch, run_alone


def evaluate_suites(
    evaluations: list[Evaluation], out: Path, display: Display, launch: Launch = run_alone
) -> dict[str, Any]:
    """Run the evaluations, and return their joint results. If there are several, each gets a subfolder of `out`."""
    if len(evaluations) == 1:
        return evaluations[0].run(out, display, launch=launch)

    folders = [safe_name(Path(evaluation.suite.name).name) for evaluation in evaluations]
    if len(set(folders)) < len(folders):
        raise UserError(f"Two of the suites have the same name: {', '.join(folders)}.")
    own_names = {*folders, RESULTS_FILE, "report.html"}
    holds_other_files = out.is_file() or any(path.name not in own_names for path in out.glob("*"))
    if holds_other_files:
        require_new(out)

    results_by_folder = {}
    for folder, evaluation in zip(folders, evaluations, strict=True):
        results_by_folder[folder] = evaluation.run(out / folder, display, launch=launch)
    results = merge_results(results_by_folder)
    write_json(out / RESULTS_FILE, results)
    return results
