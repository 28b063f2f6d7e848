"""Reading OpenVLA and OpenVLA-OFT checkpoints. Their Python files and `auto_map` entries are never looked at."""

from pathlib import Path
from typing import Any, NamedTuple

from accelerate import init_empty_weights
from tokenizers import Tokenizer
from transformers.utils import is_flash_attn_2_available

from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import check_present
from vla_rl.policies.base import Policy
from vla_rl.policies.distributions import Gaussian, Laplace
from vla_rl.policies.images import Resize
from vla_rl.policies.normalizer import Normalizer
from vla_rl.policies.openvla.base import LIBERO_CHUNK, OpenVlaSettings
from vla_rl.policies.openvla.component_files import has_module
from vla_rl.policies.openvla.images import EvalTransform
from vla_rl.policies.openvla.options import OftOptions, OftTokenOptions
from vla_rl.policies.openvla.policy import LearnedScale, build_policy
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

# Upstream renders at 256 pixels for towers that read 224. Towers of another size keep that ratio.
_RENDER_SIZE = 256
_PUBLISHED_IMAGE_SIZE = 224
_OFT_EPSILON = 1e-8  # which OFT adds to the range of the statistics, and the original OpenVLA does not
_IGNORED_TENSORS = ("value_head.",)  # RLinf's critic


class _DatasetStatistics(NamedTuple):
    key: str  # the dataset's name, which upstream calls `unnorm_key`
    values: dict[str, Any]  # the statistics of `action` and, if there are any, of `proprio`


def load(source: Source, options: OftOptions, oft: bool) -> Policy:
    """Load a checkpoint as OpenVLA-OFT, or as the original OpenVLA if `oft` is false."""
    l1_head = has_module(source, "action_head")
    _check_head(source, options, oft, l1_head)
    distribution_class = Laplace if options.distribution == "laplace" else Gaussian
    try:
        statistics = _read_statistics(source)
        settings = _read_settings(source, options, oft, l1_head, statistics)
        if oft and not l1_head:
            source.accept_options("OFT with the token head", *OftTokenOptions.model_fields)
        with init_empty_weights(include_buffers=False):
            policy = build_policy(settings, oft, l1_head, distribution_class)
    except KeyError as error:
        raise UserError(
            f"The JSON files in {source.folder} lack the key {error}. Copy or download them again."
        ) from None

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


def _read_statistics(source: Source) -> _DatasetStatistics:
    """Choose one dataset's statistics.

    A fine-tune's own file comes before the pre-training sets that it inherits in config.json.
    """
    inherited = source.config.get("norm_stats") or {}
    path = source.find("dataset_statistics.json")
    own = read_json(path) if path else inherited
    available = own | {key: values for key, values in inherited.items() if key not in own}
    key = source.choose_statistics(list(available), list(own))
    return _DatasetStatistics(key, available[key])


def _read_settings(
    source: Source, options: OftOptions, oft: bool, l1_head: bool, statistics: _DatasetStatistics
) -> OpenVlaSettings:
    preprocessor_config = read_json(source.folder / "preprocessor_config.json")
    if not _has_supported_backbone(source.config, preprocessor_config):
        raise UserError(
            f"{source.folder} has another vision backbone than OpenVLA's DINOv2 and SigLIP, which is not supported."
        )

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

    view = _make_view(source.config["image_sizes"][0], options, oft, use_proprio)
    tokenizer = _load_tokenizer(source.folder / "tokenizer.json")
    state_normalizer = None
    if use_proprio:
        state_normalizer = Normalizer.of(statistics.values["proprio"], mode, _OFT_EPSILON, where)

    return OpenVlaSettings(
        config=source.config,
        # Unlike the file's `means` and `stds`, these are rounded to bfloat16, as they were in training.
        pixel_statistics=preprocessor_config["tvf_normalize_params"],
        tokenizer=tokenizer,
        view=view,
        action_normalizer=action_normalizer,
        state_normalizer=state_normalizer,
        chunk=chunk,
        use_film=has_module(source, "vision_backbone.featurizer.blocks.0.scale"),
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


def _has_supported_backbone(config: dict[str, Any], preprocessor_config: dict[str, Any]) -> bool:
    model_ids = config["timm_model_ids"]
    if len(model_ids) != 2 or "dinov2" not in model_ids[0] or "siglip" not in model_ids[1]:
        return False
    if any(config.get("timm_override_act_layers") or ()):
        return False
    return preprocessor_config["image_resize_strategy"] == "resize-naive"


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


def _load_tokenizer(path: Path) -> Tokenizer:
    check_present(path)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    # A trainer can leave both switched on in the file.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _attention(options: OftOptions, dtype: str) -> str:
    """Return transformers' name for the attention implementation that `policy.attention` asks for."""
    if options.attention != "flash":
        return options.attention
    if dtype != "bfloat16" or not is_flash_attn_2_available():
        raise UserError(
            "policy.attention=flash needs a GPU, policy.dtype=bfloat16 and the `flash-attn` extra. Else use sdpa."
        )
    return "flash_attention_2"
