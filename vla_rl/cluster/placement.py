"""Reserving room on a Ray cluster for ranks, rollout actors and simulators, or saying what is missing."""

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vla_rl.cluster.settings import ClusterSettings
from vla_rl.errors import UserError

Bundle = dict[str, float]


def _nodes() -> dict[str, Bundle]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def has_gpus() -> bool:
    return any(node.get("GPU") for node in _nodes().values())


def _words(bundle: Bundle) -> str:
    return " and ".join(f"{bundle[kind]:g} {kind}" for kind in ("GPU", "CPU") if bundle.get(kind)) or "nothing"


class Placement:
    """A *member* is a rank or a rollout actor. Each takes a core, and one more for each simulator beside it."""

    def __init__(self, settings: ClusterSettings, gpu: bool) -> None:
        self._settings, self._apart = settings, settings.cluster.simulators == "cpu_nodes"
        self._members = settings.ranks + settings.actors
        # Ranks evaluate and actors collect, but never at the same time, so they take turns at the simulators' cores.
        self._simulators = self._apart * settings.workers * max(settings.ranks, settings.actors)
        self._bundle: Bundle = {"CPU": 1 if self._apart else 1 + settings.workers} | ({"GPU": 1} if gpu else {})
        self._groups: list[PlacementGroup] = []

    def check(self) -> None:
        """Refuse what would not fit even on an idle cluster. Ray would wait for it without end."""
        nodes = list(_nodes().values())
        present = f"The cluster's nodes have: {'; '.join(map(_words, nodes))}."
        room = sum(int(min(node.get(kind, 0) // need for kind, need in self._bundle.items())) for node in nodes)
        if room < self._members:
            raise UserError(
                f"The run needs {_words(self._bundle)} on one node for each of its {self._members} ranks and actors, "
                f"and there is room for {room}. {present} Lower learner.ranks, rollout.actors or env.workers."
            )
        cores = sum(node.get("CPU", 0) for node in nodes if not node.get("GPU"))
        cores = min(cores, sum(node.get("CPU", 0) for node in nodes) - self._members)
        if cores < self._simulators:
            raise UserError(
                f"The simulators need {self._simulators} CPU on nodes without a GPU, and there are {cores:g}. "
                f"{present} Lower env.workers, or set cluster.simulators=beside."
            )

    def reserve(self) -> None:
        if self._simulators:  # first, since they are the choosier
            with_gpus = ",".join(name for name, node in _nodes().items() if node.get("GPU"))
            where = [{"ray.io/node-id": f"!in({with_gpus})"} if with_gpus else {}] * self._simulators
            self._reserve([{"CPU": 1}] * self._simulators, "PACK", bundle_label_selector=where)
        self._reserve([self._bundle] * self._members, self._settings.cluster.strategy.upper())

    def _reserve(self, bundles: list[Bundle], strategy: str, **options: Any) -> None:
        self._groups.append(placement_group(bundles, strategy, **options))
        if not self._groups[-1].wait(timeout := self._settings.cluster.placement_timeout_s):
            self.release()
            self.check()
            raise UserError(
                f"{len(bundles)} times {_words(bundles[0])} did not come free in {timeout:g} s. The cluster has "
                f"{_words(ray.available_resources())} free. Wait, or raise cluster.placement_timeout_s."
            )

    def members(self) -> list[dict[str, Any]]:
        """Actor options, node by node: ranks that split layers are neighbours, and should share a node."""
        group = self._groups[-1]
        nodes = placement_group_table(group)["bundles_to_node_id"]
        resources = {"num_cpus": self._bundle["CPU"], "num_gpus": self._bundle.get("GPU", 0)}
        return [resources | _within(group, index) for index in sorted(nodes, key=nodes.get)]

    def simulators(self, member: int) -> list[dict[str, Any]]:
        """Actor options for the simulators of a rank, or of an actor, with this number. Empty: they are beside it."""
        workers = self._apart * self._settings.workers
        return [{"num_cpus": 1} | _within(self._groups[0], member * workers + index) for index in range(workers)]

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def _within(group: PlacementGroup, index: int) -> dict[str, Any]:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}
