"""Giving a model a dataset's statistics, and a new head if it has none that fits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl.files import write_json
from vla_rl.model_files.shards import SHARD_FILES, open_shards
from vla_rl.model_files.tensor_files import SafetensorsFile, save_tensors
from vla_rl.model_files.weights import EXPLORATION_FILE, Weights
from vla_rl.policies.action_bins import demonstrated_range
from vla_rl.policies.family import Prepared, TrainingData
from vla_rl.policies.source import Source
from vla_rl.policies.vlm.backbones import PatchBackbone
from vla_rl.policies.vlm.loading import build_policy, choose_architecture, fill, stored_settings
from vla_rl.policies.vlm.model import build_model, read_model_config
from vla_rl.policies.vlm.options import VlmOptions
from vla_rl.policies.vlm.policy import HEAD, OWN_MODULES, VlmPolicy
from vla_rl.policies.vlm.settings import HEAD_FILE, SETTINGS_FILE, Statistics, VlmSettings
from vla_rl.policies.vlm.stored_layout import StoredLayout, write_converted
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec

_WHITENING_FRAMES = 128  # of each camera
_WHITENING_BATCH = 8


def missing_parts(source: Source, options: VlmOptions, robot: RobotSpec) -> tuple[str, ...]:
    settings = stored_settings(source)
    if settings is None or settings.architecture.conflicts(options):
        return (HEAD,)
    statistics = settings.statistics
    fits = (len(statistics.action_low), len(statistics.state_mean)) == (robot.action_size, robot.state_size)
    return () if fits else (HEAD,)


def new_view(source: Source, options: VlmOptions) -> View:
    """Check that the model can have a head with these options, and return what that would see."""
    config = read_model_config(source.config, str(source.folder))
    statistics = Statistics(state_mean=(), state_scale=(), action_low=(0,), action_high=(0,))
    settings = VlmSettings(architecture=choose_architecture(source, config, options), statistics=statistics)
    with torch.random.fork_rng(devices=[]):
        return build_policy(source, config, settings, options).view


def prepare(source: Source, options: VlmOptions, out: Path, data: TrainingData) -> Prepared:
    config = read_model_config(source.config, str(source.folder))
    architecture = choose_architecture(source, config, options)
    settings = VlmSettings(architecture=architecture, statistics=_statistics(data))
    write_json(out / SETTINGS_FILE, settings.model_dump(mode="json"))
    recorded = options.model_dump(mode="json", exclude_unset=True, exclude={"attention"})
    recorded |= {"family": options.family_name, "cameras": list(architecture.cameras)}
    if not missing_parts(source, options, data.robot):
        return Prepared(recorded)

    dropped_files = [EXPLORATION_FILE]
    if _needs_conversion(source, config):
        write_converted(config, source, out)
        dropped_files += [path.name for pattern in SHARD_FILES for path in source.folder.glob(pattern)]
        source = replace(source, weights=Weights(open_shards(out)))

    policy = build_policy(source, config, settings, options)
    _save_head(policy, out / HEAD_FILE)
    if isinstance(policy.backbone, PatchBackbone):
        weights = Weights([*source.weights.files, SafetensorsFile(out / HEAD_FILE)])
        in_full_precision = source.options.model_copy(update={"dtype": "float32", "quantization": None})
        fill(replace(source, weights=weights, options=in_full_precision, device=torch.device("cpu")), policy)
        _fit_whitening(policy.backbone.eval(), policy.view, data)
        _save_head(policy, out / HEAD_FILE)
    return Prepared(recorded, tuple(dropped_files))


def _statistics(data: TrainingData) -> Statistics:
    states = np.concatenate(data.states, dtype=np.float64)
    low, high = demonstrated_range(data.robot, np.concatenate(data.actions, dtype=np.float64))
    return Statistics(
        state_mean=states.mean(0).tolist(),
        state_scale=np.maximum(states.std(0), data.robot.min_state_scale).tolist(),
        action_low=low.tolist(),
        action_high=high.tolist(),
    )


def _needs_conversion(source: Source, config: Any) -> bool:
    if stored_settings(source):  # it was converted when it got its first head
        return False
    model = build_model(config, "eager", str(source.folder))
    return StoredLayout(model, source.weights.specs).needs_conversion


def _save_head(policy: VlmPolicy, path: Path) -> None:
    tensors = {name: tensor for name, tensor in policy.state_dict().items() if name.startswith(OWN_MODULES)}
    save_tensors(tensors, path)


@torch.no_grad()
def _fit_whitening(backbone: PatchBackbone, view: View, data: TrainingData) -> None:
    if data.sample_images is None:
        return
    images = torch.from_numpy(data.sample_images(view, _WHITENING_FRAMES))
    features = [backbone.patch_features(batch) for batch in images.split(_WHITENING_BATCH)]
    backbone.whitening.fit(torch.cat(features).flatten(0, -2))
