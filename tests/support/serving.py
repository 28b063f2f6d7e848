"""Running the policy server inside a test."""

import asyncio
import queue
import threading
from contextlib import contextmanager

from vla_rl.display import Silent
from vla_rl.serving.server import Server, ServerSettings


@contextmanager
def serving(model, **settings):
    """Run a server in a thread, and yield the free port that it chose."""
    messages = queue.Queue()
    display = Silent()
    display.say = messages.put
    loop = asyncio.new_event_loop()
    task = loop.create_task(Server(model, ServerSettings(port=0, **settings), display).run())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield announced_port(messages.get(timeout=120))
    finally:
        loop.call_soon_threadsafe(task.cancel)
        loop.call_soon_threadsafe(loop.call_later, 0.1, loop.stop)
        thread.join()


def announced_port(message):
    _, _, port = message.rpartition(":")
    return int(port)
