"""Reading pi0 and pi0.5 checkpoints in openpi's, RLinf's, LeRobot's and transformers' layouts."""

from pathlib import Path

import torch
from accelerate import init_empty_weights
from sentencepiece import SentencePieceProcessor

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import check_present
from vla_rl.policies.base import Policy
from vla_rl.policies.flow import NoiseHead
from vla_rl.policies.openpi import network
from vla_rl.policies.openpi.conventions import is_lerobot, read_conventions
from vla_rl.policies.openpi.images import ResizeWithPad
from vla_rl.policies.openpi.options import Pi0Options
from vla_rl.policies.openpi.policy import Pi0Policy, Pi05Policy
from vla_rl.policies.openpi.prompts import PromptTokenizer
from vla_rl.policies.source import STATISTICS_FILE, TOKENIZER_FILE, Source
from vla_rl.sim.protocol import View

_HUB_TOKENIZER = "google/paligemma-3b-pt-224"
_RENDER_SIZE = 256
_RLINF_NOISE_HEAD = "noise_head.mlp_logvar.moduleList.{}.linear_1.{}"


def load(source: Source, options: Pi0Options, family: str) -> Policy:
    adaptive = family == "pi05"
    lerobot = is_lerobot(source)
    if options.attention == "flash":
        raise UserError(f"Flash attention cannot express {family}'s attention pattern. Use policy.attention=sdpa.")
    try:
        conventions, statistics = read_conventions(source, options, family)
    except KeyError as error:
        raise UserError(
            f"The JSON files of {source.folder} lack the key {error}. Copy or download them again."
        ) from None
    naming = network.TensorNames(source.weights.specs)
    shapes = {name: spec.shape for name, spec in source.weights.specs.items()}
    try:
        with init_empty_weights(include_buffers=False):
            built = network.build(shapes, naming, adaptive, conventions.horizon, options.attention)
    except KeyError as error:
        raise UserError(f"{source.folder} is missing the tensor {error}. It is incomplete, or not {family}.") from None

    tokenizer, vlm = _tokenizer_file(source, options), built.config.vlm_config
    prompt_tokenizer = PromptTokenizer(
        _tokenizer(tokenizer, vlm.text_config.vocab_size), conventions.max_tokens, conventions.state_in_prompt, lerobot
    )
    size = vlm.vision_config.image_size
    view = View(conventions.cameras, _RENDER_SIZE * size // 224, ResizeWithPad(size, antialias=not lerobot))
    policy = (Pi05Policy if adaptive else Pi0Policy)(
        built, naming, view, prompt_tokenizer, conventions, statistics, options.noise_level
    )
    source.fill(
        policy,
        ["value_head.", "noise_head.", *(naming.prefix + name for name in (*network.UNUSED, *network.EMBEDDING))],
    )

    if tokenizer.parent != source.folder:
        policy.borrowed_files[TOKENIZER_FILE] = tokenizer
    if statistics.borrowed:
        policy.borrowed_files[STATISTICS_FILE] = statistics.borrowed
    if options.bf16_rope:
        for rotary in (built.model.vlm.language_model.rotary_emb, built.model.dit.rotary_emb):
            rotary.inv_freq.copy_(rotary.inv_freq.bfloat16())
    if options.flow == "noise":
        source.explore_with(policy, _noise_head(source, built.config.dit_config.hidden_size, policy.width))
    return policy


def _noise_head(source: Source, width: int, action_width: int) -> NoiseHead:
    """The one that RLinf trained, if the checkpoint has it. A new one is the same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        head = NoiseHead(width, action_width)
    stored = {
        f"{2 * layer}.{kind}": _RLINF_NOISE_HEAD.format(layer, kind)
        for layer in range(3)
        for kind in ("weight", "bias")
    }
    if set(stored.values()) <= source.weights.specs.keys():
        head.load_state_dict({name: source.weights.read(key) for name, key in stored.items()})
    return head


def _tokenizer_file(source: Source, options: Pi0Options) -> Path:
    if options.tokenizer:
        path = Path(options.tokenizer)
        return path / "tokenizer.model" if path.is_dir() else path
    if found := source.find(TOKENIZER_FILE) or source.find("tokenizer.model"):
        return found
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_HUB_TOKENIZER, "tokenizer.model"))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(
            f"{source.folder} has no tokenizer, and that of {_HUB_TOKENIZER} could not be downloaded "
            f"({type(error).__name__}). "
            "Accept its licence and run `hf auth login`, or name paligemma_tokenizer.model in policy.tokenizer."
        ) from None


def _tokenizer(path: Path, vocabulary: int) -> SentencePieceProcessor:
    check_present(path)
    try:
        tokenizer = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise UserError(f"{path} is not a SentencePiece model. Name PaliGemma's in policy.tokenizer.") from None
    if tokenizer.bos_id() != 2 or tokenizer.vocab_size() > vocabulary:
        raise UserError(f"{path} is not this model's tokenizer. Name PaliGemma's in policy.tokenizer.")
    return tokenizer
