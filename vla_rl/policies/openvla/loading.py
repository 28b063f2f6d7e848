"""Reading OpenVLA and OpenVLA-OFT checkpoints. Their Python files and `auto_map` entries are never looked at."""

from typing import Any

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
from vla_rl.policies.openvla.images import EvalTransform
from vla_rl.policies.openvla.options import OftOptions, OftTokenOptions
from vla_rl.policies.openvla.policy import (
    AutoregressivePolicy,
    LearnedScale,
    OftContinuousPolicy,
    OftTokenPolicy,
    OpenVlaSettings,
)
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import LIBERO_ROBOT

_RENDER_SIZE = 256
_LIBERO_CHUNK = 8
_TOWERS = ("dinov2", "siglip")
_IGNORED = ("value_head.",)  # RLinf's critic


def load(source: Source, options: OftOptions, oft: bool) -> Policy:
    continuous = _has_l1_head(source, options, oft)
    try:
        key, statistics = _statistics(source)
        settings = _settings(source, options, oft, continuous, key, statistics)
        with init_empty_weights(include_buffers=False):
            policy: AutoregressivePolicy | OftTokenPolicy | OftContinuousPolicy
            if continuous:
                policy = OftContinuousPolicy(settings, Laplace if options.distribution == "laplace" else Gaussian)
            elif not oft:
                policy = AutoregressivePolicy(settings)
            else:
                source.accept_options("OFT with the token head", *OftTokenOptions.model_fields)
                policy = OftTokenPolicy(settings)
    except KeyError as error:
        raise UserError(
            f"The JSON files in {source.folder} lack the key {error}. Copy or download them again."
        ) from None
    policy.language_model.config._attn_implementation = _attention(options, source.options.dtype)
    policy.stats_key = key
    source.fill(policy, _IGNORED)
    if continuous:
        source.explore_with(policy, LearnedScale(policy.action_size, options.initial_scale))
    return policy


def _holds(source: Source, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in source.weights.specs)


def _has_l1_head(source: Source, options: OftOptions, oft: bool) -> bool:
    if _holds(source, "action_head.noise_predictor.") or _holds(source, "noisy_action_projector."):
        raise UserError(
            f"{source.folder} has OFT's diffusion head, which is not supported. Use an L1 or a token checkpoint."
        )
    continuous = _holds(source, "action_head.")
    if continuous and (not oft or options.head == "tokens"):
        raise UserError(
            f"{source.folder} has a continuous action head, so it was never trained to give action tokens. "
            "Use policy.family=openvla-oft, and leave policy.head unset."
        )
    if not continuous and options.head == "l1":
        raise UserError(f"{source.folder} has no action_head--*_checkpoint.pt, which policy.head=l1 needs.")
    if not continuous and _holds(source, "proprio_projector.") and options.head is None:
        raise UserError(
            f"{source.folder} has a proprio projector but no action_head--*_checkpoint.pt. Copy that file too, "
            "or set policy.head=tokens if it was trained on tokens."
        )
    return continuous


def _statistics(source: Source) -> tuple[str, dict[str, Any]]:
    """A fine-tune's own file comes before the pre-training sets that it inherits in config.json."""
    inherited, path = source.config.get("norm_stats") or {}, source.find("dataset_statistics.json")
    own = read_json(path) if path else inherited
    every = own | {key: value for key, value in inherited.items() if key not in own}
    key = source.choose_statistics(list(every), list(own))
    return key, every[key]


def _settings(
    source: Source, options: OftOptions, oft: bool, continuous: bool, key: str, statistics: dict[str, Any]
) -> OpenVlaSettings:
    config = source.config
    processor = read_json(source.folder / "preprocessor_config.json")
    towers_known = len(config["timm_model_ids"]) == 2 and all(map(str.__contains__, config["timm_model_ids"], _TOWERS))
    if (
        not towers_known
        or any(config.get("timm_override_act_layers") or ())
        or processor["image_resize_strategy"] != "resize-naive"
    ):
        raise UserError(
            f"{source.folder} has another vision backbone than OpenVLA's DINOv2 and SigLIP, which is not supported."
        )

    proprio, where = _holds(source, "proprio_projector."), f"'{key}' in {source.folder}"
    mode = options.normalization or "quantile"
    actions = Normalizer.of(statistics["action"], mode, 1e-8 if oft else 0.0, where)
    # The files record none of these. Only the LIBERO checkpoints' values are safe to assume.
    if oft and (len(actions) != LIBERO_ROBOT.action_size or "bridge" in key or (continuous and not proprio)):
        unset = [f"policy.{name}" for name in ("chunk", "cameras", "normalization") if getattr(options, name) is None]
        if unset:
            raise UserError(
                f"{source.folder} is not set up like OFT's LIBERO checkpoints, and its files do not say how. "
                f"Set {', '.join(unset)}."
            )

    size = config["image_sizes"][0]
    transform = EvalTransform(size, always_compress=not oft) if options.eval_transform else Resize(size)
    check_present(source.folder / "tokenizer.json")
    return OpenVlaSettings(
        config,
        processor["tvf_normalize_params"],  # not `means` and `stds`: these are rounded to bfloat16, as in training
        _tokenizer(source),
        View(
            options.cameras or (LIBERO_ROBOT.cameras if proprio else LIBERO_ROBOT.cameras[:1]),
            _RENDER_SIZE * size // 224,
            transform,
        ),
        actions,
        Normalizer.of(statistics["proprio"], mode, 1e-8, where) if proprio else None,
        (options.chunk or _LIBERO_CHUNK) if oft else 1,
        film=_holds(source, "vision_backbone.featurizer.blocks.0.scale."),
        stop_token=options.stop_token,
    )


def _tokenizer(source: Source) -> Tokenizer:
    path = source.folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    tokenizer.no_padding()  # a trainer can leave both switched on in the file
    tokenizer.no_truncation()
    return tokenizer


def _attention(options: OftOptions, dtype: str) -> str:
    if options.attention != "flash":
        return options.attention
    if dtype != "bfloat16" or not is_flash_attn_2_available():
        raise UserError(
            "policy.attention=flash needs a GPU, policy.dtype=bfloat16 and the `flash-attn` extra. Else use sdpa."
        )
    return "flash_attention_2"
