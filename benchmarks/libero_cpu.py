"""The recipe `libero_cpu`: its gain on the official evaluation states, sampled and greedy, and its learning curve.

python -m benchmarks.libero_cpu [FOLDER]

Every step resumes. The curve is written to FOLDER/curve.svg.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.common import VLA_RL, folder_argument, print_header, print_row
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.evaluation.statistics import describe, describe_change
from vla_rl.files import read_json
from vla_rl.reporting.html import render

RECIPE = "libero_cpu"
GREEDY = ("eval.temperature=0", "eval.seeds=1", "eval.videos=0")


def run_vla_rl(*arguments: object) -> None:
    """Run the command with its progress on stderr, so that stdout holds only the table."""
    subprocess.run([VLA_RL, *map(str, arguments)], check=True, stdout=sys.stderr)


def compare_stages(evaluations: Path, out: Path) -> list[str]:
    """Return table cells for the evaluations `before` and `after` in a folder, and for their paired change."""
    before = evaluations / "before"
    after = evaluations / "after"
    shutil.rmtree(out, ignore_errors=True)
    run_vla_rl("compare", before, after, "eval.videos=0", "--out", out)
    return [
        describe(read_json(before / "results.json")),
        describe(read_json(after / "results.json")),
        describe_change(read_json(out / "comparison.json")),
    ]


def main(folder: Path) -> None:
    run = folder / "run"
    run_vla_rl("train", RECIPE, f"run.dir={run}")
    curve = render("curve.svg", metrics=read_metrics(run))
    (folder / "curve.svg").write_text(curve + "\n")

    run_vla_rl("eval", run / "base", RECIPE, *GREEDY, "--out", folder / "greedy/before")
    run_vla_rl("eval", run / "latest/merged", RECIPE, *GREEDY, "--out", folder / "greedy/after")
    sampled = compare_stages(run / "eval", folder / "comparison-sampled")
    greedy = compare_stages(folder / "greedy", folder / "comparison-greedy")

    print_header("Actions", "Before", "After", "Paired change")
    print_row("sampled", *sampled)
    print_row("greedy", *greedy)


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-libero-cpu"))
