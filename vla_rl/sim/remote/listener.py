"""The port that robots connect to. A thread keeps their connections open while this process trains."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from websockets.asyncio.server import Server, ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from vla_rl.display import Terminal
from vla_rl.errors import UserError
from vla_rl.network.admission import API_KEY_VARIABLE, Endpoint
from vla_rl.network.messages import pack
from vla_rl.sim.remote.client import PROTOCOL
from vla_rl.sim.remote.options import RemoteOptions

_HELLO_TIMEOUT_S = 60
_UNREACHABLE_MS = 30_000  # how long a robot's machine may leave data unacknowledged


class Link:
    """One robot's connection. It answers each request once, and says nothing unasked."""

    def __init__(self, connection: ServerConnection, hello: bytes | str) -> None:
        host, port, *_ = connection.remote_address or ("unknown", 0)
        self.name = f"The robot at {host}:{port}"
        self.hello = hello
        self.reply: bytes | str | None = None  # to the latest request
        self.is_asked = False  # whether that reply has yet to come
        self.is_open = True
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    def ask(self, request: dict[str, Any]) -> None:
        self.reply = None
        self.is_asked = True
        asyncio.run_coroutine_threadsafe(self._send(pack(request)), self._loop)

    def hang_up(self) -> None:
        """Close the connection. The client gives up its episode, and connects again."""
        self.is_open = False
        asyncio.run_coroutine_threadsafe(self._connection.close(), self._loop)

    def turn_away(self, cause: str) -> None:
        """Tell the client and the user why, and close the connection. The client does not come back."""
        self.is_open = False
        Terminal().say(f"{self.name} was turned away. {cause}")
        asyncio.run_coroutine_threadsafe(self._send_and_close(cause), self._loop)

    async def _send(self, message: bytes | str) -> None:
        with suppress(ConnectionClosed):  # the listener notices it
            await self._connection.send(message)

    async def _send_and_close(self, cause: str) -> None:
        await self._send(cause)
        await self._connection.close(CloseCode.POLICY_VIOLATION, "See the last message.")


class Listener:
    """Admits robots, and takes their replies. It reads none of their messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._links: list[Link] = []
        self._changed = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="robots", daemon=True)
        self._thread.start()
        try:
            self._server = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        except UserError:
            self._stop_thread()
            raise
        self.url = endpoint.url(self._server)

    def links(self) -> list[Link]:
        """Return the robots that are connected, the earliest first."""
        return [link for link in self._links.copy() if link.is_open]

    def wait_until(
        self,
        is_done: Callable[[], bool],
        connect_timeout_s: float | None,
        has_robot: Callable[[], bool] = lambda: False,
    ) -> None:
        """Call `is_done` whenever a robot comes, goes or replies. While `has_robot` at work, that may take any time."""
        alone_since = None
        while True:
            self._changed.clear()
            if is_done():
                return
            if has_robot():
                alone_since = None
                self._changed.wait()
                continue

            if alone_since is None:
                alone_since = time.monotonic()
                Terminal().say(f"Waiting for a robot to connect to {self.url}")
            seconds_left = None if connect_timeout_s is None else alone_since + connect_timeout_s - time.monotonic()
            if not self._changed.wait(seconds_left):
                raise UserError(
                    f"No robot connected to {self.url} in {connect_timeout_s:g} s (env.connect_timeout_s). "
                    "Start the client on the robot's computer."
                )

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close_server(), self._loop).result()
        self._stop_thread()

    def _stop_thread(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self) -> Server:
        """Pings have no deadline, since a robot's driver may hold Python's lock for the whole of a reset.

        They still find a machine that is gone: its kernel no longer acknowledges them.
        """
        return await self.endpoint.listen(self._handle_robot, "Set env.host or env.port.", ping_timeout_s=None)

    async def _close_server(self) -> None:
        self._server.close()
        await self._server.wait_closed()

    async def _handle_robot(self, connection: ServerConnection) -> None:
        with suppress(AttributeError, OSError):  # only Linux has this option; others give up in their own time
            tcp_socket = connection.transport.get_extra_info("socket")
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
        with suppress(ConnectionClosed, TimeoutError):
            await connection.send(pack({"protocol": PROTOCOL, "max_message_bytes": self.endpoint.max_message_bytes}))
            hello = await asyncio.wait_for(connection.recv(), _HELLO_TIMEOUT_S)
            await self._take_replies(connection, Link(connection, hello))

    async def _take_replies(self, connection: ServerConnection, link: Link) -> None:
        self._links.append(link)
        self._changed.set()
        try:
            async for message in connection:
                if link.is_asked:
                    link.is_asked = False
                    link.reply = message
                elif link.is_open:
                    link.turn_away("It sent a message that nobody asked for.")
                self._changed.set()
        finally:
            link.is_open = False
            self._links.remove(link)
            self._changed.set()


_listener: Listener | None = None


def shared_listener(options: RemoteOptions) -> Listener:
    """Return this process's one listener, so that robots stay connected from one stage of a run to the next."""
    global _listener
    endpoint = Endpoint(options.host, options.port, os.environ.get(API_KEY_VARIABLE), options.max_message_mib)
    if _listener is None or _listener.endpoint != endpoint:
        stop_listening()
        _listener = Listener(endpoint)
    return _listener


def stop_listening() -> None:
    """Give the port back before this process ends."""
    global _listener
    if _listener is not None:
        _listener.close()
        _listener = None
