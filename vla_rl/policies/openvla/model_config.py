"""The JSON files and the tokenizer of an OpenVLA checkpoint. What they set is honoured, or refused by name."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt
from tokenizers import Tokenizer

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.files import read_json
from vla_rl.model_files.tensor_files import check_present
from vla_rl.policies.openvla.base import BOS_TOKEN_ID, STOP_TOKEN_ID

_BACKBONES = (
    ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_384"],
)
_BICUBIC = 3  # Pillow's number for it
# The keys of generation_config.json that change what greedy decoding gives, with the values at which they do not.
_PLAIN_GENERATION = {
    "num_beams": 1, "repetition_penalty": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1, "penalty_alpha": 0,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "bad_words_ids": [], "force_words_ids": [],
    "suppress_tokens": [], "begin_suppress_tokens": [], "forced_decoder_ids": [], "sequence_bias": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip
_PLAIN_TOKENIZER = {"add_bos_token": True, "add_eos_token": False, "add_prefix_space": True}


class _Partial(Section):
    """Some of a file's keys. The others describe the file, or are checked where they are used."""

    model_config = ConfigDict(extra="ignore")


class _TowerSizes(Section):
    embed_dim: PositiveInt | None = None
    depth: int | None = Field(None, ge=2, le=1000)
    num_heads: PositiveInt | None = None
    mlp_ratio: PositiveFloat | None = None


class _TextConfig(_Partial):
    vocab_size: PositiveInt = 32000
    num_hidden_layers: int = Field(32, ge=1, le=1000)


class _ModelConfig(_Partial):
    image_sizes: tuple[PositiveInt, PositiveInt]
    timm_model_kwargs: tuple[_TowerSizes, _TowerSizes] | None = None
    text_config: _TextConfig
    n_action_bins: int = Field(256, ge=2)
    pad_to_multiple_of: int = Field(64, ge=0)


class _PixelStatistics(_Partial):
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class _Resize(_Partial):
    size: tuple[int, int] | None = None
    interpolation: int = _BICUBIC


class _Crop(_Partial):
    output_size: tuple[int, int]


class _PreprocessorConfig(_Partial):
    # Unlike the file's `means` and `stds`, these are rounded to bfloat16, as they were in training.
    tvf_normalize_params: tuple[_PixelStatistics, _PixelStatistics]
    tvf_resize_params: tuple[_Resize, ...] = ()
    tvf_crop_params: tuple[_Crop, ...] = ()
    input_sizes: tuple[tuple[int, int, int], ...] = ()
    interpolations: tuple[str, ...] = ()


def read_model_config(path: Path) -> dict[str, Any]:
    """Return config.json, with the defaults of upstream's class filled in."""
    content = read_json(path)
    if content["timm_model_ids"] not in _BACKBONES or content.get("use_fused_vision_backbone") is False:
        raise UserError(
            f"{path} has another vision backbone (timm_model_ids, use_fused_vision_backbone) than OpenVLA's DINOv2 and "
            "SigLIP, which is not supported."
        )
    config = validate(_ModelConfig, content, str(path))
    _require(path, content, {"timm_override_act_layers": [None, None], "quantization_config": None})
    _require(path, content["text_config"], {"model_type": "llama", "tie_word_embeddings": False})
    if not str(content.get("llm_backbone_id") or "llama").startswith(("llama", "vicuna")):
        raise _unsupported(path, "llm_backbone_id", content["llm_backbone_id"])
    if len(set(config.image_sizes)) > 1:
        raise _unsupported(path, "image_sizes", content["image_sizes"])
    if config.n_action_bins + config.pad_to_multiple_of > config.text_config.vocab_size:
        raise UserError(f"{path}: n_action_bins and pad_to_multiple_of need more tokens than vocab_size has.")
    return content | {"n_action_bins": config.n_action_bins, "pad_to_multiple_of": config.pad_to_multiple_of}


def read_pixel_statistics(path: Path, image_size: int) -> list[dict[str, Any]]:
    """Return each tower's `mean` and `std` from preprocessor_config.json, which must ask for a plain resize."""
    content = read_json(path)
    if content["image_resize_strategy"] != "resize-naive":
        raise _unsupported(path, "image_resize_strategy", content["image_resize_strategy"])
    _require(path, content, {"tvf_do_letterbox": False})
    if "tvf_normalize_params" not in content and isinstance(content["means"], list):
        unrounded = [{"mean": mean, "std": std} for mean, std in zip(content["means"], content["stds"], strict=False)]
        content["tvf_normalize_params"] = unrounded
    config = validate(_PreprocessorConfig, content, str(path))

    square = (image_size, image_size)
    is_plain = {
        "tvf_resize_params": all(
            resize.size in (None, square) and resize.interpolation == _BICUBIC for resize in config.tvf_resize_params
        ),
        "tvf_crop_params": all(crop.output_size == square for crop in config.tvf_crop_params),
        "input_sizes": all(size == (3, *square) for size in config.input_sizes),
        "interpolations": all(name == "bicubic" for name in config.interpolations),
    }
    for key, plain in is_plain.items():
        if not plain:
            raise UserError(f"{path}: {key} asks for more than a bicubic resize to {image_size} pixels (image_sizes).")
    return [statistics.model_dump() for statistics in config.tvf_normalize_params]


def read_dataset_statistics(content: Any, where: str) -> dict[str, dict[str, Any]]:
    """Check that statistics are listed by dataset, each with those of its `action`."""
    if not isinstance(content, dict):
        raise UserError(f"{where} should map each dataset's name to its statistics.")
    for key, entry in content.items():
        parts = [entry.get("action"), entry.get("proprio") or {}] if isinstance(entry, dict) else [None]
        if not all(isinstance(part, dict) for part in parts):
            raise UserError(f"{where} should map each dataset's name to its `action` statistics. '{key}' has none.")
    return content


def check_generation_config(path: Path) -> None:
    """Refuse settings that upstream's `generate` would apply to OpenVLA's greedy tokens."""
    _require(path, read_json(path), _PLAIN_GENERATION)


def check_tokenizer_config(path: Path) -> None:
    """Refuse settings with which transformers would override those of tokenizer.json."""
    _require(path, read_json(path), _PLAIN_TOKENIZER)


def load_tokenizer(path: Path, vocab_size: int) -> Tokenizer:
    check_present(path)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None
    special_ids = [tokenizer.token_to_id(token) for token in ("<s>", "</s>")]
    if special_ids != [BOS_TOKEN_ID, STOP_TOKEN_ID] or tokenizer.get_vocab_size() > vocab_size:
        raise UserError(f"{path} is not the Llama 2 tokenizer that this model reads. Copy that of its base.")
    # A trainer can leave both switched on in the file.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _require(path: Path, content: dict[str, Any], supported: dict[str, Any]) -> None:
    """Refuse any of the keys of `supported` that is set to another value."""
    for key, value in supported.items():
        if content.get(key) not in (None, value):
            raise _unsupported(path, key, content[key])


def _unsupported(path: Path, key: str, value: Any) -> UserError:
    return UserError(f"{path} sets {key} to {value!r:.60}, which is not supported.")
