"""Turning observations into a model's inputs, through its own processor. B is the batch.

A stored prompt holds the tokens of the instruction alone. A processor takes text, which it lays out together with the
images, so each batch's prompts are decoded again.
"""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoProcessor, AutoTokenizer

from vla_rl.errors import UserError
from vla_rl.policies.base import PAD
from vla_rl.policies.vlm.model import reads_images

_TOKEN_FLAGS = ("attention_mask", "token_type_ids", "mm_token_type_ids")  # each has a value for each token
# Some chat templates write today's date into the prompt, which would change the policy from day to day.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"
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
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token  # it is masked
        self._max_tokens = getattr(config.get_text_config(), "max_position_embeddings", None)
        templates = self._processor.chat_template
        self._template = templates.get("default") if isinstance(templates, dict) else templates
        image_processor = getattr(self._processor, "image_processor", None)
        self._no_tiling = {switch: False for switch in _TILING_SWITCHES if hasattr(image_processor, switch)}
        if hasattr(image_processor, "max_image_size") and hasattr(config, "scale_factor"):
            _set_smolvlm_size(self._processor, config, image_size)

    def encode_instruction(self, instruction: str) -> list[int]:
        for token in self._special_tokens:
            if token in instruction:
                raise UserError(f"The instruction holds {token}, which this model would not read as text. Remove it.")
        # After a space, the first word is spelt like any other, and no prompt is empty.
        return self._tokenizer.encode(f" {instruction}", add_special_tokens=False) or [self._tokenizer.pad_token_id]

    def decode_instructions(self, prompts: Tensor) -> list[str]:
        rows = [[token for token in row if token != PAD] for row in prompts.tolist()]
        texts = self._tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.removeprefix(" ") for text in texts]

    def model_inputs(self, images: Tensor, texts: list[str], more_padding: int = 0) -> dict[str, Any]:
        """Return the arguments of the model's `forward` for uint8 images [B, cameras, height, width, 3]."""
        cameras = images.shape[1]
        prompts = [self._lay_out(text, cameras) for text in texts]
        start_token = self._tokenizer.bos_token
        arguments = {
            "text": prompts,
            "padding": True,
            "padding_side": "right",
            "add_special_tokens": not (start_token and prompts[0].startswith(start_token)),
            "return_tensors": "pt",
        }
        if cameras:
            arguments["images"] = [list(frames) for frames in _channels_first(images)]
            arguments |= self._no_tiling
        inputs = self._processor(**arguments).to(images.device)
        inputs.pop("labels", None)
        fillers = {"input_ids": self._tokenizer.pad_token_id} | dict.fromkeys(_TOKEN_FLAGS, 0)
        if "cross_attention_mask" not in inputs:  # which would need the same
            for name in fillers.keys() & inputs.keys():
                inputs[name] = pad(inputs[name], (0, more_padding), value=fillers[name])
        length = inputs["input_ids"].shape[1]
        if self._max_tokens and length > self._max_tokens:
            raise UserError(f"A prompt has {length} tokens, and this model reads at most {self._max_tokens}.")
        return dict(inputs)

    def pixel_values(self, images: Tensor) -> Tensor:
        """Return the vision tower's input for each of the images, in their order."""
        frames = _channels_first(images).flatten(0, 1)
        processed = self._processor.image_processor(images=list(frames), return_tensors="pt", **self._no_tiling)
        pixel_values = processed["pixel_values"]
        if pixel_values.ndim == 5:  # with an axis for an image's crops, or for a sample's images
            pixel_values = pixel_values.flatten(0, 1)
        return pixel_values.to(images.device)

    def _lay_out(self, text: str, cameras: int) -> str:
        """Make the text a user's turn after the images, or simply put it behind them if the model has no turns."""
        if not self._template:
            return (getattr(self._processor, "image_token", "") * cameras + text) or " "
        content = [*[{"type": "image"}] * cameras, {"type": "text", "text": text}] if self._reads_images else text
        messages = [{"role": "user", "content": content}]
        return self._processor.apply_chat_template(
            messages, chat_template=_FIXED_DATE + self._template, add_generation_prompt=True, tokenize=False
        )


def _channels_first(images: Tensor) -> Tensor:
    return images.cpu().movedim(-1, -3)


def _set_smolvlm_size(processor: Any, config: Any, image_size: int) -> None:
    """The processors of SmolVLM and Idefics3 have a fixed size, though their tower can read any."""
    token_size = config.vision_config.patch_size * config.scale_factor
    if image_size % token_size:
        raise UserError(f"For '{config.model_type}', policy.image_size should be a multiple of {token_size}.")
    processor.image_processor.do_resize = False
    processor.image_processor.max_image_size = {"longest_edge": image_size}
    processor.image_seq_len = (image_size // token_size) ** 2
