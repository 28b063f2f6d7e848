"""How far `policy.quantization` moves a model's outputs and its LoRA gradient, beside what bfloat16 alone does.

python -m benchmarks.quantization [FOLDER]

Everything is compared with float32 on the original weights. Token OFT and pi0.5 have their real widths, a few layers
and random weights. Those have no outliers, so a small pretrained vision-language model is measured too, which is
downloaded (1 GB).
"""

import zlib
from abc import ABC, abstractmethod
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.common import Measurement, Results, folder_argument, print_header, print_row
from vla_rl import make_env
from vla_rl.config import schema
from vla_rl.model_files.tensor_files import Box
from vla_rl.policies.base import Inputs, Part, Policy
from vla_rl.policies.lora.inject import use_adapter
from vla_rl.policies.openvla.network import compute_logits
from vla_rl.policies.registry import open_weights, published_model
from vla_rl.policies.source import Source
from vla_rl.policies.tuning import TuningSettings, make_trainable
from vla_rl.runtime.devices import choose_device, release_memory

DEVICE = choose_device("auto")
TUNING = TuningSettings(schema.Tune(vision="frozen"), schema.Lora(rank=32), activation_checkpointing=False)
ADAPTER_STD = 0.01
REFERENCE = schema.Policy()
VARIANTS = {
    "bfloat16": schema.Policy(dtype="bfloat16"),
    "int8": schema.Policy(dtype="bfloat16", quantization="int8"),
    "nf4": schema.Policy(dtype="bfloat16", quantization="nf4"),
}

DEPTH = 2
ROWS = 2
PROMPT_TOKENS = 16

PRETRAINED = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
IMAGE_SIZE = 512
IMAGE_TOKENS = 64
ANSWER_TOKENS = 96
QUESTIONS = (
    "Describe this image in detail.",
    "Which objects do you see, and where is each one?",
    "How should the robot pick up the red block? Explain step by step.",
    "Write a short story about this scene.",
)


class Outputs(NamedTuple):
    base: Tensor  # logits [positions, tokens], or normalised actions
    adapted: Tensor  # the same, with the adapter
    gradient: Tensor  # of the supervised loss, for all LoRA weights


class Subject(ABC):
    """A model, and the fixed inputs that it is measured on."""

    has_tokens = True

    @abstractmethod
    def meta_model(self, options: schema.Policy) -> Policy: ...

    @abstractmethod
    def predict(self, policy: Any) -> Tensor: ...

    @abstractmethod
    def loss(self, policy: Any) -> Tensor: ...


def seeded_generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


class SeededWeights:
    """Stands in for a checkpoint's files. A tensor is drawn anew whenever it is read, so none is kept in memory."""

    def __init__(self, policy: Policy) -> None:
        self._shapes = {policy.stored_name(name): tensor.shape for name, tensor in policy.named_parameters()}

    def read(self, name: str, box: Box = ()) -> Tensor:
        shape = self._shapes[name]
        if len(shape) == 1 and not name.endswith("bias"):  # a norm's scale
            return torch.ones(shape)
        # NF4's levels are made for normal weights, which trained ones resemble.
        return torch.empty(shape).normal_(std=0.02, generator=seeded_generator(name))


class RandomVla(Subject):
    family: str

    def meta_model(self, options: schema.Policy) -> Policy:
        policy: Any = published_model(options.model_copy(update={"family": self.family}), (DEPTH, DEPTH))
        policy.weights = SeededWeights(policy)
        return policy

    def inputs(self, policy: Policy) -> Inputs:
        generator = seeded_generator("inputs")
        images = torch.randint(256, (ROWS, *policy.view.shape()), dtype=torch.uint8, generator=generator)
        prompts = torch.randint(3, 30_000, (ROWS, PROMPT_TOKENS), generator=generator)
        return Inputs(images, torch.zeros(ROWS, policy.state_size), prompts).to(DEVICE)

    def loss(self, policy: Any) -> Tensor:
        actions = np.random.default_rng(0).uniform(-1, 1, (ROWS, policy.horizon, policy.action_size))
        torch.manual_seed(0)  # for flow matching's noise and times
        return policy.imitation_loss(self.inputs(policy), actions.astype(np.float32)).mean()


class RandomOft(RandomVla):
    family = "openvla-oft"

    def predict(self, policy: Any) -> Tensor:
        hidden = policy.read_slots(self.inputs(policy))
        return compute_logits(policy.language_model.lm_head, hidden, policy.ids).flatten(0, 1)


class RandomPi05(RandomVla):
    family = "pi05"
    has_tokens = False

    def predict(self, policy: Any) -> Tensor:
        inputs = self.inputs(policy)
        noise = torch.randn(ROWS, policy.horizon, policy.width, generator=seeded_generator("noise"))
        choice = policy.greedy(inputs, noise.to(DEVICE))
        return torch.from_numpy(policy.decode(choice.cpu(), inputs.state.cpu().numpy()))


