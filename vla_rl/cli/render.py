"""Make a video of one recorded episode, with every camera, beside plots of its actions and values."""

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="FOLDER", help="an evaluation, or a dataset")
    parser.add_argument("settings", nargs="*", default=[], metavar="key=value", help="env.* or demos.* keys")
    parser.add_argument("--episode", type=int, required=True, metavar="N", help="its number, as report.html gives it")
    parser.add_argument("--out", required=True, metavar="FILE", help="a new MP4 file")


def run(arguments: Namespace) -> None:
    from vla_rl import api
    from vla_rl.display import Terminal

    display = Terminal()
    video = api.render(arguments.source, arguments.episode, arguments.out, arguments.settings, display=display)
    display.say(f"Video: {video}")
