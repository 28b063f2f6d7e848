"""The websocket server. It admits clients, reads their requests, and sends the batcher's replies."""

import asyncio
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from vla_rl.config.limits import MAX_BATCH, check_count
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.network.admission import Endpoint
from vla_rl.network.messages import MAX_PROMPT_CHARACTERS
from vla_rl.serving.batcher import Batcher, milliseconds_since
from vla_rl.serving.metadata import describe_policy
from vla_rl.serving.model import ServedPolicy
from vla_rl.serving.protocol import pack, read_query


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
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port is {self.port}. It should be from 0 to 65,535.")
        if not 0 < self.max_message_mib < 2**20:
            raise UserError(f"--max-message-mib is {self.max_message_mib}. It should be above 0 and below 1,048,576.")
        check_count("--max-batch", self.max_batch, MAX_BATCH)
        if len(self.prompt or "") > MAX_PROMPT_CHARACTERS:
            raise UserError(f"--prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters, the limit for requests.")
        self.endpoint.check()

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.host, self.port, self.api_key, self.max_message_mib)


class Server:
    def __init__(self, model: ServedPolicy, settings: ServerSettings, display: Display) -> None:
        settings.check()
        self._model = model
        self._settings = settings
        self._display = display
        self._batcher = Batcher(model, settings.max_batch, settings.simulator_actions, display)

    async def run_until_stopped(self) -> None:
        """Serve until Ctrl-C, SIGTERM or SIGHUP, and then raise `KeyboardInterrupt`.

        Those cancel the server, as Ctrl-C does. An interrupt raised on the spot could land in some client's task.
        """
        server_task = asyncio.create_task(self.run())
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                asyncio.get_running_loop().add_signal_handler(number, server_task.cancel)
        with suppress(asyncio.CancelledError):
            await server_task
        raise KeyboardInterrupt

    async def run(self) -> None:
        """Serve until cancelled."""
        endpoint = self._settings.endpoint
        listener = await endpoint.listen(self._handle_client, "Set --host or --port.")
        try:
            self._display.say(f"Serving {self._model.policy.family} at {endpoint.url(listener)}")
            await self._batcher.run()
        finally:
            listener.close()
            self._batcher.close()

    async def _handle_client(self, connection: ServerConnection) -> None:
        """Send the metadata, and then a reply to each request. An error ends the connection."""
        timing: dict[str, float] = {}
        with suppress(ConnectionClosed):
            await connection.send(pack(self._metadata()))
            async for message in connection:
                started = time.monotonic()
                reply = await self._batcher.infer(partial(read_query, message, default_prompt=self._settings.prompt))
                if isinstance(reply, str):
                    await connection.send(reply)
                    await connection.close(CloseCode.INTERNAL_ERROR, "See the last message.")
                    return
                timing["infer_ms"] = milliseconds_since(started)
                await connection.send(pack(reply | {"server_timing": timing}))
                timing["prev_total_ms"] = milliseconds_since(started)

    def _metadata(self) -> dict[str, Any]:
        description = describe_policy(self._model.policy, self._settings.simulator_actions)
        return description | self._model.provenance | {"max_message_mib": self._settings.max_message_mib}
