"""Merging a rank-32 adapter into a random OpenVLA of the real size, against peft; then one prediction from the result.

python -m benchmarks.merge [FOLDER]

It needs 31 GB of disk, and 17 GiB of memory for peft and for the prediction. Both merges start with the base out of
the page cache, and end with their output on the disk.
"""

import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.common import Results, timed

RANK, SHARD_BYTES = 32, 4 * 10**9
# The layers that OpenVLA's own fine-tuning adapts. `proj` also catches the patch convolutions.
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS += ["qkv", "proj", "q", "kv", "fc1", "fc2", "fc3", "lm_head"]
OPTIONS = {"family": "openvla-oft", "stats_key": "libero_10", "dtype": "bfloat16"}


def shard_names(shapes: dict) -> dict[str, list[str]]:
    shards, size = defaultdict(list), 0
    for name, shape in shapes.items():
        shards[f"model-{size // SHARD_BYTES + 1:05d}-of-00004.safetensors"].append(name)
        size += 2 * shape.numel()
    return shards


def build(folder: Path) -> None:
    import peft
    import torch
    from accelerate import init_empty_weights
    from safetensors.torch import save_file

    from tests.support import tiny
    from vla_rl.files import read_json, write_json
    from vla_rl.policies.openvla.policy import OftTokenPolicy, Settings

    base = tiny.openvla(folder / "base")  # for its tokenizer and statistics
    for shard in base.glob("*.safetensors"):
        shard.unlink()
    text = {"model_type": "llama", "vocab_size": 32064, "pad_token_id": 32000}
    config = read_json(base / "config.json") | {
        "text_config": text,
        "timm_model_kwargs": None,
        "image_sizes": [224] * 2,
    }
    write_json(base / "config.json", config)
    with init_empty_weights():
        policy = OftTokenPolicy(Settings(config, tiny.PIXELS, None, None, range(7)))
    shapes = {policy.stored_name(name): tensor.shape for name, tensor in policy.named_parameters()}
    assert (len(shapes), sum(shape.numel() for shape in shapes.values())) == (982, 7_541_237_184)

    noise = (0.02 * torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes))).bfloat16()
    shards = shard_names(shapes)
    for file, names in shards.items():
        tensors = {name: noise[i : i + shapes[name].numel()].view(shapes[name]).clone() for i, name in enumerate(names)}
        save_file(tensors, base / file, {"format": "pt"})
    write_json(
        base / "model.safetensors.index.json", {"weight_map": {n: f for f, names in shards.items() for n in names}}
    )

    halves = {}
    for module in (name.removesuffix(".weight") for name in shapes if name.endswith(".weight")):
        if module.rpartition(".")[2] in TARGETS:
            outputs, *inputs = shapes[f"{module}.weight"]
            halves[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, *inputs) / RANK
            halves[f"base_model.model.{module}.lora_B.weight"] = 0.01 * torch.randn(
                outputs, RANK, *[1] * len(inputs[1:])
            )
    peft.LoraConfig(r=RANK, lora_alpha=16, target_modules=TARGETS).save_pretrained(folder / "adapter")
    save_file(halves, folder / "adapter" / "adapter_model.safetensors")


def merge_with_peft(folder: Path) -> None:
    import peft
    from safetensors.torch import save_file

    from vla_rl import load_policy

    policy = peft.PeftModel.from_pretrained(
        load_policy(folder / "base", **OPTIONS), folder / "adapter"
    ).merge_and_unload()
    tensors = {policy.stored_name(name): tensor for name, tensor in policy.state_dict().items()}
    (folder / "peft").mkdir()
    for file, names in shard_names({name: tensor.shape for name, tensor in tensors.items()}).items():
        save_file({name: tensors[name] for name in names}, folder / "peft" / file, {"format": "pt"})
    os.sync()


def predict(folder: Path) -> None:
    import numpy as np

    from vla_rl import load_policy

    image = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    actions = load_policy(folder / "ours", **OPTIONS).predict([image], "pick up the red block")
    assert actions.shape == (8, 7)
    assert np.isfinite(actions).all()


STEPS = {"build": build, "peft": merge_with_peft, "predict": predict}


def main(folder: Path) -> None:
    def step(name: str) -> list[object]:
        return [sys.executable, "-m", "benchmarks.merge", folder, name]

    def cold(command: list[object]) -> dict[str, float]:
        for output in ("peft", "ours"):
            shutil.rmtree(folder / output, ignore_errors=True)
        os.sync()
        for shard in (folder / "base").glob("*.safetensors"):
            with shard.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(command)

    results = Results(folder)
    results.get("build", lambda: timed(step("build")))
    command = [Path(sys.executable).with_name("vla-rl"), "merge", folder / "adapter", "--base", folder / "base"]
    rows = {
        "peft: load, merge, save": results.get("peft", lambda: cold(step("peft"))),
        "`vla-rl merge`": results.get("ours", lambda: cold([*command, "--out", folder / "ours"])),
        "Load the merge in bfloat16 and predict once": results.get("predict", lambda: timed(step("predict"))),
    }
    print("| | Time | Peak memory |\n|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row['seconds']:.0f} s | {row['peak_gib']:.2f} GiB |")
    theirs, ours, _ = rows.values()
    speed, memory = theirs["seconds"] / ours["seconds"], ours["peak_gib"] / theirs["peak_gib"]
    print(f"\n{speed:.2f}x as fast, in {memory:.1%} of the memory")


if __name__ == "__main__":
    chosen = Path(sys.argv[1] if sys.argv[1:] else "checkpoints/benchmark-merge")
    (STEPS[sys.argv[2]] if sys.argv[2:] else main)(chosen)
