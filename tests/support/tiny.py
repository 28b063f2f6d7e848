"""Random checkpoints of a few layers, in each family's published layout."""

import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from vla_rl.policies.compact.policy import CompactConfig, CompactPolicy
from vla_rl.policies.openpi import network as openpi
from vla_rl.policies.openvla.network import L1Head, Projector, VisionBackbone, language_model

TEXT = "in what action should the robot take to out go left right pick up put red green blue block on and it now"
WORDS = TEXT.split()
IMAGE_SIZE = 28
WIDTH = 32
PIXELS = [{"mean": [0.48, 0.45, 0.4], "std": [0.23, 0.22, 0.22]}, {"mean": [0.5] * 3, "std": [0.5] * 3}]


def statistics(size, **more):
    bounds = {"q01": [-0.9] * size, "q99": [0.9] * size, "min": [-1.2] * size, "max": [1.2] * size}
    return {"mean": [0.01] * size, "std": [0.5] * size} | bounds | more


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _randomise(tensors):
    """Weights of a size that lets every input reach the output, as default initialisations of this width do not."""
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            spread = 1 if "embed_tokens" in name else tensor[0].numel() ** -0.5
            tensors[name] = torch.randn(tensor.shape) * spread * (0.3 if ".dense." in name else 1)
        elif name.endswith("dense.bias"):  # pi0.5's scale, shift and gate
            tensors[name] = (torch.arange(len(tensor)) >= len(tensor) * 2 // 3).float()
        elif name.endswith("gamma"):
            tensors[name] = torch.ones_like(tensor)
    return {name.replace(".gamma", ".scale_factor"): tensor.contiguous() for name, tensor in tensors.items()}


def _state(prefix, module):
    return _randomise({prefix + name: tensor for name, tensor in module.state_dict().items()})


def compact(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    CompactPolicy(CompactConfig(vocabulary=WORDS, cameras=["scene"], image_size=16, chunk=2, width=64)).save(folder)
    return folder


def openvla(folder, l1=False, film=False, dtype=torch.float32, action_size=7, suites=("quiz", "libero_10_no_noops")):
    """Without `l1`, the files serve for OpenVLA and for token OFT alike."""
    torch.manual_seed(0)
    text = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    action = statistics(action_size, mask=[True] * (action_size - 1) + [False])
    config = {
        "model_type": "openvla",
        "auto_map": {"AutoConfig": "configuration_prismatic.OpenVLAConfig"},
        "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
        "timm_model_kwargs": [
            {"embed_dim": 16, "depth": 2, "num_heads": 2},
            {"embed_dim": 8, "depth": 3, "num_heads": 2},
        ],
        "image_sizes": [IMAGE_SIZE] * 2,
        "n_action_bins": 256,
        "pad_to_multiple_of": 64,
        "text_config": text | {"model_type": "llama", "vocab_size": 32064, "pad_token_id": 32000},
        "norm_stats": {"bridge_orig": {"action": statistics(action_size, q99=[0.1] * action_size)}},
    }
    _write(folder / "config.json", config)
    _write(
        folder / "preprocessor_config.json", {"image_resize_strategy": "resize-naive", "tvf_normalize_params": PIXELS}
    )
    _write(folder / "dataset_statistics.json", {key: {"action": action, "proprio": statistics(8)} for key in suites})
    (folder / "configuration_prismatic.py").write_text("raise SystemExit('code from a checkpoint was run')\n")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "<s>", "</s>", *WORDS])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))

    tensors = _state("vision_backbone.", VisionBackbone(config, PIXELS, None))
    tensors |= _state("projector.", Projector(24, 96, WIDTH, WIDTH))
    tensors |= _state("language_model.", language_model(config["text_config"], causal=True))
    tensors["language_model.lm_head.weight"][:31744] *= 0.01  # like a trained model, it prefers action tokens
    tensors["language_model.lm_head.weight"][32000:] *= 0.01
    shards = {name: f"model-0000{1 + name.startswith('language')}-of-00002.safetensors" for name in tensors}
    _write(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    for file in set(shards.values()):
        save_file({k: t.to(dtype) for k, t in tensors.items() if shards[k] == file}, folder / file, {"format": "pt"})
    if l1:
        head = _state("module.model.", L1Head(WIDTH, action_size))
        head["module.model.fc2.weight"] *= 0.1
        torch.save(head, folder / "action_head--100_checkpoint.pt")
        torch.save(_state("module.", Projector(8, WIDTH, WIDTH)), folder / "proprio_projector--100_checkpoint.pt")
    if film:
        torch.save(_film_backbone(config), folder / "vision_backbone--100_checkpoint.pt")
    return folder


def _film_backbone(config):
    """As OFT's trainer writes it: wrapped blocks, with LoRA of rank 32 (alpha 16) left unmerged on each `qkv`."""
    tensors = {}
    for name, tensor in _state("vision_backbone.", VisionBackbone(config, PIXELS, WIDTH)).items():
        parts = name.split(".")
        if parts[2] == "blocks" and parts[4] not in ("scale", "shift"):
            parts.insert(4, "block")
        if parts[-2] == "qkv":
            stem = ".".join(parts[:-1])
            tensors[f"{stem}.lora_A.default.weight"] = 0.2 * torch.randn(32, len(tensor) // 3)
            tensors[f"{stem}.lora_B.default.weight"] = 0.2 * torch.randn(len(tensor), 32)
            parts.insert(-1, "base_layer")
        tensors[".".join(parts)] = tensor
    return tensors


def pi_tensors(family):
    torch.manual_seed(0)
    naming, shapes = openpi.TensorNames({}), {}
    for root, width in (("model.vlm.language_model", WIDTH), ("model.dit", 48)):
        shapes[f"{root}.layers.0.self_attn.k_proj.weight"] = (16, width)
        shapes[f"{root}.layers.0.self_attn.q_proj.weight"] = (32, width)
        shapes |= {f"{root}.layers.{layer}.mlp.up_proj.weight": (64, width) for layer in range(2)}
    shapes |= {
        "model.vlm.language_model.embed_tokens.weight": (320, WIDTH),
        "model.vlm.vision_tower.embeddings.patch_embedding.weight": (32, 3, 14, 14),
        "model.vlm.vision_tower.embeddings.position_embedding.weight": ((IMAGE_SIZE // 14) ** 2, 32),
        "model.vlm.vision_tower.encoder.layers.0.mlp.fc1.weight": (48, 32),
        "action_out_proj.weight": (32, 48),
        "state_proj.weight": (48, 32),
    }
    network = openpi.build({naming(name): shape for name, shape in shapes.items()}, naming, family == "pi05", 4, "sdpa")
    tensors = {naming(name): tensor for name, tensor in _state("", network).items()}
    tensors[openpi.EMBEDDING[0]] /= WIDTH**0.5  # Gemma scales it up again
    return tensors | {f"{openpi.UNUSED[0]}weight": torch.zeros(320, 48)}


def pi_tokenizer(path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 5),
        model_writer=model,
        vocab_size=310,
        hard_vocab_limit=False,
        model_type="bpe",
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return path


def pi(folder, family):
    """openpi's layout, plus the tokenizer that real ones lack."""
    _write(folder / "config.json", {"action_dim": 32, "action_horizon": 4, "paligemma_variant": "gemma_2b"})
    norm_stats = {"norm_stats": {"state": statistics(8), "actions": statistics(7)}}
    _write(folder / "assets/physical-intelligence/libero/norm_stats.json", norm_stats)
    save_file(pi_tensors(family), folder / "model.safetensors")
    pi_tokenizer(folder / "tokenizer.model")
    return folder


def lerobot(folder, family):
    """The weights of `pi`, in LeRobot's layout."""
    images = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 256, 256]} for name in ("image", "image2")}
    config = {
        "type": family,
        "chunk_size": 4,
        "n_action_steps": 3,
        "tokenizer_max_length": 200,
        "input_features": images | {"observation.state": {"type": "STATE", "shape": [8]}},
        "output_features": {"action": {"type": "ACTION", "shape": [7]}},
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"},
    }
    _write(folder / "config.json", config)
    features = {"observation.state": statistics(8), "action": statistics(7)}
    values = {f"{feature}.{key}": torch.tensor(v) for feature, found in features.items() for key, v in found.items()}
    for processor in ("preprocessor", "postprocessor"):
        file = f"policy_{processor}_step_1_normalizer_processor.safetensors"
        _write(
            folder / f"policy_{processor}.json",
            {"steps": [{"registry_name": "device_processor"}, {"state_file": file}]},
        )
        save_file(values, folder / file)
    save_file({f"model.{name}": tensor for name, tensor in pi_tensors(family).items()}, folder / "model.safetensors")
    pi_tokenizer(folder / "tokenizer.model")
    return folder


_PI = {"stats_key": "physical-intelligence/libero", "flow_steps": 3, "chunk": 2}
# Each kind of policy: the checkpoint that it loads, and its `policy.*` keys.
KINDS = {
    "compact": ("compact", {}),
    "openvla": ("tokens", {"family": "openvla", "stats_key": "quiz"}),
    "oft-tokens": ("tokens", {"family": "openvla-oft", "stats_key": "quiz", "chunk": 2}),
    "oft-l1": ("l1", {"stats_key": "quiz", "chunk": 2}),
    "oft-film": ("film", {"stats_key": "quiz", "chunk": 2, "distribution": "gaussian"}),
    "pi0": ("pi0", _PI | {"preset": "pi0_libero"}),
    "pi05": ("pi05", _PI | {"preset": "pi05_libero"}),
    "pi05-noise": ("pi05", _PI | {"preset": "pi05_default", "flow": "noise"}),
}


def build_all(root):
    compact(root / "compact")
    openvla(root / "tokens")
    openvla(root / "l1", l1=True)
    openvla(root / "film", l1=True, film=True)
    pi(root / "pi0", "pi0")
    pi(root / "pi05", "pi05")
    return root
