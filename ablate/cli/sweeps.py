"""The commands that give verdicts: sweep, report and compare."""

import argparse
from typing import TYPE_CHECKING

from ablate.api.studies import Launch, Launched, rebuild_report, run_sweep, sweep_settings
from ablate.cli.arguments import Lines, add_config_flags, add_dry_run_flags, configuration, parser_for, path, show
from ablate.tables import table
from ablate.terminal import printable

if TYPE_CHECKING:
    from ablate.api.comparing import SideBySide


def sweep(arguments: list[str], as_typed: str) -> None:
    parser = parser_for("sweep")
    parser.add_argument(
        "source", metavar="NAME|FILE|KEY=A,B", help="a sweep that ships with ablate, a path, or values to compare"
    )
    parser.add_argument("overrides", nargs="*", help=f"for every arm; or the file's own {', '.join(sweep_settings())}")
    parser.add_argument("--final", action="store_true", help="judge once more, on fresh seeds and unseen held-out text")
    add_dry_run_flags(parser)
    add_config_flags(parser)
    args = parser.parse_intermixed_args(arguments)
    launch = Launch(as_typed, final=args.final, dry_run=args.dry_run, devices=args.devices)
    conclude(args, run_sweep(args.source, configuration(args), launch))


def conclude(args: argparse.Namespace, launched: Launched) -> None:
    show(args, launched.values, launched.lines)
    if launched.failure:
        raise launched.failure


def report(arguments: list[str]) -> None:
    args = parser_for("report", folder=True).parse_args(arguments)
    values, text = rebuild_report(args.dir)
    show(args, values, [text])


def compare(arguments: list[str]) -> None:
    parser = parser_for("compare")
    parser.add_argument(
        "groups",
        nargs="+",
        metavar="RUNS",
        help="a run, a pattern, a sweep's folder, SWEEP:ARM, or 'KEY=VALUE ...'; the first is the baseline",
    )
    parser.add_argument("--dir", default="outputs", type=path, help="where KEY=VALUE looks; default: outputs")
    parser.add_argument("--plot", type=path, metavar="FILE", help="default: in OUTPUT_DIR/comparisons")
    args = parser.parse_intermixed_args(arguments)

    from ablate.api.comparing import compare_groups

    compared = compare_groups(args.groups, args.dir, args.plot)
    show(args, compared.values, _comparison_lines(compared))


def _comparison_lines(compared: "SideBySide") -> Lines:
    result = compared.values
    if differences := result["differences"]:
        columns = {"what differs": [printable(key) for key in differences]}
        for index, group in enumerate(result["groups"]):
            columns[_letter(group["name"])] = [printable(values[index]) for values in differences.values()]
        yield table(columns, numeric=[False] * len(columns))
    else:
        yield "Their configs are the same."
    yield ""
    yield table(compared.columns, numeric=[title not in ("group", "verdict") for title in compared.columns])
    yield ""
    for comparison in result["comparisons"]:
        if comparison["reason"]:
            yield printable(f"{_letter(comparison['name'])} is {comparison['verdict']}: {comparison['reason']}.")
    yield from map(printable, compared.closing)
    yield f"Curves: {printable(result['plot'])}"


def _letter(name: str) -> str:
    """Each group's name starts with a letter of its own."""
    return name[0]
