"""The recipe `libero_cpu`: its gain on the official evaluation states, sampled and greedy, and its learning curve.

python -m benchmarks.libero_cpu [FOLDER]

Every step resumes. The curve is written to FOLDER/curve.svg.
"""

from pathlib import Path

from benchmarks.common import compare_stages, folder_argument, print_header, print_row, run_vla_rl
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.reporting.html import render

RECIPE = "libero_cpu"
GREEDY = ("eval.temperature=0", "eval.seeds=1", "eval.videos=0")


def main(folder: Path) -> None:
    run = folder / "run"
    run_vla_rl("train", RECIPE, f"run.dir={run}")
    curve = render("curve.svg", curve=read_metrics(run))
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
