"""FLOPs of an iteration, rows run for each useful one, and the fill of inference batches, against release 0.1.0.

python -m benchmarks.flops [FOLDER]

Nothing here is timed. The networks run on fake tensors, the collector on a virtual clock, and outcomes are drawn. The
release's side has that release's recipes, from the git history, and its rules on today's networks.
"""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from benchmarks.flops.iteration import Rows, draw_lengths, index_rows, released_rows_run, rows_run, split_epoch
from benchmarks.flops.row_cost import RowCost, count_row
from benchmarks.flops.virtual_collecting import Collection, Costs, collect
from vla_rl.config.recipes import load_config
from vla_rl.config.schema import Config
from vla_rl.doctor.memory_plan import Planner
from vla_rl.doctor.published import published_agent
from vla_rl.learner.memory_estimate import MemoryModel, scenes_gpu_bytes
from vla_rl.learner.on_policy.rescoring import MIN_SAMPLE_ROWS
from vla_rl.run_spec import prefix_bytes_per_episode
from vla_rl.runtime.profiling import GIB
from vla_rl.runtime.ranks import Ranks
from vla_rl.sim.protocol import Episode, Suite
from vla_rl.sim.registry import suite_for_planning

RELEASE = "ba7a3ab"
SUCCESS_RATES = {
    "libero_oft_grpo": 0.17,
    "libero_oft_grpo_1gpu": 0.17,
    "libero_oft_l1_grpo": 0.9,
    "libero_openvla_ppo": 0.5,
    "libero_pi0_ppo": 0.5,
    "libero_pi05_ppo": 0.5,
}
SEEDS = (10, 11, 12, 13, 14)
CARD_GIB = 79
# Assumed, to give the collector's clock its costs.
FLOPS_PER_SECOND = 450e12
SECONDS_PER_FRAME = 0.008
SECONDS_PER_STEP = 0.003
SECONDS_PER_DECODED_TOKEN = 0.03


class Side(NamedTuple):
    """A recipe, as it is today or as it was released."""

    config: Config
    is_release: bool
    network: Measurement  # from `describe_network`

    @property
    def cost(self) -> RowCost:
        return RowCost(*self.network["cost"])

    def index(self, lengths: dict[Episode, int]) -> np.ndarray:
        prefix_bytes = self.network["prefix_bytes"]
        stored_chunks = prefix_bytes_per_episode(self.config) / prefix_bytes if prefix_bytes else 0
        return index_rows(self.config, lengths, self.network["chunk"], stored_chunks)

    def rows_run(self, index: np.ndarray, minibatches: list[np.ndarray]) -> Rows:
        if self.is_release:
            return released_rows_run(self.config, minibatches)
        return rows_run(self.config, index, minibatches)


def load_released_recipe(recipe: str, folder: Path) -> Config:
    path = folder / f"{recipe}.yaml"
    path.write_bytes(subprocess.check_output(["git", "show", f"{RELEASE}:configs/{recipe}.yaml"]))
    return load_config(path)


def describe_network(config: Config, suite: Suite, is_release: bool) -> Measurement:
    model = MemoryModel(published_agent(config))
    scenes_bytes = scenes_gpu_bytes(config, suite, len(suite.tasks))
    recomputed_share = Planner(model, CARD_GIB * GIB, scenes_bytes).need(config).recomputed_share

    agent = published_agent(config)
    if is_release and agent.frozen_prefix:
        agent.frozen_prefix = "towers"
    policy = agent.policy
    return {
        "cost": count_row(agent, recomputed_share),
        "recomputed_share": recomputed_share,
        "prefix_bytes": model.tracer.prefix_row_bytes,
        "chunk": policy.chunk,
        "cameras": len(policy.view.cameras),
        "decoded_tokens": policy.action_size - 1 if policy.family == "openvla" else 0,
    }


def collect_on_all_ranks(side: Side, suite: Suite, lengths: dict[Episode, int]) -> list[Collection]:
    config = side.config
    network = side.network
    frames_seconds = network["cameras"] * SECONDS_PER_FRAME
    batch_seconds = config.rollout.batch_size * side.cost.act / FLOPS_PER_SECOND
    costs = Costs(
        batch=batch_seconds + network["decoded_tokens"] * SECONDS_PER_DECODED_TOKEN,
        chunk=network["chunk"] * SECONDS_PER_STEP + frames_seconds,
        start=suite.settle_steps * SECONDS_PER_STEP + frames_seconds,
    )
    collections = []
    for rank in range(config.learner.ranks):
        shard = dict(Ranks(rank, config.learner.ranks).shard(list(lengths.items())))
        collection = collect(
            suite,
            shard,
            workers=config.env.workers,
            episodes_per_worker=config.env.episodes_per_worker,
            batch_size=config.rollout.batch_size,
            chunk=network["chunk"],
            has_critic=not config.algo.grouped,
            costs=costs,
            waits=not side.is_release,
        )
        collections.append(collection)
    return collections


