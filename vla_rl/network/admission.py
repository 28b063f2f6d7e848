"""Opening a websocket port, with the rules on hosts, API keys, browsers and message sizes."""

import hmac
import ipaddress
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.http11 import Request, Response

from vla_rl.errors import UserError

API_KEY_VARIABLE = "VLA_RL_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    """Where to listen, and whom to admit."""

    host: str
    port: int  # 0 takes a free one
    api_key: str | None = field(repr=False)
    max_message_mib: float

    @property
    def max_message_bytes(self) -> int:
        return int(self.max_message_mib * 2**20)

    def check(self) -> None:
        if not _is_loopback(self.host) and not self.api_key:
            raise UserError(f"Other machines can reach '{self.host}', so it needs an API key. Set {API_KEY_VARIABLE}.")

    async def listen(
        self, handler: Callable[[ServerConnection], Awaitable[None]], fix: str, ping_timeout_s: float | None = 20
    ) -> Server:
        """Call `handler` for each client that is admitted. `fix` says how the user chooses another address."""
        self.check()
        silent_logger = logging.Logger("websockets", logging.CRITICAL)  # else every port scan logs a traceback
        try:
            return await serve(
                handler,
                self.host,
                self.port,
                process_request=self._check_handshake,
                origins=[None],  # a web page could otherwise reach a server on loopback
                compression=None,
                max_size=self.max_message_bytes,
                max_queue=2,
                logger=silent_logger,
                ping_timeout=ping_timeout_s,
            )
        except OSError as error:
            raise UserError(f"Cannot listen on {self.host}:{self.port}: {error}. {fix}") from None

    def url(self, server: Server) -> str:
        """Return the address of a server that `listen` started, with the port that it really has."""
        first_socket = next(iter(server.sockets))
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ws://{host}:{first_socket.getsockname()[1]}"

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer a health check, or refuse a wrong API key. Return None to let the client connect."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if not self._is_authorized(request):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    def _is_authorized(self, request: Request) -> bool:
        if not self.api_key:
            return True
        received = "".join(request.headers.get_all("Authorization"))
        expected = f"Api-Key {self.api_key}"
        return hmac.compare_digest(received.encode(errors="surrogateescape"), expected.encode())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
