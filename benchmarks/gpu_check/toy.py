"""Toy size: the published architectures with tiny widths and batches, which a CPU runs in seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from vla_rl.config.schema import Config
from vla_rl.policies.openpi import published_model as openpi
from vla_rl.policies.openvla import published_model as openvla

DEPTH = 2
_WIDTH = 32


def shrink_batches(config: Config) -> Config:
    config = config.changed("rollout", batch_size=2)
    config = config.changed("learner", micro_batch=2)
    return config.changed("algo", group_size=2)


@contextmanager
def narrow_networks() -> Iterator[None]:
    """Make `published_model` build narrow networks. It takes no widths, since no user has a use for them."""
    published_config = openvla._published_config
    published_shapes = openpi._published_shapes

    def narrow_config(depths: tuple[int, int]) -> dict[str, Any]:
        config = published_config(depths)
        config["text_config"] |= {"hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH, "num_attention_heads": 2}
        for tower in config["timm_model_kwargs"]:
            tower.update(embed_dim=_WIDTH, num_heads=2)
        return config

    def narrow_shapes(gemma_depth: int, siglip_depth: int) -> dict[str, tuple[int, ...]]:
        shapes = published_shapes(gemma_depth, siglip_depth)
        return {name: (2 * _WIDTH, shape[1]) if ".mlp." in name else shape for name, shape in shapes.items()}

    widths = {"_SIGLIP_WIDTH": _WIDTH, "_VLM_WIDTH": _WIDTH, "_EXPERT_WIDTH": _WIDTH, "_NUM_HEADS": 2, "_HEAD_DIM": 16}
    with (
        mock.patch.object(openvla, "_published_config", narrow_config),
        mock.patch.multiple(openpi, _published_shapes=narrow_shapes, **widths),
    ):
        yield
