"""Merging a rank-32 adapter into a random OpenVLA of the real size, against peft; then one prediction from the result.

python -m benchmarks.merge [FOLDER]

It needs 31 GB of disk, and 17 GiB of memory for peft and for the prediction. Both merges start with the base out of
the page cache, and end with their output on the disk.

Each step runs in a process of its own. It imports only what it needs, since imports add to its time and memory.
"""

import math
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import VLA_RL, Measurement, Results, folder_argument, print_header, print_row, run_command
from vla_rl.files import read_json, write_json

Shapes = Mapping[str, Sequence[int]]  # by the tensors' stored names

LORA_RANK = 32
SHARD_BYTES = 4 * 10**9
BFLOAT16_BYTES = 2
OPENVLA_TENSORS = 982
OPENVLA_PARAMETERS = 7_541_237_184
# The layers that OpenVLA's own fine-tuning adapts. `proj` also catches the patch convolutions.
LANGUAGE_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
VISION_TARGETS = ["qkv", "proj", "q", "kv", "fc1", "fc2", "fc3"]
LORA_TARGETS = LANGUAGE_TARGETS + VISION_TARGETS
POLICY_OPTIONS: dict[str, Any] = {"family": "openvla-oft", "stats_key": "libero_10", "dtype": "bfloat16"}


def assign_shards(shapes: Shapes) -> dict[str, list[str]]:
    """Return the names of the tensors that each file holds."""
    shards = defaultdict(list)
    offset = 0
    for name, shape in shapes.items():
        number = offset // SHARD_BYTES + 1
        shards[f"model-{number:05d}-of-00004.safetensors"].append(name)
        offset += BFLOAT16_BYTES * math.prod(shape)
    return shards


def write_base_config(base: Path) -> Shapes:
    """Write all of a full-size OpenVLA's files but its weights, and return the shapes of those."""
    import numpy as np
    from accelerate import init_empty_weights

    from tests.support import tiny
    from vla_rl.policies.normalizer import Normalizer
    from vla_rl.policies.openvla.base import OpenVlaSettings
    from vla_rl.policies.openvla.policy import OftTokenPolicy

    tiny.openvla(base)  # for its tokenizer and statistics
    for shard in base.glob("*.safetensors"):
        shard.unlink()
    full_size = {
        "text_config": {"model_type": "llama", "vocab_size": 32064, "pad_token_id": 32000},
        "timm_model_kwargs": None,
        "image_sizes": [224, 224],
    }
    config = read_json(base / "config.json") | full_size
    write_json(base / "config.json", config)

    # The shapes depend on no tokenizer or view, and on nothing of the actions but their number.
    placeholders: dict[str, Any] = {
        "tokenizer": None,
        "view": None,
        "action_normalizer": Normalizer(np.zeros(7), np.ones(7)),
    }
    with init_empty_weights():
        policy = OftTokenPolicy(OpenVlaSettings(config, tiny.PIXELS, **placeholders))
    shapes = {policy.stored_name(name): tensor.shape for name, tensor in policy.named_parameters()}
    assert len(shapes) == OPENVLA_TENSORS
    assert sum(shape.numel() for shape in shapes.values()) == OPENVLA_PARAMETERS
    return shapes


def write_base_weights(base: Path, shapes: Shapes) -> None:
    """Write random weights. To save time, each tensor is another window on the same noise."""
    import torch
    from safetensors.torch import save_file

    largest = max(math.prod(shape) for shape in shapes.values())
    noise = (0.02 * torch.randn(largest + len(shapes))).bfloat16()
    weight_map = {}
    for file, names in assign_shards(shapes).items():
        tensors = {}
        for start, name in enumerate(names):
            end = start + math.prod(shapes[name])
            tensors[name] = noise[start:end].view(shapes[name]).clone()
            weight_map[name] = file
        save_file(tensors, base / file, {"format": "pt"})
    write_json(base / "model.safetensors.index.json", {"weight_map": weight_map})


def write_adapter(adapter: Path, shapes: Shapes) -> None:
    import peft
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, shape in shapes.items():
        module, _, parameter = name.rpartition(".")
        _, _, layer = module.rpartition(".")
        if parameter != "weight" or layer not in LORA_TARGETS:
            continue
        outputs, inputs, *kernel = shape  # only a convolution has a kernel
        unit_kernel = [1] * len(kernel)
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(LORA_RANK, inputs, *kernel) / LORA_RANK
        tensors[f"base_model.model.{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, LORA_RANK, *unit_kernel)
    peft.LoraConfig(r=LORA_RANK, lora_alpha=16, target_modules=LORA_TARGETS).save_pretrained(str(adapter))
    save_file(tensors, adapter / "adapter_model.safetensors")


def build(folder: Path) -> None:
    shapes = write_base_config(folder / "base")
    write_base_weights(folder / "base", shapes)
    write_adapter(folder / "adapter", shapes)


def merge_with_peft(folder: Path) -> None:
    import peft
    from safetensors.torch import save_file

    from vla_rl import load_policy

    base = load_policy(folder / "base", **POLICY_OPTIONS)
    merged = peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload()
    tensors = {merged.stored_name(name): tensor for name, tensor in merged.state_dict().items()}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}

    out = folder / "peft"
    out.mkdir()
    for file, names in assign_shards(shapes).items():
        save_file({name: tensors[name] for name in names}, out / file, {"format": "pt"})
    os.sync()


def predict(folder: Path) -> None:
    import numpy as np

    from vla_rl import load_policy

    image = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    policy = load_policy(folder / "ours", **POLICY_OPTIONS)
    actions = policy.predict([image], "pick up the red block")
    assert actions.shape == (8, 7)
    assert np.isfinite(actions).all()


STEPS = {"build": build, "peft": merge_with_peft, "predict": predict}


def step_command(folder: Path, step: str) -> list[object]:
    return [sys.executable, "-m", "benchmarks.merge", folder, step]


def run_cold(folder: Path, command: Sequence[object]) -> Measurement:
    """Remove earlier merges and drop the base from the page cache, then measure a command."""
    for output in ("peft", "ours"):
        shutil.rmtree(folder / output, ignore_errors=True)
    os.sync()
    for shard in (folder / "base").glob("*.safetensors"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run_command(command)


def main(folder: Path) -> None:
    results = Results(folder)
    merge_command = [VLA_RL, "merge", folder / "adapter", "--base", folder / "base", "--out", folder / "ours"]
    results.get("build", partial(run_command, step_command(folder, "build")))
    peft_merge = results.get("peft", partial(run_cold, folder, step_command(folder, "peft")))
    our_merge = results.get("ours", partial(run_cold, folder, merge_command))
    prediction = results.get("predict", partial(run_command, step_command(folder, "predict")))

    rows = {
        "peft: load, merge, save": peft_merge,
        "`vla-rl merge`": our_merge,
        "Load the merge in bfloat16 and predict once": prediction,
    }
    print_header("", "Time", "Peak memory")
    for name, row in rows.items():
        print_row(name, f"{row['seconds']:.0f} s", f"{row['peak_gib']:.2f} GiB")
    speedup = peft_merge["seconds"] / our_merge["seconds"]
    memory_share = our_merge["peak_gib"] / peft_merge["peak_gib"]
    print(f"\n{speedup:.2f}x as fast, in {memory_share:.1%} of the memory")


if __name__ == "__main__":
    entry_point = STEPS[sys.argv[2]] if len(sys.argv) > 2 else main
    entry_point(folder_argument("checkpoints/benchmark-merge"))
