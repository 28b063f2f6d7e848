"""Each fast path against the plain one."""

import pytest
import torch
from peft.tuners import lora
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.support.training import Collected, assert_same_gradient, quiz_config
from vla_rl.policies.lora import layers
from vla_rl.policies.openvla.network import TailMlp

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLAIN = {layers.Linear: lora.Linear, layers.Conv2d: lora.Conv2d, TailMlp: LlamaMLP}


@pytest.fixture
def collected(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def collect(kind, **settings):
        return Collected(quiz_config(checkpoints, kind, env__max_steps=3, **settings), tmp_path)

    return collect


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "replaced"), [("compact", 2), ("openvla", 3), ("oft-l1", 3), ("pi05", 2)])
def test_our_layers_give_the_gradient_of_the_stock_ones(collected, kind, replaced, device):
    run = collected(kind, run__device=device, lora__alpha=10)
    fast, metrics = run.gradient()
    ours = [module for module in run.agent.modules() if type(module) in PLAIN]
    assert len({type(module) for module in ours}) == replaced
    for module in ours:
        module.__class__ = PLAIN[type(module)]
    plain, plain_metrics = run.gradient()
    assert_same_gradient(fast, plain, tolerance=1e-3)
    assert metrics == pytest.approx(plain_metrics, abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["openvla", "oft-l1", "pi0"])
def test_stored_vision_features_give_the_same_gradient_without_the_towers(collected, kind, device):
    settings = {"tune__vision": "frozen", "critic__separate": True, "run__device": device}
    plain, reusing = (collected(kind, learner__reuse_vision=on, **settings) for on in (False, True))
    for name, parameter in reusing.agent.named_parameters():
        if "vision" in name:
            parameter.fill_(torch.nan)
    assert_same_gradient(reusing.gradient()[0], plain.gradient()[0], tolerance=1e-3)


@pytest.mark.parametrize("kind", ["compact", "oft-film"])
def test_vision_that_reads_the_instruction_is_not_stored(collected, kind):
    assert "image_features" not in collected(kind, tune__vision="frozen", learner__reuse_vision=True).data


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_give_the_same_gradient(collected, device):
    settings = {"tune__vision": "frozen", "learner__activation_checkpointing": True, "run__device": device}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    plain, compiled = (collected("oft-l1", learner__compile=on, **settings).gradient()[0] for on in (False, True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert_same_gradient(compiled, plain, tolerance=1e-3)
