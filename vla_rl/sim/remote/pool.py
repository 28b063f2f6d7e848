"""A pool of the robots that are connected. Each plays one episode at a time, and they may come and go."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from vla_rl.display import Terminal
from vla_rl.errors import UserError
from vla_rl.sim.pool.base import Command, EnvPool, PoolSettings, StepResult
from vla_rl.sim.protocol import Episode, Suite, View
from vla_rl.sim.remote.description import Description
from vla_rl.sim.remote.episode import RemoteEpisode
from vla_rl.sim.remote.listener import Link, shared_listener
from vla_rl.sim.remote.messages import Hello, Reply, read_message
from vla_rl.sim.remote.options import RemoteOptions

_MAX_ROBOTS = 256  # at work at once


class RemotePool(EnvPool):
    """Episodes queue in their slots until a robot is free, so one that joins finds work at once.

    An episode begins when a robot has been reset for it. Until then, it can pass to another robot. From then on, it
    ends in a fault if its robot is lost, and no action is ever sent twice.
    """

    def __init__(
        self, suite: Suite, view: View, settings: PoolSettings, description: Description, options: RemoteOptions
    ) -> None:
        super().__init__(suite, view, _MAX_ROBOTS)
        self._settings = settings
        self._description = description
        self._options = options
        self._listener = shared_listener(options)
        self._admitted: set[Link] = set()
        self._queue: deque[RemoteEpisode] = deque()
        self._running: dict[int, tuple[RemoteEpisode, Link]] = {}  # by slot
        self._unanswered: set[int] = set()  # the slots whose robots have been sent a request
        self._results: list[StepResult] = []

    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        for slot, command in commands:
            if isinstance(command, Episode):
                self._queue_episode(slot, command)
            else:
                self._send_chunk(slot, command)
        self._start_episodes()

    def ready(self, block: bool = True) -> list[StepResult]:
        if not block:
            self._poll()
        elif self._results or self._unanswered or self._queue:
            self._listener.wait_until(self._poll, self._options.connect_timeout_s, lambda: bool(self._unanswered))
        else:
            raise RuntimeError("Nothing was submitted, so nothing will be ready.")
        results = self._results
        self._results = []
        return results

    def close(self) -> None:
        """Idle robots stay connected for the next pool. The others learn that their episodes are over."""
        for _, link in self._running.values():
            link.hang_up()
        self._running.clear()

    def _queue_episode(self, slot: int, episode: Episode) -> None:
        if episode.settle_steps:
            raise UserError("A remote robot is sent no idle actions. Leave settle_steps at 0.")
        self._running.pop(slot, None)  # a vector environment may be reset at any time
        self._queue.append(RemoteEpisode(slot, episode, self._description, self.view, self._settings))

    def _send_chunk(self, slot: int, chunk: np.ndarray) -> None:
        episode, link = self._running[slot]
        if episode.is_aborted:  # while it was being reset
            self._add_result(episode.lost_result())
        else:
            link.ask(episode.step_request(chunk))
            self._unanswered.add(slot)

    def _poll(self) -> bool:
        """Read what has arrived, and put free robots to work. Return whether there are results."""
        for slot in sorted(self._unanswered):
            episode, link = self._running[slot]
            is_open = link.is_open  # read first, since a robot may reply and then leave
            if link.reply is not None:
                self._take_reply(episode, link, link.reply)
            elif not is_open:
                self._lose_robot(episode, link)
        self._start_episodes()
        return bool(self._results)

    def _take_reply(self, episode: RemoteEpisode, link: Link, message: bytes | str) -> None:
        try:
            result = episode.read(read_message(message, Reply))
        except UserError as error:
            link.turn_away(str(error))
            self._lose_robot(episode, link)
        else:
            self._add_result(result)

    def _lose_robot(self, episode: RemoteEpisode, link: Link) -> None:
        if episode.last_result is None:
            self._unanswered.remove(episode.slot)
            del self._running[episode.slot]
            self._queue.appendleft(episode)
        else:
            Terminal().say(f"{link.name} is gone. Its episode is not counted.")
            self._add_result(episode.lost_result())

    def _add_result(self, result: StepResult) -> None:
        self._unanswered.discard(result.slot)
        if result.ending:
            del self._running[result.slot]
        self._results.append(result)

    def _start_episodes(self) -> None:
        self._admit_robots()
        busy_links = {link for _, link in self._running.values()}
        for link in self._listener.links():
            if self._queue and link in self._admitted and link not in busy_links:
                episode = self._queue.popleft()
                self._running[episode.slot] = (episode, link)
                self._unanswered.add(episode.slot)
                link.ask(episode.reset_request())

    def _admit_robots(self) -> None:
        """Check each new robot against the suite's, and forget those that have left."""
        links = self._listener.links()
        self._admitted.intersection_update(links)
        for link in links:
            if link in self._admitted:
                continue
            try:
                self._check_hello(read_message(link.hello, Hello))
            except UserError as error:
                link.turn_away(str(error))
            else:
                self._admitted.add(link)

    def _check_hello(self, hello: Hello) -> None:
        self._description.check_same(Description.from_hello(hello, self._options))
        if self._settings.asks_expert and not hello.has_expert:
            raise UserError("It has no expert_action(), which is being recorded.")
