import argparse
from dataclasses import replace

from ablate.cli.arguments import parser_for, planned
from ablate.inspect.examining import ExaminedRun
from ablate.records.listing import list_runs
from ablate.records.run import RunFolder
from ablate.terminal import console, print_json, printable


def main(arguments: list[str]) -> None:
    parser = parser_for("fork", run=True, overrides=True)
    parser.add_argument("--step", type=int, metavar="N", help="0, or a kept checkpoint; default: the last healthy one")
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="try each combination of comma-separated values, or else each fix that diagnose suggests",
    )
    args = parser.parse_intermixed_args(arguments)
    parent = ExaminedRun(RunFolder.open(args.run))
    if args.multirun:
        _fork_several(parent, args)
    else:
        _fork_one(parent, args)


def _fork_one(parent: ExaminedRun, args: argparse.Namespace) -> None:
    from ablate.config.forking import forked
    from ablate.execute.run import run

    planner, overrides = planned(args)
    step = parent.healthy_step() if args.step is None else args.step
    made, record = run(forked(planner, parent.folder, step, overrides))
    if args.json:
        print_json(record.model_dump() | {"path": str(made.path)})


def _fork_several(parent: ExaminedRun, args: argparse.Namespace) -> None:
    from ablate.config.application import open_application
    from ablate.config.overrides import quote_text
    from ablate.errors import RunFailed
    from ablate.inspect.fixes import plot_forks, try_fixes
    from ablate.report.run_table import summary

    lines = [quote_text(override, multirun=True) for override in args.overrides]
    with open_application(args.config_dir, args.config_name, lines) as application:
        forks = try_fixes(application, parent, args.step)
    plot = plot_forks(parent, forks)
    if args.json:
        print_json({"parent": str(parent.folder.path), "forks": [fork.as_json() for fork in forks], "plot": str(plot)})
    else:
        console.print(
            summary([replace(list_runs(parent.folder.path)[0], label="the parent"), *(fork.run for fork in forks)])
        )
        for fork in forks:
            console.print(printable(f"{fork.run.label}: {fork.health}"))
        console.print("One seed each: this shows what stops the trouble, and is no verdict on the loss.")
        console.print(f"Curves: {printable(str(plot))}")
    if failed := sum(fork.diagnosis is None for fork in forks):
        raise RunFailed(f"{failed} of {len(forks)} forks failed. The same command tries them again.")
