"""The config and the tokenizer of the SmolVLM2 that a SmolVLA was made from. LeRobot's checkpoints only name it."""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import check_present
from vla_rl.policies.source import CONFIG_FILE, Source, find_folder

# The names of the copies that an adapter and its merged model keep, so that they load without the hub.
CONFIG_COPY = "vlm_config.json"
TOKENIZER_COPY = "vlm_tokenizer.json"
_TOKENIZER_FILE = "tokenizer.json"


class VlmFiles(NamedTuple):
    config: Path
    tokenizer: Path

    @classmethod
    def in_folder(cls, folder: Path) -> "VlmFiles":
        files = cls(folder / CONFIG_FILE, folder / _TOKENIZER_FILE)
        for path in files:
            check_present(path)
        return files

    def by_copy_name(self) -> dict[str, Path]:
        return {CONFIG_COPY: self.config, TOKENIZER_COPY: self.tokenizer}


def find_vlm_files(source: Source, name: str, given: str | None) -> VlmFiles:
    """`name` is the config's `vlm_model_name`, and `given` is `policy.vlm`. The weights are never downloaded."""
    config_copy = source.find(CONFIG_COPY)
    tokenizer_copy = source.find(TOKENIZER_COPY)
    if not given and config_copy and tokenizer_copy:
        return VlmFiles(config_copy, tokenizer_copy)
    try:
        inner_folder = None if given or Path(name).is_absolute() else source.find(name)
        return VlmFiles.in_folder(inner_folder or find_folder(given or name, only=[CONFIG_FILE, _TOKENIZER_FILE]))
    except UserError as error:
        raise UserError(
            f"{source.folder} needs the config and the tokenizer of {given or name}. {error} "
            "policy.vlm names another copy."
        ) from None


def is_smolvlm(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("smolvlm", "idefics3")  # which have one architecture


def read_vlm_config(content: dict[str, Any], where: str | Path) -> Any:
    from transformers import SmolVLMConfig

    if not is_smolvlm(content):
        raise UserError(
            f"SmolVLA is made from a SmolVLM2, and {where} is a model of the type '{content.get('model_type')}'. "
            "policy.family=vlm takes other models."
        )
    try:
        vision_config = content.get("vision_config", {}) | {"model_type": "smolvlm_vision"}
        text_config = content.get("text_config", {}) | {"model_type": "llama"}
        sizes = {
            "vision_config": vision_config,
            "text_config": text_config,
            "scale_factor": content.get("scale_factor", 2),
        }
        return SmolVLMConfig.from_dict(sizes | {"attn_implementation": "sdpa"})
    except Exception as error:  # transformers has errors of its own
        raise UserError(f"{where} does not describe a SmolVLM2: {error}") from None


def read_tokenizer(path: Path, vocab_size: int) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more exact
        raise UserError(f"{path} is not a tokenizer: {error}") from None
    if tokenizer.get_vocab_size() > vocab_size:
        raise UserError(f"{path} has {tokenizer.get_vocab_size()} tokens, and the model only {vocab_size}.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
