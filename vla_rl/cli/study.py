"""Group runs by the settings that differ, and write their curves and tables over the seeds."""

from argparse import ArgumentParser, Namespace

from vla_rl.cli.arguments import add_out


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, a sweep's, or a folder of runs")
    parser.add_argument(
        "--metric", action="append", default=[], metavar="KEY", help="also draw this key of metrics.jsonl"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KEY", help="pool runs that differ in this setting"
    )
    parser.add_argument(
        "--label", action="append", default=[], nargs=2, metavar=("RUN", "NAME"), help="name the group of this run"
    )
    add_out(parser)


def run(arguments: Namespace) -> None:
    from vla_rl import api

    api.report(
        arguments.runs, arguments.out, metrics=arguments.metric, ignore=arguments.ignore, labels=dict(arguments.label)
    )
