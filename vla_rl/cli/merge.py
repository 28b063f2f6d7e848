"""Fold a LoRA adapter into its base, and write a full checkpoint."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="a folder in peft's format, or a hub name")
    parser.add_argument("--base", help="the checkpoint to merge into (default: the one that the adapter names)")
    parser.add_argument(
        "--force", action="store_true", help="merge another trainer's adapter into the weights beside it"
    )
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api
    from vla_rl.display import Terminal

    display = Terminal()
    lost_share = api.merge(arguments.adapter, arguments.out, arguments.base, force=arguments.force, display=display)
    display.say(
        f"Merged into {arguments.out}. Rounding to the base's dtype lost {lost_share:.1%} of the adapter's effect."
    )
