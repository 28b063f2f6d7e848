"""Write a model that loads anywhere, with a model card, and upload it to the Hugging Face hub if asked."""

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a run, one of its saves, an adapter or a model")
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help="policy.* keys that it needs")
    parser.add_argument("--out", metavar="DIR", help="a new folder")
    parser.add_argument(
        "--eval", action="append", default=[], metavar="DIR", help="an evaluation for the card (default: its run's)"
    )
    parser.add_argument("--hub", metavar="OWNER/NAME", help="the repository to upload to")
    parser.add_argument("--public", action="store_true", help="make a new repository public (default: private)")
    parser.add_argument("--replace", action="store_true", help="replace the files of a repository that has some")


def run(arguments: Namespace) -> None:
    from vla_rl import api

    api.publish(
        arguments.checkpoint,
        arguments.out,
        arguments.settings,
        evaluations=arguments.eval,
        hub=arguments.hub,
        public=arguments.public,
        replace=arguments.replace,
    )
