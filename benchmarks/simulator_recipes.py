"""The CPU recipes of Meta-World and ManiSkill: success on held-out starts after imitation, and then after PPO.

python -m benchmarks.simulator_recipes [FOLDER]

It needs the extras `metaworld` and `maniskill`. Every run resumes.
"""

from pathlib import Path

from benchmarks.common import compare_stages, folder_argument, print_header, print_row, run_vla_rl

RECIPES = ("metaworld_cpu", "maniskill_cpu")


def main(folder: Path) -> None:
    print_header("Recipe", "Before", "After", "Paired change")
    for recipe in RECIPES:
        run = folder / recipe
        run_vla_rl("train", recipe, f"run.dir={run}")
        print_row(f"`{recipe}`", *compare_stages(run / "eval", folder / f"{recipe}-comparison"))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-simulator-recipes"))
