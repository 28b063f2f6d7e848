"""The policy of `libero_goal_cpu`, trained with and without perturbations, on a sample of LIBERO-Plus's variants.

VLA_RL_LIBERO_PLUS=DIR python -m benchmarks.libero_plus [FOLDER]

Both runs start from one policy, which imitated clean demonstrations. Every step resumes.
"""

import json
import shutil
from pathlib import Path

from benchmarks.common import folder_argument, print_header, print_row, run_vla_rl
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.evaluation.statistics import describe_change
from vla_rl.files import read_json

RECIPE = "libero_goal_cpu"
PERTURB = {
    "camera_angle": 30,
    "camera_distance": 0.3,
    "camera_aim": 5,
    "light": 0.3,
    "color": 0.1,
    "noise": 8,
    "blur": 3,
    "arm": 0.04,
    "share": 0.7,
}
EVALUATING = ("eval.renderer=cpu", "eval.videos=0")
VARIANTS = ("env.suite=libero_plus", "env.tasks=all", "env.base_suites=goal", "env.base_tasks=1,4,8", "env.sample=150")


def train_both(plain: Path, perturbed: Path) -> None:
    training = (RECIPE, "run.iterations=60", *EVALUATING)
    run_vla_rl("train", *training, f"run.dir={plain}")
    perturbing = (f"env.perturb={json.dumps(PERTURB)}", "eval.perturbed=false")
    run_vla_rl("train", *training, *perturbing, f"run.dir={perturbed}", f"policy.path={plain / 'base'}")


def compare(first: Path, second: Path, out: Path) -> dict:
    shutil.rmtree(out, ignore_errors=True)
    run_vla_rl("compare", first, second, "eval.videos=0", "--out", out)
    return read_json(out / "comparison.json")


def print_comparison(title: str, comparison: dict) -> None:
    episodes = comparison["episodes"]
    rates = [f"{successes / episodes:.1%}" for successes in comparison["successes"]]
    print_row(title, episodes, *rates, describe_change(comparison))


def main(folder: Path) -> None:
    runs = (folder / "plain", folder / "perturbed")
    train_both(*runs)
    for run in runs:
        run_vla_rl("eval", run / "latest/merged", RECIPE, *VARIANTS, *EVALUATING, "--out", folder / f"plus-{run.name}")
    stock = compare(*(run / "eval/after" for run in runs), folder / "comparison-stock")
    plus = compare(*(folder / f"plus-{run.name}" for run in runs), folder / "comparison-plus")

    for run in runs:
        print(f"{run.name}: {sum(line['env_steps'] for line in read_metrics(run)):,} simulator steps")
    print_header("", "Episodes", "Plain RL", "With perturbations", "Change")
    print_comparison("Stock tasks", stock)
    for kind in plus["kinds"]:
        print_comparison(f"Plus: {kind['kind']}", kind)
    print_comparison("Plus: all", plus)


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-libero-plus"))
