"""Which recipes the GPU check runs, at what size, and how it counts."""

import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check import recipes
from benchmarks.gpu_check.flops import FlopCounter
from benchmarks.gpu_check.iteration import require_room
from benchmarks.gpu_check.record import Skipped
from benchmarks.networks import RandomWeights
from vla_rl.config.recipes import load_config


def test_the_shipped_single_gpu_recipes_are_found():
    found = set(recipes.single_gpu_recipes())
    assert {"libero_oft_grpo_1gpu", "bridge_openvla_ppo"} <= found
    assert not {"libero_oft_grpo", "libero_pi0_ppo", "libero_smoke", "quickstart"} & found


def test_a_new_recipe_is_found_unless_it_has_actors(tmp_path, monkeypatch):
    policy = "policy: {family: pi05, dtype: bfloat16}\n"
    (tmp_path / "alone.yaml").write_text(policy)
    (tmp_path / "actors.yaml").write_text(policy + "rollout: {actors: 1}")
    monkeypatch.setattr("vla_rl.config.recipes.shipped", lambda name: tmp_path)
    assert recipes.single_gpu_recipes() == ["alone"]


@pytest.mark.parametrize("recipe", ["libero_oft_grpo_1gpu", "bridge_openvla_ppo", "libero_pi0_ppo"])
def test_a_short_iteration_keeps_its_batches_full(recipe):
    config = recipes.load_on_one_device(recipe, "cpu")
    size = recipes.short_size(config)
    assert size.episodes % config.rollout.batch_size == 0
    assert size.rows >= 2 * size.minibatches * config.learner.micro_batch
    assert size.rows < recipes.whole_size(config, chunk=10).rows


def test_the_whole_size_is_known_without_assets():
    config = load_config("libero_oft_grpo_1gpu", {"env.assets": "/absent", "rollout.episodes": 160})
    assert recipes.whole_size(config, chunk=8).rows == 160 * 520 / 8


def test_a_recipe_that_exceeds_the_card_is_skipped():
    require_room(21.5, card_gib=23.6)
    with pytest.raises(Skipped, match=r"30\.0 GiB.*23\.6 GiB"):
        require_room(30, card_gib=23.6)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fused_attention_counts_as_its_matrix_products(device, masked):
    query = torch.randn(2, 4, 16, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    key = torch.randn(2, 4, 32, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    mask = torch.ones(2, 1, 16, 32, dtype=torch.bool, device=device) if masked else None

    def count(attend):
        with FlopCounter() as forward:
            output = attend()
        with FlopCounter() as backward:
            output.sum().backward()
        return forward.get_total_flops(), backward.get_total_flops()

    plain_forward, plain_backward = count(lambda: (query @ key.mT).softmax(-1) @ key)
    fused_forward, fused_backward = count(lambda: scaled_dot_product_attention(query, key, key, mask))
    assert fused_forward == plain_forward > 0
    assert fused_backward == plain_backward + plain_forward / 2  # it computes the scores again


@pytest.mark.parametrize("shared", [False, True])
def test_random_weights_keep_a_copy_only_to_share_it(shared):
    network = torch.nn.Linear(4, 4, device="meta")
    network.stored_name = lambda name: name
    weights = RandomWeights(network, torch.device("cpu"), shared)
    drawn = weakref.ref(weights.read("weight"))
    assert (drawn() is not None) == shared
