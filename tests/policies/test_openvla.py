import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention

from tests.support import tiny
from vla_rl.policies.base import Inputs


def padded_batch(policy):
    """Return two random observations whose prompts differ in length."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (2, *policy.view.shape()), dtype=torch.uint8, generator=generator)
    return Inputs(images, torch.rand(2, 8, generator=generator), policy.prompts(["go", "pick up the red block"]))


def test_the_gripper_rule_and_its_inverse(checkpoints):
    policy = tiny.load(checkpoints, "oft-tokens")
    own = np.array([[0.3] * 6 + [0.996], [0.3] * 6 + [0.0]])
    assert policy.to_simulator(own).tolist() == [[0.3] * 6 + [-1], [0.3] * 6 + [1]]
    restored = policy.to_simulator(policy.decode(policy.encode(policy.targets(policy.to_simulator(own))), None))
    np.testing.assert_allclose(restored, policy.to_simulator(own), atol=0.004)


def test_a_greedy_token_outside_the_actions_is_clipped_as_upstream_does(checkpoints):
    policy = tiny.load(checkpoints, "oft-tokens")
    hidden = policy.read_slots(padded_batch(policy))[0, 0]
    policy.language_model.lm_head.weight[5] = 100 * hidden
    assert policy.decode(policy.act(padded_batch(policy), 0.0, []).choice, None)[0, 0, 0] == pytest.approx(
        0.9 * 254 / 255
    )


def test_film_follows_its_formula_from_the_files_own_tensors(checkpoints):
    policy = tiny.load(checkpoints, "oft-film")
    raw = torch.load(checkpoints / "film" / "vision_backbone--100_checkpoint.pt")
    inputs = padded_batch(policy)
    block = policy.vision_backbone.featurizer.blocks[0]
    seen = []
    block.register_forward_hook(lambda module, arguments, output: seen.extend([arguments[0], output]))
    policy.read_slots(inputs)

    stored = {k.removeprefix("vision_backbone.featurizer.blocks.0."): tensor for k, tensor in raw.items()}

    def apply(name, x):
        return linear(x, stored[f"{name}.weight"], stored[f"{name}.bias"])

    def norm(name, x):
        return layer_norm(x, x.shape[-1:], stored[f"block.{name}.weight"], stored[f"block.{name}.bias"], 1e-6)

    x = seen[0][:2]  # both cameras of the row with the shorter prompt
    language = policy.embed(torch.tensor([*policy.tokenize("go"), 2])).mean(0)
    down, up = (stored[f"block.attn.qkv.lora_{half}.default.weight"] for half in "AB")
    qkv = apply("block.attn.qkv.base_layer", norm("norm1", x)) + 16 / 32 * norm("norm1", x) @ down.T @ up.T
    attended = (
        scaled_dot_product_attention(*qkv.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    )
    x = x + apply("block.attn.proj", attended) * stored["block.ls1.scale_factor"]
    x = x * (1 + apply("scale", language)) + apply("shift", language)
    mlp = apply("block.mlp.fc2", torch.nn.functional.gelu(apply("block.mlp.fc1", norm("norm2", x))))
    torch.testing.assert_close(seen[1][:2], x + mlp * stored["block.ls2.scale_factor"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["openvla", "oft-tokens"])
def test_flash_attention_is_asked_for_the_same_pattern(checkpoints, monkeypatch, kind):
    """The kernel needs a GPU. In its place runs plain attention that obeys only what the kernel would be told."""
    calls = []

    def kernel(query, key, value, attention_mask, is_causal, **_):
        calls.append(is_causal)
        visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool)
        if is_causal:
            visible = visible.tril(key.shape[1] - query.shape[1])
        if attention_mask is not None:
            visible = visible & attention_mask.bool()[:, None, None]
        heads_first = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        return scaled_dot_product_attention(*heads_first, visible).transpose(1, 2)

    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", kernel)
    monkeypatch.setattr(
        "vla_rl.policies.openvla.loading._attention",
        lambda options, dtype: options.attention.replace("flash", "flash_attention_2"),
    )
    flash, sdpa = (tiny.load(checkpoints, kind, attention=attention) for attention in ("flash", "sdpa"))
    expected = sdpa.act(padded_batch(sdpa), 0.0, [])
    torch.testing.assert_close(flash.act(padded_batch(flash), 0.0, []).logp, expected.logp, atol=1e-4, rtol=0)
    assert set(calls) == {kind == "openvla"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["openvla", "oft-l1"])
def test_the_flash_kernel_agrees_with_sdpa(checkpoints, kind):
    pytest.importorskip("flash_attn")
    flash, sdpa = (
        tiny.load(checkpoints, kind, attention=name, device="cuda", dtype="bfloat16") for name in ("flash", "sdpa")
    )
    inputs, rngs = padded_batch(sdpa).to(sdpa.device), [np.random.default_rng(0)] * 2
    torch.testing.assert_close(
        flash.act(inputs, 1.0, rngs).features, sdpa.act(inputs, 1.0, rngs).features, atol=0.1, rtol=0
    )
