"""One recipe's short iteration through the real `Trainer`, run three times: to warm up, to time and to count."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from benchmarks.gpu_check import toy as toy_size
from benchmarks.gpu_check.flops import FlopCounter
from benchmarks.gpu_check.recipes import Size, load_on_one_device, short_size, shorten, whole_size
from benchmarks.gpu_check.record import Failed, Record, Skipped
from benchmarks.synthetic import PROMPT_TOKENS, SyntheticRunSpec, shallow_policy
from vla_rl.cluster.launch import Cluster
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.display import Display, Silent
from vla_rl.doctor.published import published_agent
from vla_rl.learner.algorithm import UpdateResult
from vla_rl.learner.memory_estimate import MemoryModel, device_memory
from vla_rl.learner.sharded_tensors import local_tensor
from vla_rl.rollout.collector import no_progress
from vla_rl.rollout.rollouts import Rollouts
from vla_rl.runtime.profiling import GIB
from vla_rl.runtime.ranks import Ranks
from vla_rl.trainer import Trainer

PeakTflops = dict[str, float | None]  # by the figure's source
Phase = Callable[[str], AbstractContextManager[Any]]  # wraps the phase of that name


def measure(record: Record, recipe: str, toy: bool, peak_tflops: PeakTflops) -> None:
    record.update(stage="estimating memory")
    config = load_on_one_device(recipe, "cpu" if toy else "cuda")
    if toy:
        config = toy_size.shrink_batches(config)
    depth = toy_size.DEPTH if toy else None

    with toy_size.narrow_networks() if toy else nullcontext(), _recorded_warnings(record):
        config, estimates = _estimate_gib(config, depth)
        record.update(memory_gib={phase: {"estimate": gib} for phase, gib in estimates.items()})
        if not toy:
            require_room(max(estimates.values()), torch.cuda.mem_get_info()[1] / GIB)

        size = short_size(config)
        whole = whole_size(config, shallow_policy(config).chunk)
        record.update(size=_describe_sizes(config, size, whole))
        # As large a share of the rows as in the whole iteration must compute their frozen prefix again.
        config = config.changed("learner", reuse_gib=config.learner.reuse_gib * size.rows / whole.rows)
        spec = SyntheticRunSpec.of(shorten(config, size), size.chunks, depth)
        job = _Measurement(record, spec, estimates, whole.rows / size.rows, peak_tflops)
        with Cluster(ClusterSettings.from_config(spec.config)) as cluster:  # offloading needs its process group
            cluster.run(job.run, Silent())


def require_room(needed_gib: float, card_gib: float) -> None:
    if needed_gib > card_gib:
        raise Skipped(f"It needs an estimated {needed_gib:.1f} GiB, and the GPU has {card_gib:.1f} GiB.")


class _Measurement:
    def __init__(
        self, record: Record, spec: SyntheticRunSpec, estimates: dict[str, float], scale: float, peak_tflops: PeakTflops
    ) -> None:
        """`scale` is how many times more rows the recipe's own iteration has."""
        self._record = record
        self._spec = spec
        self._estimates = estimates
        self._scale = scale
        self._peak_tflops = {source: tflops for source, tflops in peak_tflops.items() if tflops}

    def run(self, ranks: Ranks, display: Display) -> None:
        """Counting comes last, so that it disturbs no time or peak, and a deadline costs only the count."""
        self._record.update(stage="building the networks")
        started = time.perf_counter()
        trainer = Trainer(self._spec, self._record.scratch_dir, ranks)
        self._record.update(build_seconds=time.perf_counter() - started)

        with trainer.open_rollouts() as rollouts:
            self._warm_up(trainer, rollouts)
            seconds = self._time(trainer, rollouts)
            micro_batch = trainer.algorithm.runner.micro_batch
            self._count(trainer, rollouts, seconds)
        wanted = self._spec.config.learner.micro_batch
        if micro_batch < wanted:
            raise Failed(f"It ran out of memory with learner.micro_batch={wanted}, and went on with {micro_batch}.")

    def _warm_up(self, trainer: Trainer, rollouts: Rollouts) -> None:
        """Load the kernels, and allocate the optimizer's state."""
        self._record.update(stage="warming up")
        run_iteration(trainer, rollouts, 1, trainer.profiler.phase)
        self._record.update(warm_up_seconds=_with_suffix(trainer.profiler.pop_metrics(), "_seconds"))

    def _time(self, trainer: Trainer, rollouts: Rollouts) -> dict[str, float]:
        self._record.update(stage="timing")
        reserved: dict[str, float] = {}

        @contextmanager
        def phase(name: str) -> Iterator[None]:
            with trainer.profiler.phase(name):  # it resets both peaks, and waits for the GPU at the end
                yield
            if self._spec.config.run.device == "cuda":
                reserved[name] = torch.cuda.max_memory_reserved() / GIB

        checksums = _policy_checksums(trainer)
        update = run_iteration(trainer, rollouts, 2, phase)
        profile = trainer.profiler.pop_metrics()
        seconds = _with_suffix(profile, "_seconds")
        memory = {
            name: {"estimate": estimate, "allocated": profile[f"{name}_gib"], "reserved": reserved.get(name)}
            for name, estimate in self._estimates.items()
        }
        whole_seconds = {name: self._scale * seconds[name] for name in ("collect", "update")}
        self._record.update(
            seconds=seconds,
            estimated_whole_iteration_seconds=whole_seconds | {"total": sum(whole_seconds.values())},
            memory_gib=memory,
            update_metrics={name: float(value) for name, value in update.metrics.items()},
        )
        if not update.learned or _policy_checksums(trainer) == checksums:
            raise Failed("The update did not train the policy. See update_metrics.")
        return seconds

    def _count(self, trainer: Trainer, rollouts: Rollouts, seconds: dict[str, float]) -> None:
        self._record.update(stage="counting FLOPs")
        counters = {name: FlopCounter() for name in ("sync", "collect", "update")}
        run_iteration(trainer, rollouts, 3, counters.__getitem__)
        flops = {}
        for name in ("collect", "update"):
            tflop = counters[name].get_total_flops() / 1e12
            speed = tflop / seconds[name]
            flops[name] = {
                "tflop": tflop,
                "tflop_per_second": speed,
                "share_of_peak": {source: speed / peak for source, peak in self._peak_tflops.items()},
                "tflop_by_operation": {key: count / 1e12 for key, count in counters[name].by_operation().items()},
            }
        self._record.update(flops=flops)


