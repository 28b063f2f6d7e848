"""The server. Requests that arrive while the policy is busy are answered together, in its next batch."""

import asyncio
import hmac
import ipaddress
import logging
import signal
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.policies.base import Query
from vla_rl.serving.model import ServedPolicy
from vla_rl.serving.protocol import pack, read_query

T = TypeVar("T")
KEY_VARIABLE = "VLA_RL_API_KEY"
_REFRESH_S = 1.0


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    prompt: str | None = None  # for requests without one
    max_batch: int = 16
    max_message_mib: float = 16
    simulator_actions: bool = False  # apply the family's gripper rule

    def check(self) -> None:
        if not (0 <= self.port < 2**16 and self.max_batch >= 1 and 0 < self.max_message_mib < 2**20):
            raise UserError("--port should be below 65536, and --max-batch and --max-message-mib above 0.")
        with suppress(ValueError):
            if self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback:
                return
        if not self.api_key:
            raise UserError(f"Other machines can reach '{self.host}', so it needs an API key. Set {KEY_VARIABLE}.")


class Server:
    def __init__(self, model: ServedPolicy, settings: ServerSettings, display: Display) -> None:
        settings.check()
        self._model, self._settings, self._display = model, settings, display
        self._waiting: asyncio.Queue[tuple[Query, asyncio.Future[dict[str, Any] | str]]] = asyncio.Queue()
        self._thread = ThreadPoolExecutor(1)  # the only one that touches the weights

    async def run_until_stopped(self) -> None:
        """SIGTERM cancels it as Ctrl-C does. Raised on the spot, the interrupt could land in some client's task."""
        serving = asyncio.create_task(self.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving
        raise KeyboardInterrupt

    async def run(self) -> None:
        settings = self._settings
        silent = logging.Logger("websockets", logging.CRITICAL)  # it would log a traceback for every port scan
        try:
            listener = await serve(
                self._converse,
                settings.host,
                settings.port,
                process_request=self._admit,
                origins=[None],  # a web page could otherwise reach a server on loopback
                compression=None,
                max_size=int(settings.max_message_mib * 2**20),
                max_queue=2,
                logger=silent,
            )
        except OSError as error:
            raise UserError(
                f"Cannot listen on {settings.host}:{settings.port}: {error}. Set --host or --port."
            ) from None
        try:
            port = next(iter(listener.sockets)).getsockname()[1]
            self._display.say(f"Serving {self._model.policy.family} at ws://{settings.host}:{port}")
            await asyncio.gather(self._infer(), self._follow())
        finally:
            listener.close()
            self._thread.shutdown(cancel_futures=True)

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = "".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if (key := self._settings.api_key) and not hmac.compare_digest(given, f"Api-Key {key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        policy, timing = self._model.policy, dict[str, float]()
        about = {"family": policy.family, "cameras": policy.view.cameras, "state_size": policy.state_size}
        about |= {"horizon": policy.horizon, "chunk": policy.chunk, "max_message_mib": self._settings.max_message_mib}
        with suppress(ConnectionClosed):
            await connection.send(pack(about))
            async for message in connection:
                started = time.monotonic()
                if isinstance(reply := await self._reply(message), str):
                    await connection.send(reply)  # text is an error, to openpi's client
                    return await connection.close(CloseCode.INTERNAL_ERROR, "See the last message.")
                timing["infer_ms"] = 1000 * (time.monotonic() - started)
                await connection.send(pack(reply | {"server_timing": timing}))
                timing["prev_total_ms"] = 1000 * (time.monotonic() - started)

    async def _reply(self, message: bytes | str) -> dict[str, Any] | str:
        try:
            query = await asyncio.to_thread(read_query, message, self._model.policy, self._settings.prompt)
        except UserError as error:
            return str(error)
        self._waiting.put_nowait((query, reply := asyncio.get_running_loop().create_future()))
        return await reply

    async def _infer(self) -> None:
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < self._settings.max_batch and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            answers = await self._alone(self._answer, [query for query, _ in batch])
            for (_, reply), answer in zip(batch, answers, strict=True):
                if not reply.cancelled():
                    reply.set_result(answer)

    def _answer(self, queries: list[Query]) -> list[dict[str, Any] | str]:
        policy, started = self._model.policy, time.monotonic()
        try:
            chunks = policy.predict_batch(queries)
        except Exception as error:
            if len(queries) == 1:
                self._display.say(traceback.format_exc())
                return [f"The policy failed on this request ({type(error).__name__})."]
        else:
            chunks = policy.to_simulator(chunks) if self._settings.simulator_actions else chunks
            timing = {"infer_ms": 1000 * (time.monotonic() - started), "batch_size": len(queries)}
            return [
                {"actions": chunk, "policy_timing": timing, "save": self._model.version}
                if np.isfinite(chunk).all()
                else "The policy's actions for this request are not finite."
                for chunk in chunks
            ]
        return [answer for query in queries for answer in self._answer([query])]  # so that only the culprit fails

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_S)
            if await self._alone(self._model.refresh):
                self._display.say(f"Now serving save {self._model.version}")

    async def _alone(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
