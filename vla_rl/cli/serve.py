"""Serve a policy over openpi's websocket protocol. Given a run's folder, it follows the run's newest save."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_settings, split_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a model, an adapter, a hub name, or a run's folder")
    add_settings(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any other than loopback needs a key in VLA_RL_API_KEY")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--prompt", help="the instruction for requests that have none")
    parser.add_argument("--max-batch", type=int, default=16, help="requests answered at once (default: %(default)s)")
    parser.add_argument("--max-message-mib", type=float, default=16, help="the largest request (default: %(default)s)")
    parser.add_argument(
        "--simulator-actions", action="store_true", help="convert actions as evaluation does, such as OpenVLA's gripper"
    )
    parser.add_argument("--temperature", type=float, default=0, help="sample actions, to explore (default: 0, greedy)")
    parser.add_argument("--record", metavar="DIR", help="store the episodes in a LeRobot dataset, or add them to it")
    parser.add_argument("--record-fps", type=float, metavar="HZ", help="the robot's rate (default: the checkpoint's)")


def run(arguments: Namespace) -> None:
    from vla_rl import api

    recipe, overrides = split_settings(arguments.settings)
    options = {name: value for name, value in vars(arguments).items() if name not in ("checkpoint", "settings")}
    api.serve(arguments.checkpoint, overrides, recipe=recipe, **options)