def run_iteration(trainer: Trainer, rollouts: Rollouts, iteration: int, phase: Phase) -> UpdateResult:
    """Do what `train_loop` does up to logging. Every group has mixed outcomes, so none is refilled."""
    with phase("sync"):
        rollouts.sync_weights(version=iteration - 1)
    with phase("collect"):
        experience = trainer.new_experience(iteration)
        episodes = trainer.schedule.episodes(iteration)
        experience.start_round(len(episodes))
        trajectories = rollouts.collect(episodes, experience.storage, no_progress)
        experience.add(trajectories, trainer.reward_manager.score(trajectories, experience.storage))
        usage = rollouts.finish_iteration()
    trainer.profiler.record(usage.seconds, {})
    with phase("update"):
        return trainer.algorithm.update(experience, trainer.buffer, no_progress)


def _estimate_gib(config: Config, depth: int | None) -> tuple[Config, dict[str, float]]:
    """Return the config with `auto` resolved, which saves tracing twice, and the doctor's estimate for each phase."""
    model = MemoryModel(published_agent(config, (depth, depth) if depth else None), PROMPT_TOKENS)
    memory = device_memory(config, torch.device(config.run.device))
    share = model.recomputed_share(config.learner, memory)
    estimates = {
        "collect": model.acting(config.learner, config.rollout) / GIB,
        "update": model.updating(config.learner, share) / GIB,
    }
    return config.changed("learner", activation_checkpointing=share), estimates


def _describe_sizes(config: Config, size: Size, whole: Size) -> dict[str, Any]:
    return {
        "batch_size": config.rollout.batch_size,
        "micro_batch": config.learner.micro_batch,
        "recomputed_share": config.learner.activation_checkpointing,
        "epochs": config.learner.epochs,
        "prompt_tokens": PROMPT_TOKENS,
        "measured": size._asdict() | {"rows": size.rows},
        "whole": whole._asdict() | {"rows": whole.rows},
        "share_of_rows": size.rows / whole.rows,
    }


def _policy_checksums(trainer: Trainer) -> list[float]:
    """Return the sum of each of the policy's trainable tensors. A value head is not among them."""
    trainable = [parameter.detach() for parameter in trainer.policy.parameters() if parameter.requires_grad]
    return [local_tensor(tensor).sum().item() for tensor in trainable]


def _with_suffix(metrics: dict[str, float], suffix: str) -> dict[str, float]:
    return {name.removesuffix(suffix): value for name, value in metrics.items() if name.endswith(suffix)}


@contextmanager
def _recorded_warnings(record: Record) -> Iterator[None]:
    messages: list[str] = []

    def show(message: Warning | str, *details: object) -> None:
        if str(message) not in messages:
            messages.append(str(message))
            record.update(warnings=messages)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
