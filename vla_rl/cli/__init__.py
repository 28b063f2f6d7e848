"""The `vla-rl` and `train-vla` commands.

Each command is a module with `configure(parser)` and `run(arguments)`, and its docstring is its help. It imports its
heavy parts only when it runs, so that the help and most errors appear at once.
"""

import argparse
import sys
from collections.abc import Sequence

from vla_rl import __version__
from vla_rl.cli import (
    collect,
    compare,
    config,
    doctor,
    evaluate,
    label,
    listing,
    merge,
    offline,
    publish,
    render,
    serve,
    sft,
    study,
    sweep,
    train,
    train_reward,
)
from vla_rl.cli.failures import explain
from vla_rl.cli.process import finish_output, report, set_up_process
from vla_rl.errors import UserError
from vla_rl.plugins import describe_failure

_COMMANDS = {
    "train": train,
    "doctor": doctor,
    "eval": evaluate,
    "compare": compare,
    "render": render,
    "sweep": sweep,
    "report": study,
    "merge": merge,
    "publish": publish,
    "collect": collect,
    "sft": sft,
    "offline": offline,
    "train-reward": train_reward,
    "serve": serve,
    "label": label,
    "list": listing,
    "config": config,
}
_RESUMABLE_COMMANDS = ("train", "eval", "sweep", "sft", "offline")

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return the exit status."""
    if argv is None:
        argv = sys.argv[1:]
    set_up_process()
    try:
        command, arguments = _parse(list(argv))
        _run(command, arguments)
    except KeyboardInterrupt:
        hint = (
            " The same command continues from what was last saved." if argv and argv[0] in _RESUMABLE_COMMANDS else ""
        )
        report(f"Stopped.{hint}")
        return _EXIT_INTERRUPTED
    except Exception as error:
        failure = explain(error)
        if failure is None:
            raise
        report(f"error: {failure.message}")
        return failure.status
    finally:
        finish_output()
    return 0


def train_main() -> int:
    """Run `train-vla`, which is short for `vla-rl train`."""
    return main(["train", *sys.argv[1:]])


def _run(command: str, arguments: argparse.Namespace) -> None:
    try:
        _COMMANDS[command].run(arguments)
    except SystemExit as error:  # no command exits by itself, and a status of 0 would pass for a finished run
        raise UserError(f"A plug-in called sys.exit. Remove that call.\n{describe_failure(error)}") from None


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    """Return the command's name and its arguments."""
    parser = argparse.ArgumentParser(prog="vla-rl", description="Train vision-language-action policies by RL.")
    parser.add_argument("--version", action="version", version=f"vla-rl {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)

    if not argv or argv[0] not in _COMMANDS:
        parser.parse_args(argv)  # prints the help, the version or an error, and exits
    command, *command_argv = argv
    # Intermixed parsing lets key=value words follow --out. Only a parser without subcommands can do it.
    return command, subparsers.choices[command].parse_intermixed_args(command_argv)
