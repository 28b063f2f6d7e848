"""Reading a model of transformers and the head beside it."""

from typing import Any

import torch

from vla_rl.config.parsing import validate
from vla_rl.errors import UserError
from vla_rl.model_files.card import read_card
from vla_rl.policies.distributions import LearnedScale
from vla_rl.policies.flow import seeded_noise_head
from vla_rl.policies.options import FlowOptions, RegressionOptions
from vla_rl.policies.source import Source
from vla_rl.policies.vlm.heads import WIDTH
from vla_rl.policies.vlm.model import build_model, read_model_config, reads_images
from vla_rl.policies.vlm.options import VlmOptions
from vla_rl.policies.vlm.policy import POLICY_CLASSES, VlmParts, VlmPolicy
from vla_rl.policies.vlm.processing import ObservationProcessor
from vla_rl.policies.vlm.settings import SETTINGS_FILE, Architecture, VlmSettings, chosen_fields, read_settings
from vla_rl.policies.vlm.stored_layout import StoredLayout
from vla_rl.sim.robot import LIBERO_ROBOT

_IMAGE_SIZE = 256  # for a tower that has no size of its own
# Gemma 3's. A larger one is only the limit of a tower that reads any size, as Pixtral's does.
_LARGEST_FIXED_SIZE = 896
# The keys that have an effect only with one value of another.
_KEYS_THAT_NEED = {
    ("head", "tokens"): ("bins",),
    ("head", "regression"): tuple(RegressionOptions.model_fields),
    ("head", "flow"): tuple(FlowOptions.model_fields),
    ("readout", "keypoints"): ("vision_layers",),
    ("readout", "language"): ("state_in_prompt",),
}


def load(source: Source, options: VlmOptions) -> VlmPolicy:
    config = read_model_config(source.config, str(source.folder))
    settings = stored_settings(source)
    if settings is None:
        raise UserError(
            f"{source.folder} holds a '{config.model_type}' that has no action head yet. `vla-rl sft` gives it one, "
            "and so does `train-vla` on a suite with a scripted expert."
        )
    architecture = settings.architecture
    conflicts = architecture.conflicts(options)
    if conflicts:
        raise UserError(
            f"The head in {source.folder} was made with policy.{conflicts[0]}={getattr(architecture, conflicts[0])}. "
            "Remove that key, or train a new head with `vla-rl sft`."
        )
    _check_keys_apply(source, options, architecture)

    policy = build_policy(source, config, settings, options)
    fill(source, policy)
    if architecture.head == "regression":
        source.explore_with(policy, LearnedScale(policy.action_size, options.initial_scale))
    if architecture.head == "flow" and options.flow == "noise":
        source.explore_with(policy, seeded_noise_head(WIDTH, policy.action_size))
    return policy


def stored_settings(source: Source) -> VlmSettings | None:
    path = source.find(SETTINGS_FILE)
    return read_settings(path) if path else None


def choose_architecture(source: Source, config: Any, options: VlmOptions) -> Architecture:
    """Return that of a new head. What the options leave open is as in the checkpoint's own, if it has one."""
    settings = stored_settings(source)
    chosen = chosen_fields(options)
    if settings:
        defaults = settings.architecture.model_dump()
    else:
        cameras = chosen.get("cameras", LIBERO_ROBOT.cameras if reads_images(config) else ())
        defaults = {"cameras": cameras, "image_size": _own_image_size(config), "state_in_prompt": not cameras}
    architecture = validate(Architecture, defaults | chosen, "policy.* for a new vlm head")

    if architecture.cameras and not reads_images(config):
        raise UserError(f"The '{config.model_type}' in {source.folder} reads no images. Remove policy.cameras.")
    if architecture.readout == "keypoints" and not architecture.cameras:
        raise UserError("policy.readout=keypoints needs a camera, and a model that reads images.")
    _check_keys_apply(source, options, architecture)
    return architecture


def _own_image_size(config: Any) -> int:
    size = getattr(getattr(config, "vision_config", None), "image_size", None)
    if isinstance(size, list | tuple):
        size = max(size)
    return size if isinstance(size, int) and size <= _LARGEST_FIXED_SIZE else _IMAGE_SIZE


def _check_keys_apply(source: Source, options: VlmOptions, architecture: Architecture) -> None:
    """The keys that the checkpoint records may be left from an earlier head."""
    recorded = read_card(source.adapter_folder or source.folder).policy
    changed = [key for key, value in options.model_dump(exclude_defaults=True).items() if value != recorded.get(key)]
    for (choice, value), keys in _KEYS_THAT_NEED.items():
        for key in keys:
            if key in changed and getattr(architecture, choice) != value:
                raise UserError(f"policy.{key} applies only with policy.{choice}={value}. Remove it.")


def build_policy(source: Source, config: Any, settings: VlmSettings, options: VlmOptions) -> VlmPolicy:
    """Build a policy whose head has new random weights, and whose model is on the meta device."""
    architecture = settings.architecture
    model = build_model(config, options.attention, str(source.folder))
    layout = StoredLayout(model, source.weights.specs)
    processor = ObservationProcessor(source.folder, config, architecture.image_size)
    policy = POLICY_CLASSES[architecture.head](VlmParts(model, layout.stored_names, processor, settings, options))

    frames = torch.zeros((1, *policy.view.shape()), dtype=torch.uint8)
    try:
        if architecture.readout == "language":
            processor.model_inputs(frames, ["go"])
        elif len(processor.pixel_values(frames)) != len(architecture.cameras):
            raise ValueError("it cuts a frame into several crops, which policy.readout=keypoints cannot read.")
    except Exception as error:  # a processor's own, or its chat template's
        raise UserError(
            f"The processor of the '{config.model_type}' in {source.folder} does not take a prompt with "
            f"{len(architecture.cameras)} images: {error}"
        ) from None
    return policy


def fill(source: Source, policy: VlmPolicy) -> None:
    """Read the weights. The files may hold more, such as the model's output layer."""
    source.fill(policy, ignored=[""])
    for name, buffer in policy.named_buffers():  # such as a router's bias. They are small.
        if policy.stored_name(name) in source.weights.specs:
            buffer.copy_(policy.read_weight(name))
