"""The CPU recipes of Meta-World and ManiSkill: success on held-out starts after imitation, and then after PPO.

python -m benchmarks.simulator_recipes [FOLDER]

It needs the extras `metaworld` and `maniskill`. Every run resumes. The minutes are those since the last interruption.
"""

from functools import partial
from pathlib import Path

from benchmarks.common import TRAIN_VLA, Results, compare_stages, folder_argument, print_header, print_row, run_command

RECIPES = ("metaworld_cpu", "maniskill_cpu")


def main(folder: Path) -> None:
    results = Results(folder)
    print_header("Recipe", "Before", "After", "Paired change", "Minutes")
    for recipe in RECIPES:
        run = folder / recipe
        usage = results.get(recipe, partial(run_command, [TRAIN_VLA, recipe, f"run.dir={run}"]))
        success_cells = compare_stages(run / "eval", folder / f"{recipe}-comparison")
        print_row(f"`{recipe}`", *success_cells, f"{usage['seconds'] / 60:.1f}")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-simulator-recipes"))
