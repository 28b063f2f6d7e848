"""Serve a policy over openpi's websocket protocol. Given a run's folder, it follows the run's newest save."""

import os
from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_settings, split_settings, use_threads


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a model, an adapter, a hub name, or a run's folder")
    add_settings(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any other than loopback needs a key in VLA_RL_API_KEY")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--prompt", help="the instruction for requests that have none")
    parser.add_argument("--max-batch", type=int, default=16, help="requests answered at once (default: %(default)s)")
    parser.add_argument("--max-message-mib", type=float, default=16, help="the largest request (default: %(default)s)")
    parser.add_argument(
        "--simulator-actions", action="store_true", help="give the gripper as LIBERO takes it: -1 opens, +1 closes"
    )


def run(arguments: Namespace) -> None:
    from vla_rl.config.recipes import load_config

    config = load_config(*split_settings(arguments.settings))

    import asyncio

    from vla_rl.display import Terminal
    from vla_rl.serving.model import ServedPolicy
    from vla_rl.serving.server import KEY_VARIABLE, Server, ServerSettings

    flags = {name: value for name, value in vars(arguments).items() if name not in ("checkpoint", "settings")}
    settings = ServerSettings(api_key=os.environ.get(KEY_VARIABLE), **flags)
    settings.check()  # before the minutes that loading can take
    use_threads(config)
    suite = config.env.suite if "suite" in config.env.model_fields_set else None
    model = ServedPolicy(arguments.checkpoint, config.policy, suite, config.run.device)
    asyncio.run(Server(model, settings, Terminal()).run_until_stopped())
