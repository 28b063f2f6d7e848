"""Finding PaliGemma's tokenizer, and turning an instruction, and for pi0.5 the state, into token ids."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn.functional import pad

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import check_present
from vla_rl.policies.base import PAD
from vla_rl.policies.source import TOKENIZER_FILE, Source

_HUB_REPOSITORY = "google/paligemma-3b-pt-224"
_HUB_FILE = "tokenizer.model"
_LEROBOT_FILE = "tokenizer/tokenizer.model"
_BOS_TOKEN_ID = 2
_STATE_PROMPT = "Task: {instruction}, State: {state};\nAction: "
_MAX_BYTES_PER_STATE_VALUE = 4  # three digits and a space


@dataclass(frozen=True)
class PromptTokenizer:
    """Builds the prompt that a checkpoint was trained with.

    A prompt with the state in it changes at every step. Its instruction therefore travels as UTF-8 bytes, and `finish`
    tokenises it together with the state.
    """

    tokenizer: SentencePieceProcessor
    max_tokens: int
    state_in_prompt: bool
    lerobot: bool  # LeRobot's pi0 does not clean the text, and tokenises the final newline together with it
    state_size: int = 0  # a shorter state is padded with zeros to this many values

    def encode_instruction(self, instruction: str) -> list[int]:
        """Return the prompt's token ids, or the instruction's bytes if the state is still to be added."""
        cleaned = instruction.strip().replace("_", " ").replace("\n", " ")
        if self.state_in_prompt:
            return list(cleaned.encode()) or [PAD]
        if self.lerobot:
            return self._encode(instruction.removesuffix("\n") + "\n")
        return self._encode(cleaned, "\n")

    def finish(self, prompt: Tensor, state: Tensor) -> Tensor:
        """Return padded token ids, for a batch of results of `encode_instruction` and of normalised states."""
        if not self.state_in_prompt:
            return prompt

        state = pad(state, (0, max(0, self.state_size - state.shape[1])))
        # BOS and a token for every byte is long enough, and unlike the longest row does not vary from batch to batch.
        fixed_length = min(self.max_tokens, max_state_tokens(state.shape[1]) + prompt.shape[1])
        if is_fake(state):  # memory is being estimated, on tensors that have no values
            return prompt.new_ones(len(prompt), fixed_length)

        # There are 256 bins over [-1, 1]. As in openpi, a value below that range gets the bin -1.
        discretized_states = (128 * (state.double() + 1)).floor().clamp(-1, 255).long().tolist()
        rows = []
        for instruction_bytes, state_bins in zip(prompt.tolist(), discretized_states, strict=True):
            instruction = bytes(byte for byte in instruction_bytes if byte != PAD).decode()
            state_text = " ".join(map(str, state_bins))
            rows.append(self._encode(_STATE_PROMPT.format(instruction=instruction, state=state_text)))

        length = max(fixed_length, *map(len, rows))
        padded_rows = [row + [PAD] * (length - len(row)) for row in rows]
        return torch.tensor(padded_rows, device=prompt.device)

    def _encode(self, *pieces: str) -> list[int]:
        """Return BOS and the tokens of each piece, which is tokenised on its own, up to `max_tokens`."""
        token_ids = [self.tokenizer.bos_id()]
        for piece in pieces:
            token_ids += self.tokenizer.encode(piece)
        if len(token_ids) > self.max_tokens:
            lost = "its end, which holds the state" if self.state_in_prompt else "its end"
            warnings.warn(
                f"A prompt is longer than {self.max_tokens} tokens, so the policy does not see {lost}. "
                "Shorten the instruction, or raise policy.max_tokens.",
                stacklevel=1,
            )
        return token_ids[: self.max_tokens]


def max_state_tokens(state_size: int) -> int:
    """Return how long a prompt with the state in it can be, apart from its instruction."""
    template_bytes = len(_STATE_PROMPT.format(instruction="", state=""))
    return 1 + template_bytes + _MAX_BYTES_PER_STATE_VALUE * state_size


def find_tokenizer_file(source: Source, given_path: str | None) -> Path:
    """Return the file that `policy.tokenizer` names, or else the checkpoint's, or else download PaliGemma's."""
    if given_path:
        path = Path(given_path)
        return path / _HUB_FILE if path.is_dir() else path
    in_checkpoint = source.find(TOKENIZER_FILE) or source.find(_HUB_FILE) or source.find(_LEROBOT_FILE)
    if in_checkpoint:
        return in_checkpoint

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_HUB_REPOSITORY, _HUB_FILE))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(
            f"{source.folder} has no tokenizer, and that of {_HUB_REPOSITORY} could not be downloaded "
            f"({type(error).__name__}). "
            "Accept its licence and run `hf auth login`, or name paligemma_tokenizer.model in policy.tokenizer."
        ) from None


def load_tokenizer(path: Path, vocab_size: int) -> SentencePieceProcessor:
    """Load a SentencePiece model, and check that it fits a network whose embedding has `vocab_size` rows."""
    check_present(path)
    try:
        tokenizer = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise UserError(f"{path} is not a SentencePiece model. Name PaliGemma's in policy.tokenizer.") from None
    if tokenizer.bos_id() != _BOS_TOKEN_ID or tokenizer.vocab_size() > vocab_size:
        raise UserError(f"{path} is not this model's tokenizer. Name PaliGemma's in policy.tokenizer.")
    return tokenizer
