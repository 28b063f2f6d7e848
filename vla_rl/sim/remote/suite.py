"""The suite `remote`, whose robot and tasks are those of the first client to connect."""

from functools import partial

from vla_rl.errors import UserError
from vla_rl.sim.pool.base import EnvPool, PooledSuite, PoolSettings
from vla_rl.sim.protocol import Capabilities, View
from vla_rl.sim.remote.description import Description
from vla_rl.sim.remote.listener import Listener, shared_listener
from vla_rl.sim.remote.messages import Hello, read_message
from vla_rl.sim.remote.options import RemoteOptions
from vla_rl.sim.remote.pool import RemotePool
from vla_rl.sim.rendering.info import RendererInfo, RendererProbe


class RemoteSuite(PooledSuite):
    """It holds no connection, and so is picklable. Its pools find the process's listener by their options."""

    uses_opengl = False
    public_units = "unit_range"
    square_env_images = True

    def __init__(self, name: str, description: Description, options: RemoteOptions) -> None:
        self.name = name
        self.robot = description.robot
        self.tasks = description.tasks
        self._description = description
        self._options = options

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(replay=False, snapshot=False, expert=self._description.has_expert)

    def open_pool(self, view: View, settings: PoolSettings) -> EnvPool:
        return RemotePool(self, view, settings, self._description, self._options)

    def renderer_probe(self) -> RendererProbe:
        return partial(RendererInfo, "none here, since the robot sends its own frames")


def wait_for_suite(name: str, options: RemoteOptions) -> RemoteSuite:
    """Wait until a robot has described itself. It is sent no request."""
    listener = shared_listener(options)
    hellos: list[Hello] = []

    def find_hello() -> bool:
        hellos.extend(_read_hellos(listener))
        return bool(hellos)

    listener.wait_until(find_hello, options.connect_timeout_s)
    # An error here is one of the `env.*` keys. So it stops this command, and the robot waits for the next.
    return RemoteSuite(name, Description.from_hello(hellos[0], options), options)


def _read_hellos(listener: Listener) -> list[Hello]:
    hellos = []
    for link in listener.links():
        try:
            hellos.append(read_message(link.hello, Hello))
        except UserError as error:
            link.turn_away(str(error))
    return hellos
