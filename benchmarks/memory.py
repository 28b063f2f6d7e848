"""`vla-rl doctor`'s memory estimate against one rank's measured peak, on the shipped recipes with random weights.

python -m benchmarks.memory [FOLDER]

A GPU runs them at full size. A CPU runs them in float32, one layer deep and on two rows, and counts the growth of the
process.
"""

import sys
from functools import partial
from pathlib import Path

import peft  # noqa: F401  (loaded now, so that it is not counted)
import torch
from vla_rl.learner.update import Learner

from benchmarks.common import Results, in_a_new_process
from benchmarks.networks import random_policy
from vla_rl.config.recipes import load_config
from vla_rl.doctor.footprint import PROMPT_TOKENS, act, backward, estimate_memory, example_inputs
from vla_rl.policies.base import Inputs
from vla_rl.policies.tuning import make_agent
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.profiling import GIB, peak_bytes, reset_peak
from vla_rl.runtime.ranks import Ranks

RECIPES = ("libero_oft_grpo_1gpu", "libero_oft_l1_grpo", "libero_openvla_ppo", "libero_pi0_ppo", "libero_pi05_ppo")
SMALL = {"policy.dtype": "float32", "learner.micro_batch": 2, "rollout.batch_size": 2}


def measure(recipe: str) -> dict[str, float]:
    device = choose_device("auto")
    depth, settings = (None, {}) if device.type == "cuda" else (1, SMALL)
    config = load_config(recipe, settings | {"learner.ranks": 1})
    estimate = estimate_memory(make_agent(random_policy(config.policy, device, depth), config), config)
    reset_peak(device)
    before, learner = peak_bytes(device), Learner(random_policy(config.policy, device, depth), config, Ranks(), device)
    learner.agent.policy.weights = None  # it would keep the bfloat16 copies of what trains in float32
    reset_peak(device)
    inputs, choice = act(
        learner.agent, example_inputs(learner.agent, config.rollout.batch_size, PROMPT_TOKENS).to(device)
    )
    acting, rows = peak_bytes(device) - before, torch.zeros(config.learner.micro_batch, dtype=torch.long)
    reset_peak(device)
    for _ in range(2):
        backward(learner.agent, Inputs(*(part[rows] for part in inputs)), choice[rows])
    learner.optimizer.step()
    sizes = estimate.acting, acting, estimate.updating, peak_bytes(device) - before
    return dict(zip(("acting estimate", "acting", "updating estimate", "updating"), sizes, strict=True))


def main(folder: Path) -> None:
    results = Results(folder)
    print("| Recipe | Acting: estimate | measured | Updating: estimate | measured |\n|---|---|---|---|---|")
    for recipe in RECIPES:
        row = results.get(recipe, partial(in_a_new_process, measure, recipe))
        print(f"| `{recipe}` | {' | '.join(f'{size / GIB:.1f} GiB' for size in row.values())} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-memory"))
