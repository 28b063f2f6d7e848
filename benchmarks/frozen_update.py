"""A four-epoch update of pi0.5's action expert over a frozen VLM, against plain transformers and peft.

python -m benchmarks.frozen_update [FOLDER]

Both sides train the same rank-32 adapters on the same rows, in float32, at the real widths and token counts. Ours is
the learner's whole update. The plain side is only its forward and backward passes.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from benchmarks.gpu_check.iteration import run_iteration
from benchmarks.networks import RandomNetworks
from benchmarks.stock_models import LORA_RANK, make_stock_twin, stock_logp
from benchmarks.synthetic import SyntheticRunSpec
from benchmarks.update import DEVICE, flat_gradient, least_seconds
from vla_rl.config.recipes import load_config
from vla_rl.policies.base import Inputs, Policy
from vla_rl.runtime.ranks import Ranks
from vla_rl.trainer import Trainer

DEPTH = 3  # of each part of the network
EPOCHS = 4
ROWS = 2
ROUNDS = 2
SETTINGS = {
    "policy.family": "pi05",
    "tune.vision": "frozen",
    "tune.language": "frozen",
    "lora.rank": LORA_RANK,
    "algo.critic_warmup": 0,
    "rollout.episodes": ROWS,
    "rollout.batch_size": ROWS,
    "learner.reuse_vision": True,
    "learner.epochs": EPOCHS,
    "learner.minibatches": 1,
    "learner.lr": 1e-6,
}


class SharedWeightsSpec(SyntheticRunSpec):
    """Its policy keeps the weights that it drew, for the plain twin to share."""

    def load_policy(self) -> Policy:
        return RandomNetworks(self.config.policy, DEVICE, self.depth).load_policy()


def measure(folder: Path) -> Measurement:
    spec = SharedWeightsSpec.of(load_config(None, SETTINGS), chunks=1, depth=DEPTH)
    trainer = Trainer(spec, folder, Ranks())
    agent = trainer.model.agent
    for parameter in agent.trainable().values():
        parameter.detach().normal_(std=0.01)
    with trainer.open_rollouts() as rollouts:
        run_iteration(trainer, rollouts, 1, trainer.profiler.phase)

    plain = spec.load_policy()
    make_stock_twin(agent.policy, plain)
    (minibatch,) = trainer.buffer.sample(1, np.random.default_rng(0), Ranks())
    rows = trainer.buffer.read(minibatch.rows, ["images", "state", "prompt", "choice"]).to(DEVICE)
    inputs = Inputs(rows["images"], rows["state"], rows["prompt"])

    stored = inputs.with_prefix(trainer.buffer.read_prefixes(minibatch.rows, DEVICE))
    agent.policy.score(stored, rows["choice"], temperature=1.0).logp.mean().backward()
    stock_logp(plain, inputs, rows["choice"]).mean().backward()
    gradient_error = (flat_gradient(agent.policy) - flat_gradient(plain)).norm() / flat_gradient(plain).norm()

    def plain_update() -> None:
        for _ in range(EPOCHS):
            stock_logp(plain, inputs, rows["choice"]).mean().backward()

    workloads = {
        "ours": partial(trainer.algorithm.train, trainer.buffer, iteration=1),
        "prefix": partial(agent.run_frozen_prefix, inputs),
        "plain": plain_update,
    }
    return {"gradient error": gradient_error.item()} | least_seconds(workloads, ROUNDS)


def main(folder: Path) -> None:
    if DEVICE.type == "cpu":
        torch.set_num_threads(1)
    result = Results(folder).get("pi05", partial(measure, folder))
    print_header("With the prefix stored while acting", "If the update had to compute it once", "Gradient error")
    print_row(
        f"{result['plain'] / result['ours']:.1f}x",
        f"{result['plain'] / (result['ours'] + result['prefix']):.1f}x",
        f"{result['gradient error']:.0e}",
    )


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-frozen-update"))
