"""The websocket server. It admits clients, reads their requests, and sends the batcher's replies."""

import asyncio
import hmac
import ipaddress
import logging
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import Server as WebsocketServer
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.serving.batcher import Batcher, Reply, milliseconds_since
from vla_rl.serving.metadata import describe_policy
from vla_rl.serving.model import ServedPolicy
from vla_rl.serving.protocol import pack, read_query

API_KEY_VARIABLE = "VLA_RL_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    prompt: str | None = None  # for requests without one
    max_batch: int = 16
    max_message_mib: float = 16
    simulator_actions: bool = False  # whether to apply the checkpoint's action transforms

    def check(self) -> None:
        if not (0 <= self.port < 2**16 and self.max_batch >= 1 and 0 < self.max_message_mib < 2**20):
            raise UserError("--port should be below 65536, and --max-batch and --max-message-mib above 0.")
        if not _is_loopback(self.host) and not self.api_key:
            raise UserError(f"Other machines can reach '{self.host}', so it needs an API key. Set {API_KEY_VARIABLE}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    def __init__(self, model: ServedPolicy, settings: ServerSettings, display: Display) -> None:
        settings.check()
        self._model = model
        self._settings = settings
        self._display = display
        self._batcher = Batcher(model, settings.max_batch, settings.simulator_actions, display)

    async def run_until_stopped(self) -> None:
        """Serve until Ctrl-C or SIGTERM, and then raise `KeyboardInterrupt`.

        SIGTERM cancels the server, as Ctrl-C does. An interrupt raised on the spot could land in some client's task.
        """
        server_task = asyncio.create_task(self.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server_task.cancel)
        with suppress(asyncio.CancelledError):
            await server_task
        raise KeyboardInterrupt

    async def run(self) -> None:
        """Serve until cancelled."""
        listener = await self._listen()
        try:
            first_socket = next(iter(listener.sockets))
            port = first_socket.getsockname()[1]  # the settings may say 0, for any free one
            self._display.say(f"Serving {self._model.policy.family} at ws://{self._settings.host}:{port}")
            await self._batcher.run()
        finally:
            listener.close()
            self._batcher.close()

    async def _listen(self) -> WebsocketServer:
        settings = self._settings
        silent_logger = logging.Logger("websockets", logging.CRITICAL)  # else every port scan logs a traceback
        try:
            return await serve(
                self._handle_client,
                settings.host,
                settings.port,
                process_request=self._check_handshake,
                origins=[None],  # a web page could otherwise reach a server on loopback
                compression=None,
                max_size=int(settings.max_message_mib * 2**20),
                max_queue=2,
                logger=silent_logger,
            )
        except OSError as error:
            raise UserError(
                f"Cannot listen on {settings.host}:{settings.port}: {error}. Set --host or --port."
            ) from None

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check, or refuse a wrong API key. Return None to let the client connect."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if not self._is_authorized(request):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    def _is_authorized(self, request: Request) -> bool:
        if not self._settings.api_key:
            return True
        received = "".join(request.headers.get_all("Authorization"))
        expected = f"Api-Key {self._settings.api_key}"
        return hmac.compare_digest(received.encode(errors="surrogateescape"), expected.encode())

    async def _handle_client(self, connection: ServerConnection) -> None:
        """Send the metadata, and then a reply to each request. An error ends the connection."""
        timing: dict[str, float] = {}
        with suppress(ConnectionClosed):
            await connection.send(pack(self._metadata()))
            async for message in connection:
                started = time.monotonic()
                reply = await self._reply_to(message)
                if isinstance(reply, str):
                    await connection.send(reply)
                    await connection.close(CloseCode.INTERNAL_ERROR, "See the last message.")
                    return
                timing["infer_ms"] = milliseconds_since(started)
                await connection.send(pack(reply | {"server_timing": timing}))
                timing["prev_total_ms"] = milliseconds_since(started)

    def _metadata(self) -> dict[str, Any]:
        description = describe_policy(self._model.policy, self._settings.simulator_actions)
        return description | {"max_message_mib": self._settings.max_message_mib}

    async def _reply_to(self, message: bytes | str) -> Reply:
        try:
            query = await asyncio.to_thread(read_query, message, self._model.policy, self._settings.prompt)
        except UserError as error:
            return str(error)
        return await self._batcher.infer(query)
