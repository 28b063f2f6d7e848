"""Reading a SmolVLA checkpoint in LeRobot's layout."""

import warnings
from typing import Any

from accelerate import init_empty_weights

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.policies.flow import seeded_noise_head
from vla_rl.policies.lerobot.checkpoint import LeRobotCheckpoint, config_folder
from vla_rl.policies.lerobot.processors import NewLine, Normalize, Rename, StepKinds, Tokenize, Unnormalize
from vla_rl.policies.lerobot.statistics import BUFFER_PREFIXES
from vla_rl.policies.options import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from vla_rl.policies.smolvla import tensor_names
from vla_rl.policies.smolvla.config import SmolVlaConfig, read_config
from vla_rl.policies.smolvla.network import SmolVlaNetwork, count_layers
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.policies.smolvla.policy import FRAME_SIZE, Conventions, SmolVlaPolicy, make_view
from vla_rl.policies.smolvla.vlm_files import find_vlm_files, read_tokenizer, read_vlm_config
from vla_rl.policies.source import CONFIG_FILE, Source
from vla_rl.sim.protocol import View

_STEP_KINDS = StepKinds((Rename, NewLine, Tokenize, Normalize), (Unnormalize,))


def open_checkpoint(source: Source) -> tuple[SmolVlaConfig, LeRobotCheckpoint]:
    config = read_config(source.config, str(config_folder(source) / CONFIG_FILE))
    return config, LeRobotCheckpoint(source, config, _STEP_KINDS)


def load(source: Source, options: SmolVlaOptions) -> SmolVlaPolicy:
    config, checkpoint = open_checkpoint(source)
    checkpoint.check_images(options.cameras)
    checkpoint.warn_of_differences()
    checkpoint.statistics.choose_robot(options.stats_key)
    action_normalizer = checkpoint.statistics.action_normalizer(None)
    state_normalizer = checkpoint.statistics.state_normalizer(None)

    vlm_files = find_vlm_files(source, config.vlm_model_name, options.vlm)
    vlm_config = read_vlm_config(read_json(vlm_files.config), vlm_files.config)
    _check_new_model_keys(source, options, config, vlm_config)
    conventions = Conventions(
        view=_view(checkpoint, config, options),
        state=state_normalizer,
        actions=action_normalizer,
        tokenizer=read_tokenizer(vlm_files.tokenizer, vlm_config.text_config.vocab_size),
        max_tokens=_max_tokens(checkpoint, config),
        tensor_prefix=tensor_names.find_prefix(source.weights.specs),
    )
    with init_empty_weights(include_buffers=False):
        network = SmolVlaNetwork(config, vlm_config)
    policy = SmolVlaPolicy(network, config, conventions, options)
    policy.clients = checkpoint.clients

    unread = tensor_names.unread_prefixes(count_layers(config, vlm_config), conventions.tensor_prefix)
    policy.unread_prefixes = tuple(unread)
    source.fill(policy, ignored=[*unread, *BUFFER_PREFIXES])
    if not vlm_files.config.is_relative_to(source.folder):
        policy.borrowed_files = vlm_files.by_copy_name()
    if options.flow == "noise":
        source.explore_with(policy, seeded_noise_head(network.expert_width, policy.width))
    return policy


def _view(checkpoint: LeRobotCheckpoint, config: SmolVlaConfig, options: SmolVlaOptions) -> View:
    """A simulator renders at the size of the frames that the checkpoint learned from, if those were square."""
    cameras = options.cameras or tuple(camera.name for camera in checkpoint.cameras)
    sides = sorted(checkpoint.cameras[0].feature.shape)[-2:] if checkpoint.cameras else []
    is_square = len(sides) == 2 and MIN_IMAGE_SIZE <= sides[0] == sides[1] <= MAX_IMAGE_SIZE
    return make_view(cameras, sides[0] if is_square else FRAME_SIZE, config.image_size)


def _max_tokens(checkpoint: LeRobotCheckpoint, config: SmolVlaConfig) -> int | None:
    step = checkpoint.preprocessor.step(Tokenize)
    name = step.tokenizer_name or config.vlm_model_name
    if name != config.vlm_model_name and "smolvlm" not in name.lower() and not step.artifacts:
        warnings.warn(
            f"{checkpoint.preprocessor.path} has the tokenizer_name {name}, which is taken to be a copy of that of "
            f"{config.vlm_model_name}. If it is not, put it in the folder that policy.vlm names.",
            stacklevel=1,
        )
    return (step.max_length or config.tokenizer_max_length) if step.truncation else None


def _check_new_model_keys(source: Source, options: SmolVlaOptions, config: SmolVlaConfig, vlm_config: Any) -> None:
    own_values = {"image_size": config.image_size, "language_layers": count_layers(config, vlm_config)}
    for key, own_value in own_values.items():
        if getattr(options, key) not in (None, own_value):
            raise UserError(f"policy.{key} is for a new SmolVLA, and {source.folder} has {own_value}. Remove it.")