class SmolVlm(Policy):
    """As much of a policy as loading, LoRA and quantising need. It has no actions."""

    family = "SmolVLM2"
    tokenize = act = score = decode = imitation_loss = None

    def __init__(self, folder: Path) -> None:
        super().__init__()
        with init_empty_weights(include_buffers=False):
            self.network = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))

    def part(self, name: str) -> Part | None:
        return "language" if ".text_model." in name else None

    def stored_name(self, name: str) -> str:
        return name.removeprefix("network.")

    def blocks(self) -> list[nn.Module]:
        model = self.network.model
        return [*model.vision_model.encoder.layers, *model.text_model.layers]


class Conversation(NamedTuple):
    pixels: Tensor  # [1, 1, 3, height, width]
    token_ids: Tensor  # [1, length]: the question, and then the answer


class PretrainedVlm(Subject):
    """It is scored on its own float32 answers, sampled for questions about frames of the tabletop simulator."""

    def __init__(self) -> None:
        self._folder = Path(snapshot_download(PRETRAINED, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        self._tokenizer = AutoTokenizer.from_pretrained(self._folder)
        policy = self.meta_model(REFERENCE)
        policy.read_weights(DEVICE)
        self._conversations = [self._ask(policy, question, seed) for seed, question in enumerate(QUESTIONS)]

    def meta_model(self, options: schema.Policy) -> Policy:
        policy = SmolVlm(self._folder)
        Source(self._folder, open_weights(self._folder), options, None, torch.device("meta")).fill(policy)
        return policy.eval()

    def predict(self, policy: Any) -> Tensor:
        logits = []
        for pixels, token_ids in self._conversations:
            with policy.autocast():
                output = policy.network(input_ids=token_ids[:, :-1], pixel_values=pixels, use_cache=False)
            logits.append(output.logits[0, -ANSWER_TOKENS:].float())
        return torch.cat(logits)

    def loss(self, policy: Any) -> Tensor:
        answers = torch.cat([token_ids[0, -ANSWER_TOKENS:] for _, token_ids in self._conversations])
        return cross_entropy(self.predict(policy), answers)

    def _ask(self, policy: Any, question: str, seed: int) -> Conversation:
        with make_env("tabletop", image_size=IMAGE_SIZE, cameras=["scene"]) as env:
            observation, _ = env.reset(seed=seed)
        frame = torch.tensor(observation["images"]["scene"], device=DEVICE)
        pixels = frame.permute(2, 0, 1)[None, None] / 127.5 - 1

        image = f"<fake_token_around_image><global-img>{'<image>' * IMAGE_TOKENS}<fake_token_around_image>"
        prompt = f"<|im_start|>User:{image}{question}<end_of_utterance>\nAssistant:"
        prompt_ids = self._tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids.to(DEVICE)
        torch.manual_seed(seed)
        lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
        token_ids = policy.network.generate(input_ids=prompt_ids, pixel_values=pixels, do_sample=True, **lengths)
        return Conversation(pixels, token_ids)


SUBJECTS = {"Token OFT, random": RandomOft, "pi0.5, random": RandomPi05, "SmolVLM2-256M, pretrained": PretrainedVlm}


def run(subject: Subject, options: schema.Policy) -> Outputs:
    """Build the model as training does, with the same random adapter each time."""
    release_memory()
    policy = subject.meta_model(options)
    make_trainable(policy, TUNING)
    policy.read_weights(DEVICE)
    adapter = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    with torch.no_grad():
        for name, parameter in adapter.items():
            parameter.copy_(ADAPTER_STD * torch.randn(parameter.shape, generator=seeded_generator(name)))
        with use_adapter(policy, None):
            base = subject.predict(policy)
        adapted = subject.predict(policy)
    subject.loss(policy).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in adapter.values() if parameter.grad is not None])
    return Outputs(base.cpu(), adapted.cpu(), gradient.cpu())


def drift(subject: Subject, actual: Tensor, expected: Tensor) -> Measurement:
    if not subject.has_tokens:
        return {"action error": ((actual - expected).norm() / expected.norm()).item()}
    kl = kl_div(actual.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True)
    agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    return {"kl": kl.item(), "agreement": agreement.item()}


@cache
def reference(name: str) -> tuple[Subject, Outputs]:
    """With its adapter, the reference computes what the merge into the original weights does."""
    subject = SUBJECTS[name]()
    return subject, run(subject, REFERENCE)


def measure(name: str, options: schema.Policy) -> Measurement:
    subject, expected = reference(name)
    actual = run(subject, options)
    return {
        "base": drift(subject, actual.base, expected.base),
        "adapted": drift(subject, actual.adapted, expected.adapted),
        "gradient cosine": cosine_similarity(actual.gradient.double(), expected.gradient.double(), dim=0).item(),
    }


def describe_drift(row: Measurement) -> str:
    if "action error" in row:
        return f"{row['action error']:.2%} action error"
    return f"KL {row['kl']:.2g}, {row['agreement']:.1%} agree"


def main(folder: Path) -> None:
    results = Results(folder)
    print_header("Model", "Base", "Against float32", "With an adapter, against its merge", "Gradient cosine")
    for name in SUBJECTS:
        for variant, options in VARIANTS.items():
            row = results.get(f"{name} {variant}", partial(measure, name, options))
            base = describe_drift(row["base"])
            adapted = describe_drift(row["adapted"])
            print_row(name, variant, base, adapted, f"{row['gradient cosine']:.4f}")


if __name__ == "__main__":
    main(folder_argument("checkpoints/benchmark-quantization"))
