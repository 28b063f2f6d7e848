"""How far an episode got, by what its simulator says of the gripper and the goal."""

from typing import Any, Literal, NamedTuple

from vla_rl.sim.protocol import Manipulation, World

Failure = Literal["never_touched", "wrong_object", "never_grasped", "dropped", "still_holding", "partial_goal"]

# From the least progress to the most.
FAILURE_DESCRIPTIONS: dict[Failure, str] = {
    "never_touched": "Never touched the object",
    "wrong_object": "Took the wrong object",
    "never_grasped": "Touched it, but never grasped it",
    "dropped": "Grasped it, then dropped it",
    "still_holding": "Still held it at the end",
    "partial_goal": "Part of the goal held",
}


class EpisodeProgress(NamedTuple):
    """A field is None where the simulator cannot tell."""

    start_position: tuple[float, float] | None = None
    failure: Failure | None = None  # also None for a success

    def known_fields(self) -> dict[str, Any]:
        """Return what results and logs store."""
        fields: dict[str, Any] = {}
        if self.start_position:
            fields["start_position"] = [round(value, 5) for value in self.start_position]
        if self.failure:
            fields["failure"] = self.failure
        return fields


class ProgressTracker:
    """Make it once the world has settled, and call `update` after each step."""

    def __init__(self, world: World) -> None:
        self._world = world
        position = world.object_position()  # a user's simulator may give a live view of its arrays
        self._start_position = None if position is None else (float(position[0]), float(position[1]))
        self._first = world.manipulation()
        self._latest = self._first
        self._touched = False
        self._grasped = False
        self._took_other = False

    def update(self) -> None:
        if self._first is None:
            return
        latest = self._world.manipulation()
        if latest is None:
            return
        self._latest = latest
        self._touched |= latest.touches_target
        self._grasped |= latest.holds_target
        self._took_other |= latest.holds_other

    def summarize(self, failed: bool) -> EpisodeProgress:
        if not failed or self._first is None or self._latest is None:
            return EpisodeProgress(self._start_position)
        return EpisodeProgress(self._start_position, self._classify(self._first, self._latest))

    def _classify(self, first: Manipulation, last: Manipulation) -> Failure:
        if any(now and not before for before, now in zip(first.conditions, last.conditions, strict=True)):
            return "partial_goal"
        if last.holds_target:
            return "still_holding"
        if self._grasped:
            return "dropped"
        if self._took_other:
            return "wrong_object"
        return "never_grasped" if self._touched else "never_touched"
