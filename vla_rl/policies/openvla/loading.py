"""Reading OpenVLA and OpenVLA-OFT checkpoints. Their Python files and `auto_map` entries are never looked at."""

import warnings
from typing import Any, NamedTuple

from accelerate import init_empty_weights
from tokenizers import Tokenizer
from transformers.utils import is_flash_attn_2_available

from vla_rl.errors import MissingStatistics, UserError
from vla_rl.files import read_json
from vla_rl.policies.base import Policy
from vla_rl.policies.distributions import Gaussian, Laplace, LearnedScale
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla import model_config
from vla_rl.policies.openvla.base import LIBERO_CHUNK, OpenVlaSettings
from vla_rl.policies.openvla.component_files import FILM_PREFIX, has_module
from vla_rl.policies.openvla.images import EvalTransform
from vla_rl.policies.openvla.options import OftOptions, OftTokenOptions
from vla_rl.policies.openvla.other_trainers import (
    PREPROCESSOR_FILE,
    STATISTICS_FILE,
    TOKENIZER_FILE,
    ModelFiles,
    warn_of_what_the_files_cannot_tell,
)
from vla_rl.policies.openvla.policy import build_policy
from vla_rl.policies.source import CONFIG_FILE, Source, has_model_config
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

# Upstream renders at 256 pixels for towers that read 224. Towers of another size keep that ratio.
_RENDER_SIZE = 256
_PUBLISHED_IMAGE_SIZE = 224
_OFT_EPSILON = 1e-8  # which OFT adds to the range of the statistics, and the original OpenVLA does not
_FILM_LAYER = "vision_backbone.featurizer.blocks.0.scale"
_IGNORED_TENSORS = ("value_head.",)  # RLinf's critic


class _DatasetStatistics(NamedTuple):
    key: str  # the dataset's name, which upstream calls `unnorm_key`
    values: dict[str, Any]  # the statistics of `action` and, if there are any, of `proprio`


def load(source: Source, options: OftOptions, oft: bool) -> Policy:
    """Load a checkpoint as OpenVLA-OFT, or as the original OpenVLA if `oft` is false."""
    l1_head = has_module(source, "action_head")
    _check_head(source, options, oft, l1_head)
    distribution_class = Laplace if options.distribution == "laplace" else Gaussian
    files = ModelFiles(source, options.config_from)
    try:
        config = model_config.read_model_config(files[CONFIG_FILE])
        _check_inputs(source, config)
        statistics = _read_statistics(source, files, config)
        settings = _read_settings(source, options, oft, l1_head, files, config, statistics)
    except KeyError as error:
        raise UserError(
            f"The JSON files in {source.folder} lack the key {error}. Copy or download them again."
        ) from None
    if oft and not l1_head:
        source.accept_options("OFT with the token head", *OftTokenOptions.model_fields)
    try:
        with init_empty_weights(include_buffers=False):
            policy = build_policy(settings, oft, l1_head, distribution_class)
    except Exception as error:  # transformers and timm check their settings with errors of many kinds
        raise UserError(f"{files[CONFIG_FILE]} does not describe a network: {error!r:.300}") from None

    warn_of_what_the_files_cannot_tell(source, oft)
    policy.borrowed_files.update(files.borrowed)
    policy.language_model.config._attn_implementation = _attention(options, source.options.dtype)
    policy.stats_key = statistics.key
    policy.action_units = "unit_range" if _is_libero(statistics) else "robot"
    source.fill(policy, _IGNORED_TENSORS)
    if l1_head:
        source.explore_with(policy, LearnedScale(policy.action_size, options.initial_scale))
    return policy


def _check_head(source: Source, options: OftOptions, oft: bool, l1_head: bool) -> None:
    """Refuse a checkpoint whose action head is not supported, or is not the one that the options expect."""
    if has_module(source, "action_head.noise_predictor") or has_module(source, "noisy_action_projector"):
        raise UserError(
            f"{source.folder} has OFT's diffusion head, which is not supported. Use an L1 or a token checkpoint."
        )
    if l1_head and (not oft or options.head == "tokens"):
        raise UserError(
            f"{source.folder} has a continuous action head, so it was never trained to give action tokens. "
            "Use policy.family=openvla-oft, and leave policy.head unset."
        )
    if not l1_head and options.head == "l1":
        raise UserError(f"{source.folder} has no action_head--*_checkpoint.pt, which policy.head=l1 needs.")
    if not l1_head and has_module(source, "proprio_projector") and options.head is None:
        raise UserError(
            f"{source.folder} has a proprio projector but no action_head--*_checkpoint.pt. Copy that file too, "
            "or set policy.head=tokens if it was trained on tokens."
        )


def _check_inputs(source: Source, config: dict[str, Any]) -> None:
    """Refuse a checkpoint that was trained with an input whose layers it lacks, or holds in another layout."""
    if has_module(source, FILM_PREFIX.removesuffix(".")):
        raise UserError(f"{source.folder} is RLinf's save of a model with FiLM (use_film), which is not supported.")
    for key, module in (("use_proprio", "proprio_projector"), ("use_film", _FILM_LAYER)):
        if config.get(key) and not has_module(source, module):
            component = module.partition(".")[0]
            raise UserError(
                f"The config.json of {source.folder} sets {key}, but {component}--*_checkpoint.pt is missing. "
                f"Copy that file, or remove {key} if the model was tuned without it."
            )


