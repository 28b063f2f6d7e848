"""The `vla-rl` and `train-vla` commands. Each command's module imports its heavy parts only when it runs."""

import argparse
import io
import signal
import sys
import warnings
from collections.abc import Sequence

from vla_rl import __version__
from vla_rl.cli import collect, compare, config, doctor, evaluate, listing, merge, serve, sft, train, train_reward
from vla_rl.errors import UserError, WorkerError

_COMMANDS = {
    "train": train,
    "doctor": doctor,
    "eval": evaluate,
    "compare": compare,
    "merge": merge,
    "collect": collect,
    "sft": sft,
    "train-reward": train_reward,
    "serve": serve,
    "list": listing,
    "config": config,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="vla-rl", description="Train vision-language-action policies by RL.")
    parser.add_argument("--version", action="version", version=f"vla-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    if not words or words[0] not in _COMMANDS:
        parser.parse_args(words)  # prints the help, the version or an error, and exits
    # Intermixed, so that key=value words may follow --out. Only a parser without subcommands can do that.
    arguments = commands.choices[words[0]].parse_intermixed_args(words[1:])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an instruction may not fit the locale
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        _COMMANDS[words[0]].run(arguments)
    except (UserError, WorkerError, OSError) as error:
        sys.stderr.write(f"error: {error}\n")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        sys.stderr.write(
            "Stopped. The same command continues from here.\n" if words[0] in ("train", "eval") else "Stopped.\n"
        )
        return 130
    return 0


def train_main() -> int:
    return main(["train", *sys.argv[1:]])
