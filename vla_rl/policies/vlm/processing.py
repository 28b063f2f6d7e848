"""Turning observations into a model's inputs, through its own processor. B is the batch.

A processor needs text, and lays out its tokens together with the images. So a prompt is stored as the bytes of its
instruction, and is tokenised with its batch.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer

from vla_rl.errors import UserError
from vla_rl.policies.base import PAD
from vla_rl.policies.vlm.model import reads_images

_END = b"\0"  # so that no prompt is empty
_LENGTH_MULTIPLE = 8  # of padded batches, so that a row's rounding seldom depends on the others
# These cut an image into many crops, which is meant for documents.
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class ObservationProcessor:
    def __init__(self, folder: Path, config: Any, image_size: int) -> None:
        self._reads_images = reads_images(config)
        loader: Any = AutoProcessor if self._reads_images else AutoTokenizer
        try:
            self._processor = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each kind of file has a reader with errors of its own
            raise UserError(f"The processor of the '{config.model_type}' in {folder} cannot be read: {error}") from None
        if self._reads_images and not hasattr(self._processor, "image_processor"):
            raise UserError(f"{folder} lacks the image processor of its '{config.model_type}'. Copy the whole model.")

        self._tokenizer = self._processor.tokenizer if self._reads_images else self._processor
        self._special_tokens = [str(token) for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        if self._tokenizer.get_vocab().keys() <= set(self._special_tokens):  # as transformers makes one without files
            raise UserError(f"{folder} lacks the tokenizer of its '{config.model_type}'. Copy the whole model.")
        self._tokenizer.padding_side = "right"
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token  # it is masked
        if self._reads_images:
            _read_whole_frames(self._processor, config, image_size)

    def encode_instruction(self, instruction: str) -> list[int]:
        for token in self._special_tokens:
            if token in instruction:
                raise UserError(f"The instruction holds {token}, which this model would not read as text. Remove it.")
        return list(instruction.encode() + _END)

    @staticmethod
    def decode_instructions(prompts: Tensor) -> list[str]:
        rows = [bytes(value for value in row if value != PAD) for row in prompts.tolist()]
        return [row.removesuffix(_END).decode() for row in rows]

    def model_inputs(self, images: Tensor, texts: list[str]) -> dict[str, Any]:
        """Return the arguments of the model's `forward` for uint8 images [B, cameras, height, width, 3]."""
        cameras = images.shape[1]
        prompts = [self._lay_out(text, cameras) for text in texts]
        start_token = self._tokenizer.bos_token
        arguments = {
            "text": prompts,
            "padding": True,
            "padding_side": "right",
            "pad_to_multiple_of": _LENGTH_MULTIPLE,
            "add_special_tokens": not (start_token and prompts[0].startswith(start_token)),
            "return_tensors": "pt",
        }
        if cameras:
            arguments["images"] = [list(frames) for frames in _channels_first(images)]
        inputs = self._processor(**arguments).to(images.device)
        return {name: value for name, value in inputs.items() if name != "labels"}

    def pixel_values(self, images: Tensor) -> Tensor:
        """Return the vision tower's input for each of the images, in their order."""
        frames = _channels_first(images).flatten(0, 1)
        pixel_values = self._processor.image_processor(images=list(frames), return_tensors="pt")["pixel_values"]
        if pixel_values.ndim == 5:  # with an axis for an image's crops, or for a sample's images
            pixel_values = pixel_values.flatten(0, 1)
        return pixel_values.to(images.device)

    def word_ids(self, instructions: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the tokens of the bare instructions [B, length], and a mask that is false for padding."""
        spaced = [f" {instruction}" for instruction in instructions]  # a first word is then spelt like any other
        encoded = self._tokenizer(
            spaced, add_special_tokens=False, padding=True, pad_to_multiple_of=_LENGTH_MULTIPLE, return_tensors="pt"
        )
        return encoded["input_ids"].long().to(device), encoded["attention_mask"].bool().to(device)

    def _lay_out(self, text: str, cameras: int) -> str:
        """Make the text a user's turn after the images, or simply put it behind them if the model has no turns."""
        if not self._processor.chat_template:
            return (getattr(self._processor, "image_token", "") * cameras + text) or " "
        content = [*[{"type": "image"}] * cameras, {"type": "text", "text": text}] if self._reads_images else text
        messages = [{"role": "user", "content": content}]
        return self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def _channels_first(images: Tensor) -> Tensor:
    return images.cpu().movedim(-1, -3)


def _read_whole_frames(processor: Any, config: Any, image_size: int) -> None:
    """Make a processor give one crop of a frame, and at `image_size` if its tower can read any size."""
    image_processor = processor.image_processor
    for switch in _TILING_SWITCHES:
        if hasattr(image_processor, switch):
            setattr(image_processor, switch, False)

    # SmolVLM's and Idefics3's have a fixed size, though the tower has none.
    if hasattr(image_processor, "max_image_size") and hasattr(config, "scale_factor"):
        token_size = config.vision_config.patch_size * config.scale_factor
        if image_size % token_size:
            raise UserError(f"For '{config.model_type}', policy.image_size should be a multiple of {token_size}.")
        image_processor.do_resize = False
        image_processor.max_image_size = {"longest_edge": image_size}
        processor.image_seq_len = (image_size // token_size) ** 2
