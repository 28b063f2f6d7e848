"""A scene that is too costly to build for each episode, so that episodes take turns on it."""

import weakref
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from vla_rl.sim.protocol import World

StateT = TypeVar("StateT")


class SharedScene(ABC, Generic[StateT]):
    """Holds one episode at a time, and keeps the states of the others for as long as their worlds exist."""

    def __init__(self) -> None:
        self._active_world: weakref.ref[World] | None = None
        self._saved_states: weakref.WeakKeyDictionary[World, StateT] = weakref.WeakKeyDictionary()

    @abstractmethod
    def get_state(self) -> StateT:
        """Return everything in the scene that belongs to the episode on it."""

    @abstractmethod
    def set_state(self, state: StateT) -> None: ...

    def switch_to(self, world: World) -> None:
        """Make this the episode that the scene holds. A new one still has to be reset."""
        previous_world = self._active_world() if self._active_world else None
        if previous_world is world:
            return

        if previous_world is not None:
            self._saved_states[previous_world] = self.get_state()
        if world in self._saved_states:
            self.set_state(self._saved_states[world])
        self._active_world = weakref.ref(world)
