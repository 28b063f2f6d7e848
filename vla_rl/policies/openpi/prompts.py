"""How an instruction, and for pi0.5 the state, becomes token ids."""

from dataclasses import dataclass

import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from vla_rl.policies.base import PAD


@dataclass(frozen=True)
class PromptTokenizer:
    """A prompt with the state in it changes at every step. Its instruction therefore travels as UTF-8 bytes, and
    `finish` tokenises it together with the state."""

    tokenizer: SentencePieceProcessor
    max_tokens: int
    with_state: bool
    lerobot: bool  # its pi0 leaves the text as it is, and tokenises the newline with it

    def start(self, instruction: str) -> list[int]:
        text = instruction.strip().replace("_", " ").replace("\n", " ")
        if self.with_state:
            return list(text.encode()) or [PAD]
        return self._encode(instruction.removesuffix("\n") + "\n") if self.lerobot else self._encode(text, "\n")

    def finish(self, prompt: Tensor, state: Tensor) -> Tensor:
        """`state` is normalised."""
        if not self.with_state:
            return prompt
        bins = (128 * (state.double() + 1)).floor().clamp(-1, 255).long().tolist()
        rows = []
        for characters, digits in zip(prompt.tolist(), bins, strict=True):
            text = bytes(byte for byte in characters if byte != PAD).decode()
            rows.append(self._encode(f"Task: {text}, State: {' '.join(map(str, digits))};\nAction: "))
        # A token for every byte is wide enough, and unlike the longest row does not vary from batch to batch.
        bound = 1 + len("Task: , State: ;\nAction: ") + prompt.shape[1] + 4 * state.shape[1]
        width = max(min(self.max_tokens, bound), *map(len, rows))
        return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in rows], device=prompt.device)

    def _encode(self, *pieces: str) -> list[int]:
        ids = [self.tokenizer.bos_id(), *(token for piece in pieces for token in self.tokenizer.encode(piece))]
        return ids[: self.max_tokens]
