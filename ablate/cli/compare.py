import statistics
from dataclasses import asdict
from pathlib import Path

from ablate.analysis.curves import read_curves
from ablate.analysis.metrics import METRICS
from ablate.analysis.wording import signed, span
from ablate.archive.comparing import Compared, Group, compare_runs
from ablate.cli.arguments import parser_for, path
from ablate.errors import UsageError
from ablate.records.files import output_root, staged
from ablate.report.overlay_plot import overlay_plot
from ablate.spec import digest
from ablate.tables import table
from ablate.terminal import console, print_json, printable


def main(arguments: list[str]) -> None:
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
    compared = compare_runs(args.groups, args.dir)
    plot = _plot(compared, args.plot)
    if not args.json:
        _show(compared)
        console.print(f"Curves: {printable(str(plot))}")
        return
    groups = [
        {
            "name": group.name,
            "runs": [str(run.folder.path) for run in group.runs],
            "mean": _mean(group, compared.metric),
        }
        for group in compared.groups
    ]
    judged = [
        {"name": group["name"], **asdict(result)}
        for group, result in zip(groups[1:], compared.comparisons, strict=True)
    ]
    found = {"planned": False, "metric": compared.metric, "groups": groups, "differences": compared.differences}
    print_json(found | {"comparisons": judged, "notes": compared.notes, "plot": str(plot)})


def _plot(compared: Compared, target: Path | None) -> Path:
    folders = [run.folder.path for group in compared.groups for run in group.runs]
    if target and target.suffix.lower() != ".png":
        raise UsageError(f"--plot {target} should end in .png.")
    target = (
        target
        or output_root(folders[0], "runs") / "comparisons" / f"{digest([folder.name for folder in folders])[:12]}.png"
    )
    curves = {
        group.name: [read_curves((run.folder, run.record), compared.metric) for run in group.runs if run.record.step]
        for group in compared.groups
    }
    with staged(target) as draft:
        draft.write_bytes(overlay_plot(curves, METRICS[compared.metric].unit))
    return target


def _mean(group: Group, metric: str) -> float | None:
    """The mean, or None after a divergence, since a mean of the survivors would flatter it."""
    results = list(group.results(metric).values())
    return statistics.fmean(filter(None, results)) if results and None not in results else None


def _show(compared: Compared) -> None:
    groups, results = compared.groups, compared.comparisons
    if compared.differences:
        columns = {"what differs": list(map(printable, compared.differences))}
        for index, group in enumerate(groups):
            columns[group.name[0]] = [printable(values[index]) for values in compared.differences.values()]
        console.print(table(columns, numeric=[False] * len(columns)), end="\n\n")
    else:
        console.print("Their configs are the same.\n")
    columns = {
        "group": [printable(group.name) for group in groups],
        "runs": [str(len(group.runs)) for group in groups],
        "mean": [signed(_mean(group, compared.metric)).lstrip("+") for group in groups],
        "paired": ["", *(str(result.seeds) for result in results)],
        "difference": ["", *(signed(result.difference) for result in results)],
        "interval": ["", *(span(result.interval) for result in results)],
        "verdict": ["baseline", *(result.verdict for result in results)],
    }
    console.print(table(columns, numeric=[name not in ("group", "verdict") for name in columns]), end="\n\n")
    for group, result in zip(groups[1:], results, strict=True):
        if result.reason:
            console.print(f"{group.name[0]} is {result.verdict}: {result.reason}.")
    console.print(f"Losses are in {METRICS[compared.metric].unit}.", *compared.notes)
