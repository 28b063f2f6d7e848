"""A remote robot's client and the trainer's reader of its messages, joined without a network."""

import msgpack
import numpy as np

from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.protocol import Episode
from vla_rl.sim.remote import client
from vla_rl.sim.remote.description import Description
from vla_rl.sim.remote.episode import RemoteEpisode
from vla_rl.sim.remote.messages import Hello, Reply, read_message


def packed(content):
    return msgpack.packb(content, default=client._pack_array)


def describe_remotely(factory, options):
    robot = client._Robot(factory, None, ask=False)
    return robot, Description.from_hello(read_message(packed(robot.describe()), Hello), options)


def play_remotely(factory, options, view, chunk=2, max_steps=None):
    """Play an episode of zero actions, and return its last result."""
    robot, description = describe_remotely(factory, options)
    episode = Episode(0, 0, max_steps or description.tasks[0].max_steps)
    remote = RemoteEpisode(0, episode, description, view, PoolSettings())
    result = remote.read(read_message(packed(robot.reset(remote.reset_request())), Reply))
    while not result.ending:
        request = remote.step_request(np.zeros((chunk, description.robot.action_size)))
        result = remote.read(read_message(packed(robot.step(request)), Reply))
    return result
