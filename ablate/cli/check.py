from dataclasses import asdict
from typing import TYPE_CHECKING

from ablate import plugins
from ablate.cli.arguments import parser_for, planned
from ablate.errors import CheckFailed, UsageError
from ablate.records.files import slug, staged
from ablate.records.run import finite
from ablate.spec import digest, options_in
from ablate.terminal import console, print_json

if TYPE_CHECKING:
    from ablate.config.planner import Planner
    from ablate.inspect.check import Report

_STYLES = {"passed": "green", "warning": "yellow", "failed": "red"}


def main(arguments: list[str]) -> None:
    parser = parser_for("check", overrides=True)
    parser.add_argument("--coordinates", action="store_true", help="plot activations and updates as the model grows")
    args = parser.parse_intermixed_args(arguments)

    from ablate.inspect.check import check_with

    planner, overrides = planned(args)
    if (offered := plugins.offered()) and not plugins.used_by(options_in(planner.spec(overrides))):
        raise UsageError(f"These overrides use no part of the plug-in. Choose one: {', '.join(offered)}")
    report, more = _coordinates(planner, overrides) if args.coordinates else (check_with(planner, overrides), {})
    if args.json:
        print_json({"passed": not report.failures, **asdict(report), **more})
    else:
        for result in report.results:
            said = f"{result.name}: {result.detail}" if result.detail else result.name
            console.print(f"{result.status:9}{said}", style=_STYLES[result.status])
        if more:
            console.print(f"Plot: {more['plot']}")
    if report.failures:
        raise CheckFailed(f"{len(report.failures)} of {len(report.results)} checks failed.")


def _coordinates(planner: "Planner", overrides: list[str]) -> tuple["Report", dict[str, object]]:
    from ablate.inspect.check import judge_coordinates
    from ablate.inspect.coordinates import measure_coordinates
    from ablate.jobs.run_spec import label_of
    from ablate.report.coordinate_plot import coordinate_plot

    measured = measure_coordinates(planner, overrides)
    spec = planner.spec(overrides)
    label = label_of(overrides)
    plot = spec.root / "checks" / f"{slug(label)}-{digest(label)[:6]}.png"
    with staged(plot) as draft:
        draft.write_bytes(coordinate_plot(measured, label))
    slopes = [
        {
            "axis": coordinates.axis,
            "quantity": sizes.quantity,
            "name": sizes.name,
            "slope": finite(coordinates.slope(sizes)),
        }
        for coordinates in measured
        for sizes in coordinates.sizes
    ]
    return judge_coordinates(measured, spec), {"plot": str(plot), "slopes": slopes}
