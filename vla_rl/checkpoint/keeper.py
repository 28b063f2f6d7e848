"""What a rank does about storage: resume when it starts; after each iteration record it, and save and copy when due."""

import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import amend_metrics, append_metrics, rewind_metrics, upload
from vla_rl.checkpoint.saves import Saves
from vla_rl.display import Display
from vla_rl.learner.update import Learner
from vla_rl.meter import Meter
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.rollouts import Plan


class Keeper:
    def __init__(
        self, run: Path, plan: Plan, learner: Learner, buffer: ReplayBuffer, ranks: Ranks, display: Display
    ) -> None:
        self._run, self._config, self._ranks, self._display = run, plan.config, ranks, display
        tasks, settings = tuple(plan.suite.tasks[task].name for task in plan.tasks), plan.config.run
        exporter = Exporter(plan.base, learner.agent.policy, plan.config, plan.suite.name, tasks)
        others = {owner: optimizer for owner, optimizer in learner.optimizers.items() if owner != "policy"}
        self._saves = Saves(
            run, settings.keep_saves, exporter, learner.optimizer, buffer, ranks, settings.keep_best, others
        )
        self._remote: Remote | None = None
        self._rates: list[float] = []  # of success, since the last save

    def resume(self) -> int:
        """Returns the number of iterations that are done."""
        if done := self._saves.resume():
            self._display.say(f"Resuming after iteration {done}")
        if self._ranks.first:
            rewind_metrics(self._run, done)
        return done

    def record(self, line: dict[str, Any], meter: Meter, stopping: bool = False) -> dict[str, Any]:
        """Returns the line as it was stored: with what the iteration and its save have cost."""
        iteration, settings = line["iteration"], self._config.run
        line = line | meter.read() | {"save_seconds": 0.0}
        self._rates.append(line["success_rate"])
        if self._ranks.first:
            append_metrics(self._run, line)
        if iteration % settings.save_every == 0 or iteration == settings.iterations or stopping:
            with meter("save"):
                self._save(iteration)
            line |= meter.read()
            if self._ranks.first:
                amend_metrics(self._run, line)
        return line

    def _save(self, iteration: int) -> None:
        settings = self._config.run
        lost, self._rates = self._saves.save(iteration, fmean(self._rates)), []
        if lost > 0.01:
            self._display.say(
                f"Saved. Rounding cost the merged model {lost:.0%} of the change; the adapter has it all."
            )
        if settings.remote and self._ranks.first:
            try:
                # Half, so that it gives up before the ranks that wait for it do.
                self._remote = self._remote or Remote(settings.remote, self._config.faults.timeout_s / 2)
                upload(self._run, self._remote)
            except OSError as error:
                self._remote = None  # the copy may or may not have arrived
                warnings.warn(f"{error}\nThe save is on the local disk. Trying again at the next.", stacklevel=1)
