"""Estimates a rank's memory for any batch sizes, and finds how little may be recomputed in the memory that there is."""

import math
from typing import NamedTuple

import psutil
import torch

from vla_rl.config import schema
from vla_rl.config.schema import Config
from vla_rl.learner.memory_trace import PROMPT_TOKENS, MemoryTracer
from vla_rl.learner.precision import plan_gathering
from vla_rl.policies.agent import Agent
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.profiling import GIB
from vla_rl.sim.protocol import Suite

CUDA_OVERHEAD = GIB  # an allowance for a process's CUDA context and its libraries' workspaces
_RECOMPUTED_SHARES = (0.0, 0.25, 0.5, 0.75)  # tried before recomputing every block
_USABLE_SHARE = 0.9  # of the memory; the rest is left for the allocator's spare blocks


class MemoryEstimate(NamedTuple):
    """Bytes of tensors on one device. The allocator's spare blocks and a reward model are not counted."""

    updating: int
    acting: int  # on a rank or, if there are any, on a rollout actor
    row: int  # one row of the buffer, in host memory


class MemoryModel:
    """Making one replaces the agent's weights, so the agent is of no other use after."""

    def __init__(self, agent: Agent, prompt_tokens: int = PROMPT_TOKENS) -> None:
        parameters = dict(agent.named_parameters())
        gathering = plan_gathering(agent, offload=False)
        self.weights = _parameter_bytes(agent)
        self.trainable = sum(parameter.nbytes for parameter in agent.trainable().values())
        self._buffers = sum(buffer.nbytes for buffer in agent.buffers())  # never sharded, nor offloaded
        self._blocks = [_parameter_bytes(block) for block in agent.blocks()]
        self._saved_by_rounding = sum(parameters[name].nbytes for name in gathering.rounded) / 2
        self.tracer = MemoryTracer(agent, prompt_tokens)

    def updating(self, learner: schema.Learner, recomputed_share: float) -> int:
        share_on_device = _share_on_device(learner)
        gradients = share_on_device * self.trainable
        training_peak = self.tracer.training_peak(learner.micro_batch, recomputed_share)
        if _is_sharded(learner):
            # FSDP gathers whatever is in no block, the running block and the next, and a buffer for exchanging each.
            training_peak += self.weights - sum(self._blocks) + 4 * max(self._blocks, default=0)
        optimizer_peak = share_on_device * self.trainable  # Adam's step makes one copy
        return math.ceil(self._resident(learner) + gradients + max(training_peak, optimizer_peak))

    def acting(self, learner: schema.Learner, rollout: schema.Rollout) -> int:
        weights: float
        if rollout.actors:
            weights = self.weights + self._buffers
        elif _is_sharded(learner):  # a rank acts with a gathered copy
            weights = self._resident(learner) + self.weights - (0 if learner.offload else self._saved_by_rounding)
        else:
            weights = self._resident(learner)
        return math.ceil(weights + self.tracer.acting_peak(rollout.batch_size))

    def recomputed_share(self, learner: schema.Learner, memory: float = 0, reserved: float = 0) -> float:
        """Resolve `learner.activation_checkpointing` for a device with `memory` bytes, of which some are `reserved`."""
        if learner.activation_checkpointing != "auto":
            return float(learner.activation_checkpointing)
        room = _USABLE_SHARE * memory - reserved
        if self._resident(learner) > room:
            return 1.0
        return next((share for share in _RECOMPUTED_SHARES if self.updating(learner, share) <= room), 1.0)

    def _resident(self, learner: schema.Learner) -> float:
        """Return the bytes of the weights and of Adam's two moments."""
        return _share_on_device(learner) * (self.weights + 2 * self.trainable) + self._buffers


def estimate_memory(agent: Agent, config: Config, prompt_tokens: int = PROMPT_TOKENS) -> MemoryEstimate:
    """Estimate a recipe on this machine. This replaces the agent's weights, so the agent is of no other use after."""
    model = MemoryModel(agent, prompt_tokens)
    device = choose_device(config.run.device)
    share = model.recomputed_share(config.learner, device_memory(config, device))
    updating = model.updating(config.learner, share)
    return MemoryEstimate(updating, model.acting(config.learner, config.rollout), model.tracer.row_bytes)


def device_memory(config: Config, device: torch.device) -> float:
    """Return the bytes of a GPU, or else a rank's share of the host's. `run.gpu_memory_gib` can only lower them."""
    memory: float
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total / config.learner.ranks
    return min(memory, GIB * (config.run.gpu_memory_gib or math.inf))


def open_scenes(config: Config, suite: Suite, task_count: int) -> int:
    """Return the most scenes that one collector's simulators have open at once. Each is one task in one worker."""
    env = config.env
    return env.workers * min(task_count, suite.tasks_per_worker or env.episodes_per_worker)


def scenes_gpu_bytes(config: Config, suite: Suite, task_count: int) -> float:
    """Return what one collector's simulators take on its GPU."""
    if not suite.uses_opengl or config.cluster.simulators != "beside":
        return 0
    return open_scenes(config, suite, task_count) * suite.scene_gpu_gib * GIB


def reserved_while_updating(config: Config, scenes_bytes: float) -> float:
    """Return what a rank's GPU holds besides tensors. Scenes stay open during an update, unless actors have them."""
    return CUDA_OVERHEAD + (0 if config.rollout.actors else scenes_bytes)


def _is_sharded(learner: schema.Learner) -> bool:
    return learner.ranks > 1 or learner.offload


def _share_on_device(learner: schema.Learner) -> float:
    return 0 if learner.offload else learner.replicas / learner.ranks


def _parameter_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
