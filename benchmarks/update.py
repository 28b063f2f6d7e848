"""A micro-batch's forward and backward pass, against plain transformers and peft, at real widths and token counts.

python -m benchmarks.update [FOLDER]

Both sides train the same rank-32 adapters on the language model and the head, over frozen vision towers. Depths 1 and
3 are extrapolated to the real one. A GPU also runs the real depth itself, in float32 and in bfloat16.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from benchmarks.networks import RandomNetworks
from benchmarks.stock_models import LORA_RANK, make_stock_twin, stock_logp, tower_images
from vla_rl.config.recipes import load_config
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.memory_trace import Allocations, act, example_inputs
from vla_rl.learner.registry import make_algorithm
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.runtime.devices import choose_device, release_memory


class RealSize(NamedTuple):
    language_layers: int
    tower_layers: float  # for OpenVLA, the mean of its two towers
    prompt_tokens: int  # of a LIBERO prompt


FAMILIES = {
    "pi0": RealSize(language_layers=18, tower_layers=27, prompt_tokens=16),
    "pi05": RealSize(language_layers=18, tower_layers=27, prompt_tokens=16),
    "openvla": RealSize(language_layers=32, tower_layers=24.5, prompt_tokens=30),
    "openvla-oft": RealSize(language_layers=32, tower_layers=24.5, prompt_tokens=30),
}
SHALLOW_DEPTH = 1
DEEP_DEPTH = 3
ROUNDS = 5
GPU_BATCH_SIZES = {"float32": 4, "bfloat16": 8}
DEVICE = choose_device("auto")
ON_GPU = DEVICE.type == "cuda"


def read_clock() -> float:
    """Return wall time once a GPU has finished its work, or else this process's CPU time."""
    if ON_GPU:
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()


def least_seconds(workloads: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Run the workloads in turn for some rounds, and return the least time of each."""
    seconds: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, workload in workloads.items():
            started = read_clock()
            workload()
            seconds[name].append(read_clock() - started)
    return {name: min(samples) for name, samples in seconds.items()}


def peak_tensor_bytes(workload: Callable[[], object]) -> int:
    with Allocations() as allocations:
        workload()
    return allocations.peak


def flat_gradient(policy: Policy) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters() if parameter.grad is not None])


def build_models(family: str, depth: int | None, dtype: str) -> tuple[Agent, Policy]:
    """Return our agent, with random weights and adapters, and its stock twin."""
    settings = {
        "policy.family": family,
        "policy.dtype": dtype,
        "tune.vision": "frozen",
        "lora.rank": LORA_RANK,
        "algo.name": "grpo",
        "learner.reuse_vision": True,
    }
    config = load_config(None, settings)
    networks = RandomNetworks(config.policy, DEVICE, depth)
    agent = make_algorithm(AlgorithmSettings.from_config(config)).build_agent(networks)
    agent.read_weights(DEVICE)
    for parameter in agent.trainable().values():
        parameter.detach().normal_(std=0.01)

    twin = networks.load_policy()
    make_stock_twin(agent.policy, twin)
    return agent, twin


def measure(family: str, depth: int | None, dtype: str) -> Measurement:
    """Return each side's seconds, apart for the towers and the rest, its peak bytes, and how the gradients differ."""
    release_memory()
    agent, plain = build_models(family, depth, dtype)
    ours = agent.policy
    batch_size = GPU_BATCH_SIZES[dtype] if ON_GPU else 1
    inputs = example_inputs(agent, batch_size, FAMILIES[family].prompt_tokens).to(DEVICE)
    inputs_with_features, choice = act(agent, inputs)

    def our_pass() -> None:
        ours.score(inputs_with_features, choice, temperature=1.0).logp.mean().backward()

    def plain_pass() -> None:
        stock_logp(plain, inputs, choice).mean().backward()

    our_bytes = peak_tensor_bytes(our_pass)
    plain_bytes = peak_tensor_bytes(plain_pass)
    plain_gradient = flat_gradient(plain)
    gradient_error = (flat_gradient(ours) - plain_gradient).norm() / plain_gradient.norm()

    workloads: dict[str, Callable[[], object]] = {
        "ours": our_pass,
        "plain": plain_pass,
        "ours towers": partial(ours.perceive, inputs.images),
        "plain towers": partial(plain.perceive, tower_images(plain, inputs.images)),
    }
    seconds = least_seconds(workloads)
    seconds["plain"] -= seconds["plain towers"]  # only the plain pass runs the towers itself
    return {"ours bytes": our_bytes, "plain bytes": plain_bytes, "gradient error": gradient_error.item(), **seconds}


def extrapolate(real_size: RealSize, shallow: Measurement, deep: Measurement) -> Measurement:
    """Extend times and bytes to the real depth, along the line through the two measured depths."""
    extrapolated = {}
    for key in shallow:
        real_depth = real_size.tower_layers if "towers" in key else real_size.language_layers
        per_layer = (deep[key] - shallow[key]) / (DEEP_DEPTH - SHALLOW_DEPTH)
        extrapolated[key] = shallow[key] + per_layer * (real_depth - SHALLOW_DEPTH)
    extrapolated["gradient error"] = deep["gradient error"]
    return extrapolated


def print_comparison(family: str, depth: str, row: Measurement) -> None:
    plain_seconds = row["plain"] + row["plain towers"]
    speedup = plain_seconds / (row["ours"] + row["ours towers"])
    speedup_reusing_vision = plain_seconds / row["ours"]
    memory_share = row["ours bytes"] / row["plain bytes"]
    print_row(
        family,
        depth,
        f"{speedup:.2f}x",
        f"{speedup_reusing_vision:.2f}x",
        f"{memory_share:.0%}",
        f"{row['gradient error']:.0e}",
    )


def main(folder: Path) -> None:
    results = Results(folder)
    if not ON_GPU:
        torch.set_num_threads(1)

    def measure_once(family: str, depth: int | None, dtype: str = "float32") -> Measurement:
        return results.get(f"{family} {depth} {dtype}", partial(measure, family, depth, dtype))

    print_header("Family", "Depth", "Speed", "With `reuse_vision`", "Memory", "Gradient error")
    for family, real_size in FAMILIES.items():
        deep = measure_once(family, DEEP_DEPTH)
        shallow = measure_once(family, SHALLOW_DEPTH)
        print_comparison(family, str(DEEP_DEPTH), deep)
        print_comparison(family, "extrapolated", extrapolate(real_size, shallow, deep))
        if ON_GPU:
            for dtype in GPU_BATCH_SIZES:
                print_comparison(family, f"real, {dtype}", measure_once(family, None, dtype))


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-update"))
