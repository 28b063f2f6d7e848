"""The check that a run fits in memory: here, or on the card that `run.gpu_memory_gib` describes. It is an estimate."""

import psutil
import torch

from vla_rl.config.schema import Config
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.disk_space import estimate_save_size
from vla_rl.doctor.host_memory import host_memory
from vla_rl.doctor.memory_plan import Need, Planner
from vla_rl.doctor.published import published_agent
from vla_rl.doctor.units import format_bytes
from vla_rl.errors import UserError
from vla_rl.learner.memory_estimate import MemoryEstimate, MemoryModel, device_memory, scenes_gpu_bytes
from vla_rl.learner.memory_trace import PROMPT_TOKENS
from vla_rl.policies.registry import published_families
from vla_rl.runtime.profiling import GIB


def check_memory(context: CheckContext) -> str:
    config = context.config
    on_gpu = config.run.device != "cpu" and torch.cuda.is_available()
    memory = device_memory(config, torch.device("cuda" if on_gpu else "cpu"))
    planner = _make_planner(context, memory, on_gpu)
    need = planner.need(config)
    _record(context, planner, need)
    host = _host_memory(context, config, planner.model)
    finding = "\n".join([_describe_need(context, planner, need), *_describe_host(host, config)])

    # A recipe without its checkpoint, or with a cluster, is meant for another machine than this one.
    if context.spec is None or config.cluster.address:
        return finding
    if need.peak > memory:
        raise UserError(f"It needs {finding}\nA rank has {format_bytes(memory)}. {_advise(planner, config, need)}")

    host_need = sum(host.values()) + (0 if on_gpu else config.learner.ranks * need.peak)
    host_total = psutil.virtual_memory().total
    if host_need > host_total:
        raise UserError(
            f"It needs {finding}\nThis machine has {format_bytes(host_total)}, for up to {format_bytes(host_need)}. "
            "Lower env.workers, learner.reuse_gib or rollout.spill_gib."
        )
    return finding


def plan_memory(context: CheckContext) -> str:
    """Find settings that fit the card. The later checks see those in place of the recipe's."""
    config = context.config
    assert config.run.gpu_memory_gib
    card = f"{config.run.gpu_memory_gib:g} GiB"
    planner = _make_planner(context, config.run.gpu_memory_gib * GIB, on_gpu=True)
    fitted = planner.fit(config)
    if fitted is None:
        raise UserError(f"Nothing fits in {card}. {_explain_no_fit(planner, config)}")

    need = planner.need(fitted)
    context.config = fitted
    _record(context, planner, need)
    verdict = f"The recipe fits in {card} as it is" if fitted is config else f"To fit in {card}, set"
    host = _host_memory(context, fitted, planner.model)
    lines = [_describe_need(context, planner, need), f"{verdict}: {_batch_keys(fitted)}", *_describe_host(host, fitted)]
    return "\n".join(lines)


def _make_planner(context: CheckContext, memory: float, on_gpu: bool) -> Planner:
    """Measure the checkpoint's agent or, without a checkpoint, one of its family's published size."""
    config = context.config
    if context.spec:
        agent = context.spec.build_agent()
        prompt_tokens = agent.policy.prompts(context.spec.instructions).shape[1]
    elif config.policy.family in published_families():
        agent = published_agent(config)
        prompt_tokens = PROMPT_TOKENS
    else:
        raise UserError("It cannot be estimated until the checkpoint is right, or policy.family names a published one.")
    context.chunk_size = agent.policy.chunk
    context.save_size = estimate_save_size(agent)

    scenes_bytes = scenes_gpu_bytes(config, context.suite, len(context.tasks)) if context.tasks else 0
    return Planner(MemoryModel(agent, prompt_tokens), memory, scenes_bytes if on_gpu else None)


def _record(context: CheckContext, planner: Planner, need: Need) -> None:
    context.memory = MemoryEstimate(round(need.updating), round(need.acting), planner.model.tracer.row_bytes)


def _host_memory(context: CheckContext, config: Config, model: MemoryModel) -> dict[str, float]:
    return host_memory(config, context.suite, context.tasks, model, context.chunk_size) if context.tasks else {}


def _describe_need(context: CheckContext, planner: Planner, need: Need) -> str:
    text = f"about {format_bytes(need.updating)} a rank to update, and {format_bytes(need.acting)} to act"
    if context.spec is None:
        text += f", for {context.config.policy.family} at its published size"
    details = []
    if planner.scenes_bytes:
        details.append(f"the simulators' scenes take {format_bytes(planner.scenes_bytes)} of the GPU")
    if context.config.learner.activation_checkpointing == "auto":
        details.append(f"{need.recomputed_share:.0%} of the blocks are recomputed")
    return "\n".join([text, "; ".join(details)]) if details else text


def _describe_host(host: dict[str, float], config: Config) -> list[str]:
    if not host:  # the suite could not be loaded
        return []
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in host.items() if size)
    where = " over all nodes" if config.cluster.address else ""
    return [f"host memory{where}: up to {format_bytes(sum(host.values()))} ({parts})"]


def _batch_keys(config: Config) -> str:
    learner = config.learner
    keys = {
        "learner.micro_batch": learner.micro_batch,
        "rollout.batch_size": config.rollout.batch_size,
        "learner.offload": learner.offload,
        "learner.activation_checkpointing": learner.activation_checkpointing,
    }
    return " ".join(f"{key}={str(value).lower()}" for key, value in keys.items())


def _advise(planner: Planner, config: Config, need: Need) -> str:
    too_large = "learner.micro_batch" if need.updating > planner.memory else "rollout.batch_size"
    fitted = planner.fit(config)
    if fitted is None:
        return f"Nothing fits. {_explain_no_fit(planner, config)}"
    return f"Lower {too_large}. These fit: {_batch_keys(fitted)}"


def _explain_no_fit(planner: Planner, config: Config) -> str:
    remedies = []
    if config.policy.dtype == "float32":
        remedies.append("policy.dtype=bfloat16")
    if "full" in config.tune.model_dump().values():
        remedies.append("lora in place of full for the tune.* keys")
    if config.policy.quantization != "nf4":
        remedies.append("policy.quantization=nf4")
    if planner.scenes_bytes and config.env.workers > 1:
        remedies.append("fewer env.workers")
    remedies.append("a larger card")
    least = format_bytes(planner.least(config))
    return f"With batches of one row, and offloaded or not, it needs {least}. Try {', or '.join(remedies)}."
