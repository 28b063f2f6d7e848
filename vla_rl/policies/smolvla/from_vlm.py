"""Making a new SmolVLA from a bare SmolVLM2, as LeRobot does: its first text layers, and a random action expert."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from vla_rl.errors import UserError
from vla_rl.files import write_json
from vla_rl.model_files import hub
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.policies.lerobot.processors import POSTPROCESSOR_FILE, PREPROCESSOR_FILE
from vla_rl.policies.smolvla import tensor_names
from vla_rl.policies.smolvla.config import (
    MAX_TOKENS,
    MODES,
    PUBLISHED_HORIZON,
    PUBLISHED_LAYERS,
    new_config,
    read_config,
)
from vla_rl.policies.smolvla.layers import CrossAttentionLayer
from vla_rl.policies.smolvla.network import SmolVlaNetwork
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.policies.smolvla.policy import FRAME_SIZE, make_view
from vla_rl.policies.smolvla.vlm_files import VlmFiles, read_vlm_config
from vla_rl.policies.source import CONFIG_FILE, Source
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

_TEXT_LAYER = re.compile(r"model\.text_model\.layers\.(?P<index>\d+)\.")
_CHUNK = 10  # as most of LeRobot's users execute


class NewSmolVla:
    """Making one checks the VLM's files and the options, and reads no weights."""

    def __init__(self, source: Source, options: SmolVlaOptions) -> None:
        self._source = source
        self._vlm_config = read_vlm_config(source.config, source.folder)
        self._vlm_files = VlmFiles.in_folder(source.folder)
        self._name = _name_for_lerobot(source.folder)
        for key in ("vlm", "stats_key"):
            if getattr(options, key):
                raise UserError(f"{source.folder} is a bare SmolVLM2, to which policy.{key} does not apply. Remove it.")

        vlm_depth = self._vlm_config.text_config.num_hidden_layers
        self._depth = options.language_layers or min(PUBLISHED_LAYERS, vlm_depth)
        if self._depth > vlm_depth:
            raise UserError(f"policy.language_layers is {self._depth}, and {source.folder} has {vlm_depth}.")
        image_size = options.image_size or self._vlm_config.vision_config.image_size
        horizon = options.horizon or max(PUBLISHED_HORIZON, options.chunk or 1)
        chunk = options.chunk or min(_CHUNK, horizon)
        self._config = new_config(self._name, self._depth, image_size, horizon, chunk)
        self.view: View = make_view(options.cameras or LIBERO_ROBOT.cameras, min(FRAME_SIZE, image_size), image_size)
        with init_empty_weights(include_buffers=False):
            self._network = SmolVlaNetwork(read_config(self._config, "A new SmolVLA"), self._vlm_config)

    def write(self, out: Path) -> None:
        """Write a checkpoint that still lacks a robot and its statistics."""
        write_json(out / CONFIG_FILE, self._config)
        for name, steps in _processor_steps(self._name).items():
            write_json(out / name, {"steps": steps})
        for name, path in self._vlm_files.by_copy_name().items():
            shutil.copyfile(path, out / name)
        save_tensors(self._vlm_tensors() | self._expert_tensors(), out / "model.safetensors", {"format": "pt"})

    def _vlm_tensors(self) -> dict[str, Tensor]:
        weights = self._source.weights
        tensors = {}
        for name in weights.specs:
            layer = _TEXT_LAYER.match(name)
            if layer is None or int(layer["index"]) < self._depth:
                tensors[tensor_names.PREFIX + tensor_names.VLM + name] = weights.read(name)
        return tensors

    def _expert_tensors(self) -> dict[str, Tensor]:
        """The expert starts as a Llama does, and its projections of the prefix and the other layers as torch's do."""
        network = self._network
        cross_layers = [layer for layer in network.lm_expert.layers if isinstance(layer, CrossAttentionLayer)]
        of_prefix = {linear for layer in cross_layers for linear in (layer.self_attn.k_proj, layer.self_attn.v_proj)}

        tensors = {}
        for name, module in network.named_modules():
            if f"{name}.".startswith(tensor_names.VLM_MODULES) or not hasattr(module, "weight"):
                continue
            module.to_empty(device="cpu")
            if not isinstance(module, nn.Linear):  # a norm
                nn.init.ones_(module.get_parameter("weight"))
            elif name.startswith("lm_expert.") and module not in of_prefix:
                nn.init.normal_(module.weight, std=self._vlm_config.text_config.initializer_range)
            else:
                module.reset_parameters()
            for kind, tensor in module.state_dict().items():
                tensors[tensor_names.stored_name(f"{name}.{kind}", tensor_names.PREFIX)] = tensor.to(torch.float32)
        return tensors


def _name_for_lerobot(folder: Path) -> str:
    """LeRobot reads the VLM's config and tokenizer under this name, and knows no revisions."""
    hub_name = hub.name_of_snapshot(str(folder))
    return hub.split_revision(hub_name)[0] if hub_name else str(folder)


def _processor_steps(tokenizer_name: str) -> dict[str, list[dict[str, Any]]]:
    tokenize = {
        "tokenizer_name": tokenizer_name,
        "max_length": MAX_TOKENS,
        "padding": "longest",
        "padding_side": "right",
        "truncation": True,
    }
    normalize = {"eps": 1e-8, "norm_map": MODES}
    processors = {
        PREPROCESSOR_FILE: {
            "rename_observations_processor": {"rename_map": {}},
            "to_batch_processor": {},
            "smolvla_new_line_processor": {},
            "tokenizer_processor": tokenize,
            "device_processor": {"device": "cpu"},
            "normalizer_processor": normalize,
        },
        POSTPROCESSOR_FILE: {"unnormalizer_processor": normalize, "device_processor": {"device": "cpu"}},
    }
    return {
        file: [{"registry_name": name, "config": config} for name, config in steps.items()]
        for file, steps in processors.items()
    }
