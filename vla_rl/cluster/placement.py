"""Reserves room on a Ray cluster for ranks, rollout actors and simulators, or says what is missing."""

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vla_rl.cluster.settings import ClusterSettings
from vla_rl.errors import UserError

Resources = dict[str, float]  # amounts by Ray's names, such as "CPU" and "GPU"


class Placement:
    """Each rank and each rollout actor gets a bundle: a core, its GPU, and a core for each simulator beside it.

    With `cluster.simulators=cpu_nodes` the simulators are remote instead, and have a placement group of their own.
    """

    def __init__(self, settings: ClusterSettings, use_gpus: bool) -> None:
        self._settings = settings
        self._num_actors = settings.ranks + settings.actors  # in Ray's sense, in which a rank is an actor too
        self._remote_workers = settings.workers if settings.cluster.simulators == "cpu_nodes" else 0  # of each actor
        # Ranks evaluate and rollout actors collect, but never at the same time, so they share the simulators' cores.
        self._simulator_cpus = self._remote_workers * max(settings.ranks, settings.actors)

        local_workers = settings.workers - self._remote_workers
        self._bundle: Resources = {"CPU": 1 + local_workers}
        if use_gpus:
            self._bundle["GPU"] = 1
        self._groups: dict[str, PlacementGroup] = {}  # "actors", and "simulators" if they are remote

    def check(self) -> None:
        """Refuse what would not fit even on an idle cluster. Ray would wait for it without end."""
        nodes = list(_live_nodes().values())
        inventory = f"The cluster's nodes have: {'; '.join(map(_describe, nodes))}."

        capacity = sum(_bundles_that_fit(self._bundle, node) for node in nodes)
        if capacity < self._num_actors:
            raise UserError(
                f"The run needs {_describe(self._bundle)} on one node for each of its {self._num_actors} ranks and "
                f"actors, and there is room for {capacity}. {inventory} "
                "Lower learner.ranks, rollout.actors or env.workers."
            )

        total_cpus = sum(node.get("CPU", 0) for node in nodes)
        cpus_without_gpu = sum(node.get("CPU", 0) for node in nodes if not node.get("GPU"))
        spare_cpus = min(cpus_without_gpu, total_cpus - self._num_actors)
        if spare_cpus < self._simulator_cpus:
            raise UserError(
                f"The simulators need {self._simulator_cpus} CPU on nodes without a GPU, and there are {spare_cpus:g}. "
                f"{inventory} Lower env.workers, or set cluster.simulators=beside."
            )

    def count_runs_that_fit(self) -> int:
        """Return how many such runs an idle cluster has room for at once."""
        nodes = list(_live_nodes().values())
        by_bundles = sum(_bundles_that_fit(self._bundle, node) for node in nodes) // self._num_actors
        if not self._simulator_cpus:
            return by_bundles
        total_cpus = sum(node.get("CPU", 0) for node in nodes)
        cpus_without_gpu = sum(node.get("CPU", 0) for node in nodes if not node.get("GPU"))
        by_cores = total_cpus // (self._simulator_cpus + self._num_actors)
        return int(min(by_bundles, by_cores, cpus_without_gpu // self._simulator_cpus))

    def reserve(self) -> None:
        if self._simulator_cpus:  # these go first, because fewer nodes suit them
            bundles: list[Resources] = [{"CPU": 1}] * self._simulator_cpus
            selectors = [_select_nodes_without_gpus()] * self._simulator_cpus
            self._reserve_group("simulators", bundles, "PACK", bundle_label_selector=selectors)
        self._reserve_group("actors", [self._bundle] * self._num_actors, self._settings.cluster.strategy.upper())

    def _reserve_group(self, name: str, bundles: list[Resources], strategy: str, **options: Any) -> None:
        timeout_s = self._settings.cluster.placement_timeout_s
        self._groups[name] = placement_group(bundles, strategy, **options)
        if self._groups[name].wait(timeout_s):
            return
        self.release()
        self.check()  # the cluster may have lost a node meanwhile
        raise UserError(
            f"{len(bundles)} times {_describe(bundles[0])} did not come free in {timeout_s:g} s. The cluster has "
            f"{_describe(ray.available_resources())} free. Wait, or raise cluster.placement_timeout_s."
        )

    def actor_options(self) -> list[dict[str, Any]]:
        """Return Ray's options for each rank and rollout actor.

        They are sorted by node, because tensor-parallel ranks are neighbours and should share one.
        """
        group = self._groups["actors"]
        node_of_bundle = placement_group_table(group)["bundles_to_node_id"]
        return [_bundle_options(group, index, self._bundle) for index in sorted(node_of_bundle, key=node_of_bundle.get)]

    def simulator_options(self, owner: int) -> list[dict[str, Any]]:
        """Return Ray's options for each remote simulator of the rank, or rollout actor, with the index `owner`."""
        first = owner * self._remote_workers
        indices = range(first, first + self._remote_workers)
        return [_bundle_options(self._groups["simulators"], index, {"CPU": 1}) for index in indices]

    def rendering_options(self) -> list[dict[str, Any]]:
        """Return Ray's options for the places where simulators run. Of remote ones, one on each node is enough."""
        if not self._simulator_cpus:
            return self.actor_options()
        group = self._groups["simulators"]
        node_of_bundle = placement_group_table(group)["bundles_to_node_id"]
        bundle_of_node = {node: index for index, node in node_of_bundle.items()}
        return [_bundle_options(group, index, {"CPU": 1}) for index in bundle_of_node.values()]

    def release(self) -> None:
        while self._groups:
            _, group = self._groups.popitem()
            remove_placement_group(group)


def cluster_has_gpus() -> bool:
    return any(node.get("GPU") for node in _live_nodes().values())


def _live_nodes() -> dict[str, Resources]:
    """Return each node's total resources, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _select_nodes_without_gpus() -> dict[str, str]:
    """Return a label selector for a bundle."""
    gpu_nodes = [node_id for node_id, resources in _live_nodes().items() if resources.get("GPU")]
    if not gpu_nodes:
        return {}
    return {"ray.io/node-id": f"!in({','.join(gpu_nodes)})"}


def _bundles_that_fit(bundle: Resources, node: Resources) -> int:
    return int(min(node.get(kind, 0) // amount for kind, amount in bundle.items()))


def _bundle_options(group: PlacementGroup, index: int, bundle: Resources) -> dict[str, Any]:
    """Return the options of an actor that fills one bundle of a placement group."""
    return {
        "num_cpus": bundle["CPU"],
        "num_gpus": bundle.get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
    }


def _describe(resources: Resources) -> str:
    amounts = [f"{resources[kind]:g} {kind}" for kind in ("GPU", "CPU") if resources.get(kind)]
    return " and ".join(amounts) or "nothing"
