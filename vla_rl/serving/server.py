"""The websocket server. It admits clients, reads their requests, and sends the batcher's replies."""

import asyncio
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from vla_rl.config.limits import MAX_BATCH, check_count
from vla_rl.data.recording.writer import check_folder
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.network.admission import Endpoint
from vla_rl.network.messages import MAX_PROMPT_CHARACTERS, pack
from vla_rl.serving.batcher import Batcher, milliseconds_since
from vla_rl.serving.marks import Marks
from vla_rl.serving.metadata import describe_policy
from vla_rl.serving.model import ServedPolicy
from vla_rl.serving.protocol import Request, read_request
from vla_rl.serving.recorder import Recorder

_MAX_FPS = 10_000
_MAX_TEMPERATURE = 100


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    prompt: str | None = None  # for requests without one
    max_batch: int = 16
    max_message_mib: float = 16
    simulator_actions: bool = False  # whether to apply the checkpoint's action transforms
    temperature: float = 0.0  # 0 is greedy
    record: Path | None = None  # the dataset to add the episodes to
    record_fps: float | None = None  # the robot's control rate, where the checkpoint's is unknown or another

    def check(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port is {self.port}. It should be from 0 to 65,535.")
        if not 0 < self.max_message_mib < 2**20:
            raise UserError(f"--max-message-mib is {self.max_message_mib}. It should be above 0 and below 1,048,576.")
        check_count("--max-batch", self.max_batch, MAX_BATCH)
        if len(self.prompt or "") > MAX_PROMPT_CHARACTERS:
            raise UserError(f"--prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters, the limit for requests.")
        if not 0 <= self.temperature <= _MAX_TEMPERATURE:
            raise UserError(f"--temperature is {self.temperature}. It should be from 0 to {_MAX_TEMPERATURE}.")
        if self.record_fps is not None and (self.record is None or not 0 < self.record_fps <= _MAX_FPS):
            raise UserError(f"--record-fps needs --record, and should be above 0 and at most {_MAX_FPS:,}.")
        if self.record:
            check_folder(self.record)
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
        self._batcher = Batcher(model, settings.max_batch, settings.simulator_actions, display, settings.temperature)
        self._client_numbers = count()
        self._recorder: Recorder | None = None

    async def run_until_stopped(self) -> None:
        """Serve until Ctrl-C, SIGTERM or SIGHUP, and then raise `KeyboardInterrupt`.

        Each only cancels the server. An interrupt raised on the spot could land in some client's task or, if it is
        a second one, in the storing of the open episodes.
        """
        server_task = asyncio.create_task(self.run())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                asyncio.get_running_loop().add_signal_handler(number, server_task.cancel)
        with suppress(asyncio.CancelledError):
            await server_task
        raise KeyboardInterrupt

    async def run(self) -> None:
        """Serve until cancelled."""
        settings = self._settings
        with ExitStack() as cleanup:
            cleanup.callback(self._batcher.close)
            if settings.record:
                self._recorder = Recorder(
                    settings.record, self._model, settings.record_fps, settings.simulator_actions, self._display
                )
                cleanup.callback(self._recorder.close)
            listener = await settings.endpoint.listen(self._handle_client, "Set --host or --port.")
            cleanup.callback(listener.close)
            self._display.say(f"Serving {self._model.policy.family} at {settings.endpoint.url(listener)}")
            if self._recorder:
                self._display.say(self._recorder.description)
            await self._batcher.run()

    async def _handle_client(self, connection: ServerConnection) -> None:
        """Send the metadata, and then a reply to each request. An error ends the connection, and so the episode."""
        client = next(self._client_numbers)
        try:
            with suppress(ConnectionClosed):
                await connection.send(pack(self._metadata()))
                error = await self._answer_requests(connection, client)
                if error:
                    await connection.send(error)
                    await connection.close(CloseCode.INTERNAL_ERROR, "See the last message.")
        finally:
            if self._recorder:
                self._recorder.add(client, Request(Marks(end=True)), reply=None)

    async def _answer_requests(self, connection: ServerConnection, client: int) -> str | None:
        """Return the first error, or None once the client has left."""
        recorder = self._recorder
        read = partial(read_request, default_prompt=self._settings.prompt, keeps_state=recorder is not None)
        timing: dict[str, float] = {}
        async for message in connection:
            started = time.monotonic()
            try:
                request, reply = await self._batcher.infer(partial(read, message))
            except UserError as error:
                return str(error)
            if isinstance(reply, str):
                if recorder:
                    recorder.add(client, request, reply=None)  # its marks still hold
                return reply
            if reply is None:
                episode = await recorder.add_marks(client, request) if recorder else None
                await connection.send(pack({"episode": episode, "recording": self._is_recording}))
                continue

            timing["infer_ms"] = milliseconds_since(started)
            delivered = None
            try:
                await connection.send(pack(reply | {"server_timing": timing, "recording": self._is_recording}))
                timing["prev_total_ms"] = milliseconds_since(started)
                delivered = reply
            finally:
                if recorder:
                    recorder.add(client, request, delivered)
        return None

    @property
    def _is_recording(self) -> bool:
        return self._recorder is not None and self._recorder.is_recording

    def _metadata(self) -> dict[str, Any]:
        description = describe_policy(self._model.policy, self._settings.simulator_actions)
        server = {"max_message_mib": self._settings.max_message_mib, "recording": self._is_recording}
        return description | self._model.provenance | server