def _read_statistics(source: Source, files: ModelFiles, config: dict[str, Any]) -> _DatasetStatistics:
    """Choose one dataset's statistics.

    A fine-tune's own file comes before the pre-training sets that it inherits in config.json.
    """
    inherited = model_config.read_dataset_statistics(config.get("norm_stats") or {}, f"norm_stats in {source.folder}")
    path = files.find(STATISTICS_FILE)
    own = model_config.read_dataset_statistics(read_json(path), str(path)) if path else inherited
    available = own | {key: values for key, values in inherited.items() if key not in own}
    try:
        key = source.choose_statistics(list(available), list(own))
    except MissingStatistics as error:
        if path:
            raise
        raise MissingStatistics(
            f"{error} It has no {STATISTICS_FILE}. If it is a fine-tune, copy that from the base that its run started "
            "from, or name that base in policy.config_from."
        ) from None
    adapter_folder = source.adapter_folder
    has_own_config = adapter_folder is not None and has_model_config(adapter_folder)
    is_overridden = key in inherited and inherited[key] != available[key]
    if has_own_config and is_overridden and path and path.parent != adapter_folder:
        warnings.warn(
            f"The adapter's config.json has other statistics for '{key}' than {path}, which is used. "
            f"To use the adapter's, put them in its own {STATISTICS_FILE}.",
            stacklevel=1,
        )
    return _DatasetStatistics(key, available[key])


def _read_settings(
    source: Source,
    options: OftOptions,
    oft: bool,
    l1_head: bool,
    files: ModelFiles,
    config: dict[str, Any],
    statistics: _DatasetStatistics,
) -> OpenVlaSettings:
    image_size = int(config["image_sizes"][0])
    pixel_statistics = model_config.read_pixel_statistics(files[PREPROCESSOR_FILE], image_size)
    generation_config = None if oft else files.find("generation_config.json")
    if generation_config:
        model_config.check_generation_config(generation_config)

    use_proprio = has_module(source, "proprio_projector")
    mode = options.normalization or "quantile"
    where = f"'{statistics.key}' in {source.folder}"
    epsilon = _OFT_EPSILON if oft else 0.0
    action_normalizer = Normalizer.of(statistics.values["action"], mode, epsilon, where)

    chunk = 1
    if oft:
        other_robot = len(action_normalizer) != LIBERO_ROBOT.action_size or "bridge" in statistics.key
        if other_robot or (l1_head and not use_proprio):
            _require_explicit_setup(source, options)
        chunk = options.chunk or LIBERO_CHUNK

    view = _make_view(image_size, options, oft, use_proprio)
    tokenizer = _load_tokenizer(files, config)
    state_normalizer = None
    if use_proprio:
        state_normalizer = Normalizer.of(statistics.values["proprio"], mode, _OFT_EPSILON, where)

    return OpenVlaSettings(
        config=config,
        pixel_statistics=pixel_statistics,
        tokenizer=tokenizer,
        view=view,
        action_normalizer=action_normalizer,
        state_normalizer=state_normalizer,
        chunk=chunk,
        use_film=has_module(source, _FILM_LAYER),
        use_stop_token=options.stop_token,
        converts_gripper=_converts_gripper(options, statistics),
    )


def _is_libero(statistics: _DatasetStatistics) -> bool:
    return statistics.key.startswith("libero")


def _converts_gripper(options: OftOptions, statistics: _DatasetStatistics) -> bool:
    """Upstream leaves its gripper out of the normalisation, by the `mask`. It normalises every joint of ALOHA."""
    if options.gripper:
        return options.gripper == "openvla"
    action_statistics = statistics.values["action"]
    if action_statistics.get("mask") and not _is_libero(statistics):
        return not action_statistics["mask"][-1]
    return _action_size(action_statistics) == LIBERO_ROBOT.action_size


def _action_size(action_statistics: dict[str, Any]) -> int:
    return max(len(values) for values in action_statistics.values() if isinstance(values, list))


def _require_explicit_setup(source: Source, options: OftOptions) -> None:
    """Ask for the options that OFT's files do not record. Only the LIBERO checkpoints' values are safe to assume."""
    unset = [f"policy.{name}" for name in ("chunk", "cameras", "normalization") if getattr(options, name) is None]
    if unset:
        raise UserError(
            f"{source.folder} is not set up like OFT's LIBERO checkpoints, and its files do not say how. "
            f"Set {', '.join(unset)}."
        )


def _make_view(image_size: int, options: OftOptions, oft: bool, use_proprio: bool) -> View:
    # Of the published checkpoints, those that read the state also read the wrist camera.
    default_cameras = LIBERO_ROBOT.cameras if use_proprio else LIBERO_ROBOT.cameras[:1]
    render_size = _RENDER_SIZE * image_size // _PUBLISHED_IMAGE_SIZE
    transform = EvalTransform(image_size, always_compress=not oft) if options.eval_transform else Resize(image_size)
    return View(options.cameras or default_cameras, render_size, transform, keep_aspect=True)


def _load_tokenizer(files: ModelFiles, config: dict[str, Any]) -> Tokenizer:
    tokenizer_config = files.find("tokenizer_config.json")
    if tokenizer_config:
        model_config.check_tokenizer_config(tokenizer_config)
    return model_config.load_tokenizer(files[TOKENIZER_FILE], config["text_config"]["vocab_size"])


def _attention(options: OftOptions, dtype: str) -> str:
    """Return transformers' name for the attention implementation that `policy.attention` asks for."""
    if options.attention != "flash":
        return options.attention
    if dtype != "bfloat16" or not is_flash_attn_2_available():
        raise UserError(
            "policy.attention=flash needs a GPU, policy.dtype=bfloat16 and the `flash-attn` extra. Else use sdpa."
        )
    return "flash_attention_2"