def count_iteration(side: Side, suite: Suite, success_rate: float, seed: int) -> Measurement:
    """Return an iteration's FLOPs by phase, its rows of inference, and the slowest rank's time to collect."""
    config = side.config
    cost = side.cost
    lengths = draw_lengths(config, suite, success_rate, seed)
    collections = collect_on_all_ranks(side, suite, lengths)
    inference_rows = config.rollout.batch_size * sum(collection.batches for collection in collections)

    def flops(rows: Rows, row_flops: float) -> float:
        return rows.total * row_flops + rows.not_stored * cost.prefix

    index = side.index(lengths)
    (shuffled,) = split_epoch(index, 1, seed)
    minibatches = split_epoch(index, config.learner.minibatches, seed)
    sample = side.rows_run(index, [shuffled[:MIN_SAMPLE_ROWS]])
    useful_rows = sum(collection.rows for collection in collections)
    return {
        "act": inference_rows * cost.act,
        "sample": 0 if side.is_release else flops(sample, cost.score),
        "rescore": flops(side.rows_run(index, [shuffled]), cost.score),
        "train": config.learner.epochs * flops(side.rows_run(index, minibatches), cost.train),
        "unpadded": useful_rows * cost.act + config.learner.epochs * len(index) * cost.train,
        "useful_rows": useful_rows,
        "inference_rows": inference_rows,
        "collect_seconds": max(collection.seconds for collection in collections),
    }


def mean_over_seeds(measure: Callable[[int], Measurement]) -> Measurement:
    measurements = [measure(seed) for seed in SEEDS]
    return {key: fmean(measurement[key] for measurement in measurements) for key in measurements[0]}


def rows_per_useful_row(side: Side, suite: Suite, ranks: int, success_rate: float) -> float:
    side = side._replace(config=side.config.changed("learner", ranks=ranks))
    useful = 0
    computed = 0
    for seed in SEEDS:
        index = side.index(draw_lengths(side.config, suite, success_rate, seed))
        useful += len(index)
        computed += side.rows_run(index, split_epoch(index, side.config.learner.minibatches, seed)).total
    return computed / useful


def print_flops(recipe: str, today: Side, before: Measurement, after: Measurement) -> None:
    released = before["act"] + before["rescore"] + before["train"]
    agreeing = after["act"] + after["sample"] + after["train"]
    differing = agreeing + after["rescore"]
    decodes_with_a_cache = today.network["decoded_tokens"] > 0  # so its scoring never rounds as its acting did
    print_row(
        f"`{recipe}`",
        f"{SUCCESS_RATES[recipe]:.0%}",
        f"{released / 1e15:.0f}",
        "" if decodes_with_a_cache else f"{released / agreeing:.2f}x",
        f"{released / differing:.2f}x",
        f"{released / after['unpadded']:.2f}x",
        f"{today.network['recomputed_share']:.0%}",
        f"{before['useful_rows'] / before['inference_rows']:.0%}",
        f"{after['useful_rows'] / after['inference_rows']:.0%}",
        f"{before['collect_seconds'] / after['collect_seconds']:.2f}x",
    )


def main(folder: Path) -> None:
    results = Results(folder)
    suite = suite_for_planning(load_config("libero_oft_grpo").env)
    sides = {}
    print_header(
        "Recipe", "Success", "PFLOP in 0.1.0", "Fewer, if no rescoring is needed", "If it is", "Limit",
        "Blocks recomputed", "Fill in 0.1.0", "Fill", "Collecting, faster by",
    )  # fmt: skip
    for recipe, success_rate in SUCCESS_RATES.items():
        counts = []
        for config, is_release in ((load_released_recipe(recipe, folder), True), (load_config(recipe), False)):
            name = f"{recipe} {'released' if is_release else 'today'}"
            network = results.get(f"{name} network", partial(describe_network, config, suite, is_release))
            side = Side(config, is_release, network)
            sides[recipe, is_release] = side
            counts.append(mean_over_seeds(partial(count_iteration, side, suite, success_rate)))
        print_flops(recipe, sides[recipe, False], *counts)

    print()
    cases = [(ranks, success_rate) for ranks in (8, 16) for success_rate in (0.17, 0.5, 0.9)]
    print_header("Recipe", *(f"{ranks} ranks, {success_rate:.0%}" for ranks, success_rate in cases))
    for recipe in SUCCESS_RATES:
        if sides[recipe, False].config.learner.ranks == 1:
            continue
        cells = []
        for case in cases:
            before, after = (rows_per_useful_row(sides[recipe, flag], suite, *case) for flag in (True, False))
            cells.append(f"{after:.2f} ({before:.2f})")
        print_row(f"`{recipe}`", *cells)


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-flops"))
