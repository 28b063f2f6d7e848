"""A four-epoch update of SmolVLA's action expert over a frozen VLM, with and without the stored prefix.

python -m benchmarks.smolvla_update [FOLDER]

The network has its published size and random weights, in float32. Both sides are the learner's whole update.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from benchmarks.gpu_check.iteration import run_iteration
from benchmarks.synthetic import SyntheticRunSpec
from benchmarks.update import flat_gradient, least_seconds
from vla_rl.config.recipes import load_config
from vla_rl.policies.base import Inputs
from vla_rl.policies.prefix_cache import PrefixCache
from vla_rl.runtime.ranks import Ranks
from vla_rl.trainer import Trainer

ROWS = 4
SETTINGS = {
    "policy.family": "smolvla",
    "tune.vision": "frozen",
    "tune.language": "frozen",
    "tune.head": "full",
    "algo.critic_warmup": 0,
    "rollout.episodes": ROWS,
    "rollout.batch_size": ROWS,
    "learner.reuse_vision": True,
    "learner.epochs": 4,
    "learner.minibatches": 1,
    "learner.lr": 1e-6,
}


def measure(folder: Path) -> Measurement:
    trainer = Trainer(SyntheticRunSpec.of(load_config(None, SETTINGS), chunks=1), folder, Ranks())
    agent = trainer.model.agent
    buffer = trainer.buffer
    with trainer.open_rollouts() as rollouts:
        run_iteration(trainer, rollouts, 1, trainer.profiler.phase)
    stored_prefixes = buffer.newest.prefixes

    def update(prefixes: PrefixCache) -> None:
        buffer.newest.prefixes = prefixes
        trainer.algorithm.train(buffer, iteration=1)

    def gradient(prefixes: PrefixCache) -> Tensor:
        buffer.newest.prefixes = prefixes
        (minibatch,) = buffer.sample(1, np.random.default_rng(0), Ranks())
        agent.zero_grad()
        trainer.algorithm.updater.accumulate_gradient(buffer, minibatch, False)
        return flat_gradient(agent.policy)

    plain_gradient = gradient(PrefixCache())
    gradient_error = (gradient(stored_prefixes) - plain_gradient).norm() / plain_gradient.norm()
    agent.zero_grad()

    (minibatch,) = buffer.sample(1, np.random.default_rng(0), Ranks())
    rows = buffer.read(minibatch.rows, ["images", "state", "prompt"]).to(agent.policy.device)
    workloads = {
        "ours": partial(update, stored_prefixes),
        "prefix": partial(agent.run_frozen_prefix, Inputs(rows["images"], rows["state"], rows["prompt"])),
        "plain": partial(update, PrefixCache()),
    }
    return {"gradient error": gradient_error.item()} | least_seconds(workloads, rounds=1)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    result = Results(folder).get("smolvla", partial(measure, folder))
    print_header("Update", "Time", "Against plain")
    times = {
        "Plain: the prefix runs in every epoch": result["plain"],
        "If the update had to compute it once": result["ours"] + result["prefix"],
        "With the prefix that acting stored": result["ours"],
    }
    for title, seconds in times.items():
        print_row(title, f"{seconds:.1f} s", f"{result['plain'] / seconds:.1f}x")
    print(f"\nThe gradients differ by {result['gradient error']:.0e} of their norm.")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-smolvla-update"))
