"""One checkpoint on several suites."""

from pathlib import Path
from typing import Any

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.statistics import summarize
from vla_rl.files import require_new, safe_name, write_json
from vla_rl.runtime.ranks import Launch, run_alone


def evaluate_suites(
    evaluations: list[Evaluation], out: Path, display: Display, launch: Launch = run_alone
) -> dict[str, Any]:
    """Several suites each get a folder in `out`, whose own results join theirs."""
    if len(evaluations) == 1:
        return evaluations[0].run(out, display, launch=launch)
    folders = [safe_name(Path(evaluation.suite.name).name) for evaluation in evaluations]
    if len(set(folders)) < len(folders):
        raise UserError(f"Two of the suites have the same name: {', '.join(folders)}.")
    if out.is_file() or any(path.name not in (*folders, "results.json", "report.html") for path in out.glob("*")):
        require_new(out)
    parts = {
        folder: evaluation.run(out / folder, display, launch=launch)
        for folder, evaluation in zip(folders, evaluations, strict=True)
    }
    results = parts[folders[0]] | {
        key: [row for part in parts.values() for row in part[key]] for key in ("tasks", "faults", "records")
    }
    results |= summarize([record["success"] for record in results["records"]])
    results["protocol"] = ", ".join(dict.fromkeys(part["protocol"] for part in parts.values()))
    results["suites"] = [part["suites"][0] | {"folder": folder} for folder, part in parts.items()]
    results["videos"] = [
        v | {"file": f"{folder}/{v['file']}"} for folder, part in parts.items() for v in part["videos"]
    ]
    write_json(out / "results.json", results)
    return results
