"""`vla-rl doctor`'s memory estimate against one rank's measured peak, on the shipped recipes with random weights.

python -m benchmarks.memory [FOLDER]

A GPU runs them at full size. A CPU runs them in float32, one layer deep and on two rows, and counts the growth of the
process.
"""

from functools import partial
from pathlib import Path

import peft  # noqa: F401  (loaded before measuring, so that it is not counted)
import torch

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row, run_in_new_process
from benchmarks.networks import RandomNetworks
from vla_rl.config.recipes import load_config
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.memory_estimate import estimate_memory
from vla_rl.learner.memory_trace import PROMPT_TOKENS, act, backward, example_inputs
from vla_rl.learner.registry import make_algorithm
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.base import Inputs
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.profiling import GIB, peak_bytes, reset_peak
from vla_rl.runtime.ranks import Ranks

RECIPES = ("libero_oft_grpo_1gpu", "libero_oft_l1_grpo", "libero_openvla_ppo", "libero_pi0_ppo", "libero_pi05_ppo")
CPU_SETTINGS = {"policy.dtype": "float32", "learner.micro_batch": 2, "rollout.batch_size": 2}
COLUMNS = ("acting estimate", "acting", "updating estimate", "updating")


def measure(recipe: str) -> Measurement:
    """Return the estimated and the measured bytes, for acting on one batch and for one optimizer step."""
    device = choose_device("auto")
    full_size = device.type == "cuda"
    settings = {} if full_size else CPU_SETTINGS
    config = load_config(recipe, settings | {"learner.ranks": 1})
    networks = RandomNetworks(config.policy, device, depth=None if full_size else 1)
    algorithm = make_algorithm(AlgorithmSettings.from_config(config))
    estimate = estimate_memory(algorithm.build_agent(networks), config)

    reset_peak(device)
    baseline_bytes = peak_bytes(device)
    agent = algorithm.build_agent(networks)
    algorithm.setup(ParallelModel(agent, config.learner, world_size=1, device=device), Ranks())
    del agent.policy.weights  # it would keep the bfloat16 copies of what trains in float32

    reset_peak(device)
    inputs = example_inputs(agent, config.rollout.batch_size, PROMPT_TOKENS).to(device)
    choice = act(agent, inputs)[1]  # the update starts from images, as the estimate's does
    acting_bytes = peak_bytes(device) - baseline_bytes

    rows = torch.zeros(config.learner.micro_batch, dtype=torch.long)
    reset_peak(device)
    for _ in range(2):  # the second micro-batch runs while the first one's gradients are held
        backward(agent, Inputs(*(column[rows] for column in inputs)), choice[rows])
    algorithm.optimizers["policy"].step()
    updating_bytes = peak_bytes(device) - baseline_bytes

    return {
        "acting estimate": estimate.acting,
        "acting": acting_bytes,
        "updating estimate": estimate.updating,
        "updating": updating_bytes,
    }


def main(folder: Path) -> None:
    results = Results(folder)
    print_header("Recipe", "Acting: estimate", "measured", "Updating: estimate", "measured")
    for recipe in RECIPES:
        sizes = results.get(recipe, partial(run_in_new_process, measure, recipe))
        print_row(f"`{recipe}`", *(f"{sizes[column] / GIB:.1f} GiB" for column in COLUMNS))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-memory"))
