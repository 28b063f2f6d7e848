"""A micro-batch's forward and backward pass, against plain transformers and peft, at real widths and token counts.

python -m benchmarks.update [FOLDER]

Both sides train the same rank-32 adapters on the language model and the head, over frozen vision towers. Depths 1 and
3 are extrapolated to the real one. A GPU also runs the real depth itself, in float32 and in bfloat16.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peft
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.common import Results
from benchmarks.networks import random_policy
from vla_rl.config.recipes import load_config
from vla_rl.doctor.footprint import Allocations, act, example_inputs
from vla_rl.policies.base import Inputs, Policy
from vla_rl.policies.flow import sde_step
from vla_rl.policies.tuning import make_agent
from vla_rl.runtime.devices import choose_device, release_memory

# The layers of the language model and of the towers (for OpenVLA, the mean of the two), and a LIBERO prompt's tokens.
FAMILIES = {"pi0": (18, 27, 16), "pi05": (18, 27, 16), "openvla": (32, 24.5, 30), "openvla-oft": (32, 24.5, 30)}
DEPTHS, ROUNDS, DEVICE = (1, 3), 5, choose_device("auto")
CUDA = DEVICE.type == "cuda"


def plain_tokens(policy: Policy, inputs: Inputs, choice: Tensor) -> Tensor:
    """The whole causal language model, with logits for every position and the whole vocabulary."""
    (embeddings, mask), rows, count = policy.prefix(inputs), len(choice), choice[0].numel()
    if policy.causal:
        tail = policy.embed(policy.ids.start + choice[:, 0, :-1])
    else:
        tail = pad(policy.embed(choice.new_full((rows, 1), 2)), (0, 0, count, 0))
    with policy.autocast():
        given = torch.cat([embeddings, tail], dim=1), pad(mask, (0, tail.shape[1]), value=True)
        logits = policy.language_model(inputs_embeds=given[0], attention_mask=given[1], use_cache=False).logits
    actions = logits[:, embeddings.shape[1] - 1 :][:, :count, policy.ids].float()
    return actions.log_softmax(-1).gather(-1, choice.view(rows, count, 1))


def three_cameras(images: Tensor) -> Tensor:
    return torch.cat([images, torch.zeros_like(images[:, :1])], dim=1)


def plain_flow(policy: Policy, inputs: Inputs, choice: Tensor) -> Tensor:
    """The stock forward pass on openpi's input: a masked third camera, and the prompt padded to its limit."""
    network, (chain, step), rows = policy.network, policy.unpack(choice), torch.arange(len(choice))
    prompt = pad(inputs.prompt, (0, policy.prompt_tokenizer.max_tokens - inputs.prompt.shape[1]))
    ids = pad(prompt, (3 * 256, 0), value=network.config.vlm_config.image_token_id)
    mask = ids > 0
    mask[:, 2 * 256 : 3 * 256] = False
    given = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "noise": chain[rows, step],
        "timestep": 1 - step / policy.steps,
    }
    given["pixel_values"] = three_cameras(inputs.images).permute(0, 1, 4, 2, 3) / 255 * 2 - 1
    given["pixel_attention_mask"] = mask.new_ones(len(choice), 3)
    if policy.has_state_token:
        given["state"] = pad(inputs.state, (0, policy.width - policy.state_size))
    with policy.autocast():
        velocity = network(**given).logits.float()
    law = sde_step(given["noise"], velocity, step, policy.steps, torch.full_like(given["timestep"], 0.5))
    return law.log_prob(chain[rows, step + 1])[:, : policy.chunk, : policy.action_size]


