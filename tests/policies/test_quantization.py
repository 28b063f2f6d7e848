"""Quantised layers, and loading a policy with them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.networks import RandomWeights
from tests.support import tiny
from tests.support.training import predictions, quiz_config, quiz_spec
from vla_rl import UserError, load_policy
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.doctor.published import published_agent
from vla_rl.learner.memory_trace import act, backward, example_inputs
from vla_rl.model_files.weights import Weights
from vla_rl.policies.base import set_parameter
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import TENSOR_FILE, save_adapter
from vla_rl.policies.quantization import quantize_frozen_layers
from vla_rl.policies.quantized_linear import QuantizedLinear

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Of normal weights. int8's steps are 1/127 of about three deviations, and NF4 has 16 levels.
MAX_WEIGHT_ERROR = {"int8": 0.01, "nf4": 0.1}


@pytest.fixture(params=["int8", "nf4"])
def quantization(request):
    return request.param


def quantized_layers(module):
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, QuantizedLinear)}


def make_layers(quantization, device="cpu", inputs=75, outputs=33):
    """Return a plain layer and its quantised twin. By default, neither a row nor the weight fills whole blocks."""
    torch.manual_seed(0)
    plain = nn.Linear(inputs, outputs, device=device).requires_grad_(False)
    plain.weight.normal_()
    plain.weight[1] = 0
    layer = QuantizedLinear(plain, quantization)
    layer.set_weight(plain.weight)
    return plain, layer


def saved_for_backward(function, x):
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(x)
    return saved


@pytest.mark.parametrize("device", DEVICES)
def test_the_weight_is_near_the_original_and_as_large_as_announced(quantization, device):
    plain, layer = make_layers(quantization, device)
    assert 0 < (layer.weight - plain.weight).norm() / plain.weight.norm() < MAX_WEIGHT_ERROR[quantization]
    assert not layer.weight[1].any()

    unread = QuantizedLinear(plain, quantization)
    for announced, actual in zip(unread.buffers(), layer.buffers(), strict=True):
        assert (announced.shape, announced.dtype) == (actual.shape, actual.dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_layer_computes_what_a_plain_one_does_with_the_dequantised_weight(quantization, device, autocast):
    plain, layer = make_layers(quantization, device)
    plain.weight.copy_(layer.weight)
    plain.bias.requires_grad_(True)  # which both share
    x = torch.randn(2, 5, 75, device=device, requires_grad=True)

    def output_and_gradients(module):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            output = module(x)
        return output, torch.autograd.grad(output.square().sum(), [x, plain.bias])

    torch.testing.assert_close(output_and_gradients(layer), output_and_gradients(plain))


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_does_not_depend_on_outliers_in_its_batch(quantization, device):
    _, layer = make_layers(quantization, device)
    calm = torch.randn(4, 75, device=device)
    wild = calm.clone()
    wild[1:, ::7] = 1000
    assert torch.equal(layer(wild)[0], layer(calm)[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_backward_pass_keeps_only_the_quantised_weight(quantization, device, compiled):
    _, layer = make_layers(quantization, device)
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    x = torch.randn(4, 75, device=device, requires_grad=True)
    saved = saved_for_backward(function, x)
    assert {tensor.data_ptr() for tensor in saved} == {layer.qweight.data_ptr(), layer.scales.data_ptr()}
    (gradient,) = torch.autograd.grad(function(x).sum(), x)
    torch.testing.assert_close(gradient, layer.weight.sum(0).expand(4, -1))


@pytest.mark.parametrize("kind", ["openvla", "oft-film", "pi05"])
def test_a_loaded_policy_acts_as_a_plain_one_with_the_dequantised_weights(checkpoints, kind, quantization):
    policy = tiny.load(checkpoints, kind, quantization=quantization)
    plain = tiny.load(checkpoints, kind)
    in_blocks = {module for block in plain.blocks() for module in block.modules() if isinstance(module, nn.Linear)}
    names = {name for name, module in plain.named_modules() if module in in_blocks}
    assert quantized_layers(policy).keys() == {name for name in names if not plain.keeps_float32(f"{name}.weight")}

    for name, layer in quantized_layers(policy).items():
        weight = plain.get_parameter(f"{name}.weight")
        assert 0 < (layer.weight - weight).norm() / weight.norm() < 1.5 * MAX_WEIGHT_ERROR[quantization]
        weight.copy_(layer.weight)
    np.testing.assert_allclose(predictions(policy), predictions(plain), atol=1e-5)


def test_each_layer_is_quantised_before_the_next_is_read(checkpoints, monkeypatch):
    events = []
    read = Weights.read
    set_weight = QuantizedLinear.set_weight

    def record_read(weights, name, *box):
        events.append(name)
        return read(weights, name, *box)

    def record_set_weight(layer, weight):
        events.append(layer)
        set_weight(layer, weight)

    monkeypatch.setattr(Weights, "read", record_read)
    monkeypatch.setattr(QuantizedLinear, "set_weight", record_set_weight)
    layers = quantized_layers(tiny.load(checkpoints, "openvla", quantization="nf4"))
    assert layers
    for name, layer in layers.items():
        assert events.count(f"{name}.weight") == 1
        assert events[events.index(f"{name}.weight") + 1] is layer


def test_layers_whose_weights_are_read_directly_are_left(checkpoints):
    options = schema.Policy(quantization="int8", **tiny.KINDS["openvla"].options)
    policy = Checkpoint.find(checkpoints / "tokens").meta_model(options, None)
    block = policy.blocks()[0]
    block.fused = nn.TransformerEncoderLayer(8, 2, device="meta").requires_grad_(False)
    quantize_frozen_layers(policy)
    assert quantized_layers(block)
    assert not quantized_layers(block.fused)


@pytest.mark.slow
def test_what_an_adapter_overwrites_is_not_quantised(checkpoints, tmp_path):
    name = "language_model.model.layers.0.mlp.up_proj"
    plain = tiny.load(checkpoints, "openvla")
    trained = {f"{name}.weight": 2 * plain.get_parameter(f"{name}.weight")}
    save_adapter(tmp_path, plain, trained, schema.Lora(), str(checkpoints / "tokens"))
    (stored,) = load_file(tmp_path / TENSOR_FILE).values()

    base = tiny.load(checkpoints, "openvla", quantization="nf4")
    adapted = tiny.load(checkpoints, "openvla", quantization="nf4", adapter=tmp_path)
    assert quantized_layers(base).keys() - quantized_layers(adapted).keys() == {name}
    assert torch.equal(adapted.get_parameter(f"{name}.weight"), stored)


def test_a_policy_with_nothing_to_quantise_gets_a_warning(checkpoints):
    with pytest.warns(UserWarning, match="policy.quantization=int8 has no effect on this compact policy"):
        policy = tiny.load(checkpoints, "compact", quantization="int8")
    np.testing.assert_array_equal(predictions(policy), predictions(tiny.load(checkpoints, "compact")))


def test_an_unknown_quantisation_is_refused(checkpoints):
    with pytest.raises(UserError, match="'int8' or 'nf4'"):
        tiny.load(checkpoints, "openvla", quantization="int4")


def test_a_missing_extra_is_named_before_the_checkpoint_is_looked_for(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    absent = tmp_path / "absent"
    with pytest.raises(UserError, match="`quantize` extra"):
        load_policy(absent, quantization="nf4")
    commands = [
        ("train", f"policy.path={absent}", f"run.dir={tmp_path / 'run'}"),
        ("sft", absent, f"policy.path={absent}", "--out", tmp_path / "out"),
        ("eval", absent, "--out", tmp_path / "out"),
        ("serve", absent),
    ]
    for command, *arguments in commands:
        first, *rest = arguments
        assert "`quantize` extra" in cli(command, first, "policy.quantization=nf4", *rest, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_adding_lora_does_not_let_bitsandbytes_fetch_a_kernel(checkpoints, tmp_path):
    """peft imports bitsandbytes, quantisation or not. Only a CPU with AVX512-BF16 would ask for the kernel."""
    (tmp_path / "kernels.py").write_text("def get_kernel(*args, **kwargs):\n    raise SystemExit('fetched')\n")
    code = (
        "import sys, vla_rl; from vla_rl.policies.lora.inject import add_lora;"
        "policy = vla_rl.load_policy(sys.argv[1]); import peft;"
        "sys.modules.pop('kernels', None); sys.path.insert(0, sys.argv[2]); import kernels;"
        "add_lora(policy, ['trunk.first'], 2, 1);"
        "print('bitsandbytes' in sys.modules, sys.modules['kernels'] is kernels)"
    )
    command = [sys.executable, "-c", code, checkpoints / "compact", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.stdout == "True True\n", finished.stderr
    assert "kernels" not in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("family", ["openvla-oft", "pi05"])
def test_a_published_agent_has_its_true_size_and_runs_on_fake_tensors(family, quantization):
    def build(**more):
        settings = {"policy.family": family, "policy.dtype": "bfloat16", **more}
        return published_agent(load_config(None, settings), depths=(2, 1))

    def size(agent):
        return sum(tensor.nbytes for tensor in [*agent.parameters(), *agent.buffers()])

    agent = build(**{"policy.quantization": quantization})
    weight_count = sum(layer.in_features * layer.out_features for layer in quantized_layers(agent).values())
    bits = 16 - 8 * (size(build()) - size(agent)) / weight_count
    assert bits == pytest.approx({"int8": 8, "nf4": 4.5}[quantization], abs=0.02)

    with FakeTensorMode(allow_non_fake_inputs=True):
        for name, parameter in list(agent.named_parameters()):
            set_parameter(agent, name, torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)
        for layer in quantized_layers(agent).values():
            layer.qweight = torch.empty(layer.qweight.shape, dtype=layer.qweight.dtype)
            layer.scales = torch.empty(layer.scales.shape)
        backward(agent, *act(agent, example_inputs(agent, 2, 8)))
    first_block = agent.policy.blocks()[0]
    assert all(parameter.grad is not None for parameter in first_block.parameters() if parameter.requires_grad)


@pytest.mark.slow
def test_random_weights_stand_in_for_the_files(checkpoints):
    spec = quiz_spec(quiz_config(checkpoints, "pi05", policy__quantization="int8"))
    policy = spec.build_agent().policy
    policy.weights = RandomWeights(spec.load_policy(), torch.device("cpu"))
    policy.read_weights(torch.device("cpu"))
    assert quantized_layers(policy)
    assert all(0.019 < layer.weight.max() < 0.021 for layer in quantized_layers(policy).values())
