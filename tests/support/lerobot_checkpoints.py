"""Tiny pi0 and pi0.5 checkpoints with the keys, steps and tensor names that each release of LeRobot writes."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

STATE = "observation.state"
LM_HEAD = "model.paligemma_with_expert.paligemma.lm_head.weight"
EMBED_TOKENS = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
MODES = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}

_COMMON_KEYS = {
    "n_obs_steps": 1, "chunk_size": 4, "n_action_steps": 4, "max_state_dim": 32, "max_action_dim": 32,
    "normalization_mapping": MODES, "empty_cameras": 0, "tokenizer_max_length": 200, "device": "cuda", "use_amp": False,
    "push_to_hub": True, "repo_id": "me/tuned", "private": None, "tags": None, "license": None,
    "freeze_vision_encoder": False, "train_expert_only": False, "optimizer_lr": 2.5e-5, "optimizer_betas": [0.9, 0.95],
    "optimizer_eps": 1e-8, "optimizer_weight_decay": 0.01, "scheduler_warmup_steps": 1000,
    "scheduler_decay_steps": 30000, "scheduler_decay_lr": 2.5e-6,
}  # fmt: skip
_KEYS_0_3 = {
    "resize_imgs_with_padding": [tiny.IMAGE_SIZE] * 2, "adapt_to_pi_aloha": False, "proj_width": 1024, "num_steps": 2,
    "use_delta_joint_actions_aloha": False, "use_cache": True, "attention_implementation": "eager",
    "train_state_proj": True,
}  # fmt: skip
_KEYS_0_4 = {
    "paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m", "dtype": "float32", "use_peft": False,
    "num_inference_steps": 2, "time_sampling_beta_alpha": 1.5, "time_sampling_beta_beta": 1.0,
    "time_sampling_scale": 0.999, "time_sampling_offset": 0.001, "min_period": 0.004, "max_period": 4.0,
    "rtc_config": None, "image_resolution": [tiny.IMAGE_SIZE] * 2, "gradient_checkpointing": False,
    "compile_model": False, "compile_mode": "max-autotune", "optimizer_grad_clip_norm": 1.0, "pretrained_path": "base",
}  # fmt: skip
_KEYS_0_6 = _KEYS_0_4 | {
    "use_relative_actions": False, "relative_exclude_joints": ["gripper"], "action_feature_names": None,
    "pretrained_revision": None,
}  # fmt: skip
_KEYS = {"0.3": _KEYS_0_3, "0.4": _KEYS_0_4, "0.5.0": _KEYS_0_4, "0.6": _KEYS_0_6}


class LeRobotFiles:
    """The contents of a checkpoint, which a test edits and then writes. `base` holds weights in openpi's layout."""

    def __init__(self, base, version="0.6", cameras=("image", "image2"), state_size=8, action_size=7):
        self.base = base
        self.version = version
        self.family = base.name
        self.config = {"type": self.family} | _COMMON_KEYS | _KEYS[version]
        images = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 256, 256]} for name in cameras}
        self.config["input_features"] = images | {STATE: {"type": "STATE", "shape": [state_size]}}
        self.config["output_features"] = {"action": {"type": "ACTION", "shape": [action_size]}}
        self.statistics = {STATE: unit_statistics(state_size), "action": unit_statistics(action_size)}
        self.weights = {f"model.{name}": tensor for name, tensor in load_file(base / "model.safetensors").items()}
        if version in ("0.5.0", "0.6"):
            self.weights[EMBED_TOKENS] = self.weights[LM_HEAD].clone()
        self.pre, self.post = self._steps()

    def _steps(self):
        """Return each processor's steps in order, as the settings by registry name."""
        features = self.config["input_features"] | self.config["output_features"]
        normalizer = {"eps": 1e-8, "features": features, "norm_map": MODES}
        device = {"device_processor": {"device": "cuda", "float_dtype": None}}
        tokenizer = {"max_length": 200, "task_key": "task", "padding_side": "right", "padding": "max_length"}
        tokenizer |= {"truncation": True, "tokenizer_name": "google/paligemma-3b-pt-224"}
        relative = {}
        absolute = {}
        if self.version == "0.6":
            relative = {"relative_actions_processor": {"enabled": False, "exclude_joints": [], "action_names": None}}
            absolute = {"absolute_actions_processor": {"enabled": False}}

        pre = {"rename_observations_processor": {"rename_map": {}}, "to_batch_processor": {}}
        if self.family == "pi0":
            pre |= {"pi0_new_line_processor": {}, "tokenizer_processor": tokenizer} | device
            pre |= relative | {"normalizer_processor": normalizer}
        else:
            pre |= relative | {"normalizer_processor": normalizer, "pi05_prepare_state_tokenizer_processor_step": {}}
            pre |= {"tokenizer_processor": tokenizer} | device
        return pre, {"unnormalizer_processor": dict(normalizer)} | absolute | device

    def write(self, folder):
        self.write_without_weights(folder)
        weights = self.weights
        if self.version == "0.3":
            weights = {_before_transformers_4_52(name): tensor for name, tensor in weights.items()} | self._buffers()
        save_file(weights, folder / "model.safetensors")
        shutil.copyfile(self.base / "tokenizer.model", folder / "tokenizer.model")
        return folder

    def write_without_weights(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.version != "0.3":
            self._write_processor(folder, "policy_preprocessor", self.pre)
            self._write_processor(folder, "policy_postprocessor", self.post)

    def _write_processor(self, folder, name, steps):
        entries = []
        for index, (step, settings) in enumerate(steps.items()):
            entry = {"registry_name": step, "config": settings}
            if "normalizer" in step:
                entry["state_file"] = f"{name}_step_{index}_{step}.safetensors"
                tensors = {}
                for feature in self.statistics:
                    tensors |= self._tensors(feature, feature)
                save_file(tensors, folder / entry["state_file"])
            entries.append(entry)
        (folder / f"{name}.json").write_text(json.dumps({"name": name, "steps": entries}))

    def _buffers(self):
        buffers = self._tensors(STATE, "normalize_inputs.buffer_observation_state")
        for module in ("normalize_targets", "unnormalize_outputs"):
            buffers |= self._tensors("action", f"{module}.buffer_action")
        return buffers

    def _tensors(self, feature, prefix):
        return {f"{prefix}.{name}": torch.tensor(values) for name, values in self.statistics[feature].items()}


def unit_statistics(size):
    """Return statistics that leave values as they are, in every mode."""
    lows = dict.fromkeys(("min", "q01", "q10"), [-1.0] * size)
    highs = dict.fromkeys(("max", "q99", "q90"), [1.0] * size)
    return {"mean": [0.0] * size, "std": [1.0] * size} | lows | highs


def _before_transformers_4_52(name):
    name = name.replace("paligemma.model.language_model.", "paligemma.language_model.model.")
    name = name.replace("paligemma.lm_head.", "paligemma.language_model.lm_head.")
    return name.replace("paligemma.model.", "paligemma.")
