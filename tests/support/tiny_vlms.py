"""Random models of a few layers as transformers saves them, and the policies that are made of them."""

import shutil

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vla_rl.config import schema
from vla_rl.policies.family import TrainingData
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.sim.robot import LIBERO_ROBOT

IMAGE_SIZE = 32
TEXT = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 1536, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": IMAGE_SIZE, "patch_size": 8,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>",
}  # fmt: skip
_SMOL_TOKENS = {
    "image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
}  # fmt: skip


def smolvlm(folder):
    tokenizer = _tokenizer(_SMOL_TOKENS)
    config = transformers.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(),
        tokenizer,
        transformers.SmolVLMVideoProcessor(),
        chat_template=_chat_template("<image>"),
    )
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor)


def paligemma(folder):
    """It has no chat template, and ties its output layer to its embeddings."""
    tokenizer = _tokenizer({"image_token": "<image>"})
    config = transformers.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma"},
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=tokenizer.image_token_id,
        projection_dim=TEXT["hidden_size"],
        hidden_size=TEXT["hidden_size"],
    )
    image_processor = transformers.SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    image_processor.image_seq_length = (IMAGE_SIZE // VISION["patch_size"]) ** 2
    processor = transformers.PaliGemmaProcessor(image_processor, tokenizer)
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor)


def qwen_vl(folder, experts=False):
    """Qwen2.5-VL, or Qwen3-VL with a mixture of experts."""
    tokenizer = _tokenizer(_QWEN_TOKENS)
    token_ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 8}
    vision |= {"out_hidden_size": TEXT["hidden_size"]}
    if experts:
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        config = transformers.Qwen3VLMoeConfig(text_config=text | EXPERTS, vision_config=vision, **token_ids)
        processor_class, video_class = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    else:
        vision |= {"fullatt_block_indexes": [1], "window_size": 16}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **token_ids)
        processor_class, video_class = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    image_processor = transformers.Qwen2VLImageProcessor(patch_size=8, min_pixels=256, max_pixels=2**16)
    template = _chat_template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = processor_class(image_processor, tokenizer, video_class(), chat_template=template)
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor)


def internvl(folder):
    """Its processor cuts a frame into crops, whatever its image processor says."""
    tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<patch>"}
    tokenizer = _tokenizer(tokens | {"video_token": "<video>"})
    config = transformers.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=VISION | {"image_size": [IMAGE_SIZE] * 2, "patch_size": [8, 8]},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}),
        tokenizer,
        transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=_chat_template("<patch>"),
    )
    return _save(folder, transformers.AutoModelForImageTextToText, config, processor)


def language_model(folder, model_type="llama", **sizes):
    config = transformers.AutoConfig.for_model(model_type, **TEXT | sizes)
    return _save(folder, transformers.AutoModelForCausalLM, config, _tokenizer({}))


def with_head(bare_model, out, **keys):
    """Prepare a bare model for LIBERO's robot as `sft` does, and leave its new parts untrained."""
    rng = np.random.default_rng(0)
    actions = np.concatenate([np.ones((1, 7)), -np.ones((1, 7)), rng.uniform(-1, 1, (8, 7))])

    def sample_images(view, count):
        colours = rng.integers(200, size=(count, len(view.cameras), 1, 1, 3))
        return (colours + rng.integers(56, size=(count, *view.shape()))).astype(np.uint8)

    data = TrainingData(LIBERO_ROBOT, [rng.normal(0, 0.5, (10, 8))], [actions], sample_images)
    preparation = Preparation(Checkpoint.find(bare_model), schema.Policy(**keys), "quiz", None, LIBERO_ROBOT)
    return preparation.write(out, data, seed=0).folder


def build_all(root):
    bare = root / "bare"
    smolvlm(bare / "smolvlm")
    paligemma(bare / "paligemma")
    qwen_vl(bare / "qwen")
    qwen_vl(bare / "moe", experts=True)
    language_model(bare / "llama")

    vlm = {"family": "vlm", "chunk": 2, "image_size": IMAGE_SIZE}
    policies = {
        "vlm-qwen": ("qwen", vlm | {"head": "tokens", "bins": 8}),
        "vlm-paligemma": ("paligemma", vlm | {"head": "regression"}),
        "vlm-smolvlm": ("smolvlm", vlm | {"head": "flow", "state_in_prompt": True}),
        "vlm-moe": ("moe", vlm | {"head": "tokens", "bins": 8}),
        "vlm-keypoints": ("smolvlm", vlm | {"readout": "keypoints", "vision_layers": 1, "bins": 8}),
        "smolvla": ("smolvlm", {"family": "smolvla", "horizon": 4, "chunk": 2}),
    }
    for name, (model, keys) in policies.items():
        prepared = with_head(bare / model, root / "prepared", **keys)
        shutil.copytree(prepared, root / name, ignore=shutil.ignore_patterns("vla_rl.json"))  # without links
        shutil.rmtree(prepared)


def _tokenizer(special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *special_tokens.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["go left go right now user assistant State pick up the red block"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=special_tokens,
    )


def _chat_template(image):
    return (
        "<s>{% for message in messages %}{{ message.role }}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %} {{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %} assistant{% endif %}"
    )


def _save(folder, auto_class, config, processor):
    """The weights are large enough for every input to reach the output."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            fan_in = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.detach().normal_(std=fan_in**-0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
