"""The baseline of `benchmarks.update`: the same policies, as plain transformers and peft would run them."""

from typing import Any

import peft
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.llama.modeling_llama import LlamaMLP

from vla_rl.policies.base import Inputs, Policy
from vla_rl.policies.flow import sde_step
from vla_rl.policies.openpi.policy import Pi0Policy
from vla_rl.policies.openvla.policy import AutoregressivePolicy, OftTokenPolicy

LORA_RANK = 32
STOP_TOKEN = 2  # OpenVLA's
OPENPI_CAMERAS = 3
TOKENS_PER_CAMERA = 256
NOISE_LEVEL = 0.5  # the default of `policy.noise_level`


def make_stock_twin(ours: Policy, twin: Any) -> None:
    """Give a policy on the meta device our weights and adapters, in peft's own layers and an unchanged Llama."""
    twin.weights = ours.weights
    twin.read_weights(ours.device)
    if twin.discrete:
        twin.language_model.model.layers[-1].mlp.__class__ = LlamaMLP

    adapter_weights = {name: tensor for name, tensor in ours.state_dict().items() if ".lora_" in name}
    adapted_layers = {name.partition(".lora_")[0] for name in adapter_weights}
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="|".join(adapted_layers))
    peft.inject_adapter_in_model(config, twin)
    for name, tensor in adapter_weights.items():
        twin.get_parameter(name).data = tensor.clone()


def tower_images(policy: Policy, images: Tensor) -> Tensor:
    """Return the images that the stock vision towers read. openpi adds a blank third camera."""
    if not isinstance(policy, Pi0Policy):
        return images
    blank = torch.zeros_like(images[:, :1])
    return torch.cat([images, blank], dim=1)


def stock_logp(policy: Policy, inputs: Inputs, choice: Tensor) -> Tensor:
    """Return the log-probabilities of a choice, by the stock forward pass."""
    if isinstance(policy, Pi0Policy):
        return _flow_logp(policy, inputs, choice)
    assert isinstance(policy, AutoregressivePolicy | OftTokenPolicy)
    return _token_logp(policy, inputs, choice)


def _token_logp(policy: AutoregressivePolicy | OftTokenPolicy, inputs: Inputs, choice: Tensor) -> Tensor:
    """Run the whole causal language model, with logits for every position and the whole vocabulary."""
    batch_size = len(choice)
    action_tokens = choice[0].numel()
    prefix, prefix_mask = policy.prefix(inputs)
    if policy.causal:
        suffix = policy.embed(policy.ids.start + choice[:, 0, :-1])
    else:  # an all-zero embedding for each action token, then the stop token
        stop = policy.embed(choice.new_full((batch_size, 1), STOP_TOKEN))
        suffix = pad(stop, (0, 0, action_tokens, 0))

    with policy.autocast():
        embeddings = torch.cat([prefix, suffix], dim=1)
        mask = pad(prefix_mask, (0, suffix.shape[1]), value=True)
        logits = policy.language_model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False).logits

    first = prefix.shape[1] - 1  # the prompt's last token predicts the first action token
    action_logits = logits[:, first : first + action_tokens, policy.ids].float()
    return action_logits.log_softmax(-1).gather(-1, choice.view(batch_size, action_tokens, 1))


def _flow_logp(policy: Pi0Policy, inputs: Inputs, choice: Tensor) -> Tensor:
    """Run the stock forward pass on openpi's input: a masked third camera, and the prompt padded to its limit."""
    chain, step = policy.unpack(choice)
    rows = torch.arange(len(choice))
    noisy_actions = chain[rows, step]
    time = 1 - step / policy.steps

    image_tokens = OPENPI_CAMERAS * TOKENS_PER_CAMERA
    prompt = pad(inputs.prompt.clamp(min=0), (0, policy.prompt_tokenizer.max_tokens - inputs.prompt.shape[1]))
    input_ids = pad(prompt, (image_tokens, 0), value=policy.network.config.vlm_config.image_token_id)
    mask = input_ids > 0
    mask[:, image_tokens - TOKENS_PER_CAMERA : image_tokens] = False

    arguments = {
        "input_ids": input_ids,
        "attention_mask": mask.long(),
        "noise": noisy_actions,
        "timestep": time,
        "pixel_values": tower_images(policy, inputs.images).permute(0, 1, 4, 2, 3) / 255 * 2 - 1,
        "pixel_attention_mask": mask.new_ones(len(choice), OPENPI_CAMERAS),
    }
    if policy.has_state_token:
        arguments["state"] = pad(inputs.state, (0, policy.width - policy.state_size))
    with policy.autocast():
        velocity = policy.network(**arguments).logits.float()

    distribution = sde_step(noisy_actions, velocity, step, policy.steps, torch.full_like(time, NOISE_LEVEL))
    logp = distribution.log_prob(chain[rows, step + 1])
    return logp[:, : policy.chunk, : policy.action_size]