def stock_twin(ours: Policy, twin: Policy) -> Policy:
    """The same weights and adapters, in peft's own layers and an unchanged Llama."""
    twin.weights, adapters = ours.weights, {name: it for name, it in ours.state_dict().items() if ".lora_" in name}
    twin.read_weights(DEVICE)
    if twin.discrete:
        twin.language_model.model.layers[-1].mlp.__class__ = LlamaMLP
    targets = "|".join({name.partition(".lora_")[0] for name in adapters})
    peft.inject_adapter_in_model(peft.LoraConfig(r=32, lora_alpha=32, target_modules=targets), twin)
    for name, values in adapters.items():
        twin.get_parameter(name).data = values.clone()
    return twin


def seconds(work: Callable[[], object]) -> float:
    clock = (lambda: torch.cuda.synchronize() or time.perf_counter()) if CUDA else time.process_time
    started = clock()
    work()
    return clock() - started


def measure(family: str, depth: int | None, dtype: str) -> dict[str, float]:
    release_memory()
    settings = {"policy.family": family, "policy.dtype": dtype, "tune.vision": "frozen", "lora.rank": 32}
    config = load_config(None, settings | {"algo.name": "grpo", "learner.reuse_vision": True})
    agent = make_agent(random_policy(config.policy, DEVICE, depth), config)
    agent.read_weights(DEVICE)
    for parameter in agent.trainable().values():
        parameter.detach().normal_(std=0.01)
    ours, plain = agent.policy, stock_twin(agent.policy, random_policy(config.policy, DEVICE, depth))
    frames = example_inputs(agent, (8 if dtype == "bfloat16" else 4) if CUDA else 1, FAMILIES[family][2]).to(DEVICE)
    stored, choice = act(agent, frames)
    passes = {
        "ours": lambda: ours.score(stored, choice, 1.0).logp.mean().backward(),
        "plain": lambda: (plain_tokens if ours.discrete else plain_flow)(plain, frames, choice).mean().backward(),
    }
    found, gradients = {}, []
    for (name, run), policy in zip(passes.items(), (ours, plain), strict=True):
        with Allocations() as allocations:
            run()
        found[f"{name} bytes"] = allocations.peak
        gradients.append(torch.cat([it.grad.flatten() for it in policy.parameters() if it.grad is not None]))
    found["gradient error"] = ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()
    passes["ours towers"] = partial(ours.perceive, frames.images)
    passes["plain towers"] = partial(plain.perceive, frames.images if ours.discrete else three_cameras(frames.images))
    rounds = [{name: seconds(run) for name, run in passes.items()} for _ in range(ROUNDS)]
    found |= {name: min(one[name] for one in rounds) for name in passes}
    return found | {"plain": found["plain"] - found["plain towers"]}


def extrapolate(family: str, few: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    def at_depth(key: str) -> float:
        per_layer = (more[key] - few[key]) / (DEPTHS[1] - DEPTHS[0])
        return few[key] + per_layer * (FAMILIES[family]["towers" in key] - DEPTHS[0])

    return {key: at_depth(key) for key in few} | {"gradient error": more["gradient error"]}


def main(folder: Path) -> None:
    results = Results(folder)
    torch.set_num_threads(torch.get_num_threads() if CUDA else 1)
    print("| Family | Depth | Speed | With `reuse_vision` | Memory | Gradient error |\n|---|---|---|---|---|---|")
    for family in FAMILIES:

        def get(depth: int | None, dtype: str = "float32", family: str = family) -> dict[str, float]:
            return results.get(f"{family} {depth} {dtype}", partial(measure, family, depth, dtype))

        rows = {str(DEPTHS[1]): get(DEPTHS[1]), "extrapolated": extrapolate(family, *map(get, DEPTHS))}
        rows |= {f"real, {dtype}": get(None, dtype) for dtype in ("float32", "bfloat16") if CUDA}
        for name, row in rows.items():
            plain = row["plain"] + row["plain towers"]
            speeds = f"{plain / (row['ours'] + row['ours towers']):.2f}x | {plain / row['ours']:.2f}x"
            memory = row["ours bytes"] / row["plain bytes"]
            print(f"| {family} | {name} | {speeds} | {memory:.0%} | {row['gradient error']:.0e} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-update"))
