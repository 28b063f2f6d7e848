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


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_give_the_same_gradient(collected, device):
    settings = {"tune__vision": "frozen", "learner__activation_checkpointing": True, "run__device": device}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    plain, compiled = (collected("oft-l1", learner__compile=on, **settings).gradient()[0] for on in (False, True))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert_same_gradient(compiled, plain, tolerance=1e-3)
