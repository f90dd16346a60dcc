"""The commands for a run that went wrong: diagnose and fork."""

from typing import TYPE_CHECKING

from ablate.cli.arguments import Lines, configuration, parser_for, show
from ablate.errors import RunFailed
from ablate.terminal import printable

if TYPE_CHECKING:
    from ablate.api.diagnosing import Diagnosed, Forks

_MOST_LINES = 8  # in one section


def diagnose(arguments: list[str]) -> None:
    parser = parser_for("diagnose", run=True)
    parser.add_argument("--against", metavar="RUN", help="a healthy run to compare it with")
    args = parser.parse_intermixed_args(arguments)

    from ablate.api import diagnosing

    diagnosed = diagnosing.diagnose(args.run, args.against)
    show(args, diagnosed.values, _diagnosis_lines(diagnosed, is_compared=bool(args.against)))


def _diagnosis_lines(diagnosed: "Diagnosed", *, is_compared: bool) -> Lines:
    values = diagnosed.values
    if diagnosed.first:
        yield from _section("Moved first", [diagnosed.first])
    yield from _section("Points to" if diagnosed.first else "Finding", [values["meaning"]])
    yield from _section("Also", diagnosed.others[:_MOST_LINES])
    if is_compared:
        yield from _section("Apart from the other run", diagnosed.departures or ["nowhere"])
    if diagnosed.first:
        yield from _section("Last healthy state", [f"step {values['healthy_step']}, where a fork starts"])
    yield from _section("Try", values["try"])
    openings = [repr(row[:100]) for row in values["batch"][:_MOST_LINES]]
    yield from _section(f"The batch of step {diagnosed.spike_step}, in full in batch.txt", openings)
    yield f"Heat maps: {printable(values['plot'])}"


def _section(title: str, lines: list[str]) -> Lines:
    if lines:
        yield title
        yield from (f"  {line}" for line in lines)


def fork(arguments: list[str]) -> None:
    parser = parser_for("fork", run=True, overrides=True)
    parser.add_argument("--step", type=int, metavar="N", help="0, or a kept checkpoint; default: the last healthy one")
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="try each combination of comma-separated values, or else each fix that diagnose suggests",
    )
    args = parser.parse_intermixed_args(arguments)

    from ablate.api import diagnosing

    if not args.multirun:
        record = diagnosing.fork(args.run, configuration(args), args.step)
        show(args, record, lines=[])  # the run has told its result as it ended
        return
    forks = diagnosing.fork_several(args.run, configuration(args), args.step)
    show(args, forks.values, _fork_lines(forks))
    if forks.failed:
        total = len(forks.values["forks"])
        raise RunFailed(f"{forks.failed} of {total} forks failed. The same command tries them again.")


def _fork_lines(forks: "Forks") -> Lines:
    yield forks.table
    for label, health in forks.health.items():
        yield printable(f"{label}: {health}")
    yield "One seed each: this shows what stops the trouble, and is no verdict on the loss."
    yield f"Curves: {printable(forks.values['plot'])}"
