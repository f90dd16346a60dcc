from dataclasses import asdict

from ablate import plugins
from ablate.cli.arguments import parser_for, planned
from ablate.errors import RunFailed, UsageError
from ablate.spec import options_in
from ablate.terminal import console, print_json

_STYLES = {"passed": "green", "warning": "yellow", "failed": "red"}


def main(arguments: list[str]) -> None:
    args = parser_for("check", overrides=True).parse_intermixed_args(arguments)

    from ablate.inspect.check import check_with

    planner, overrides = planned(args)
    if (offered := plugins.offered()) and not plugins.used_by(options_in(planner.spec(overrides))):
        raise UsageError(f"These overrides use no part of the plug-in. Choose one: {', '.join(offered)}")
    report = check_with(planner, overrides)
    if args.json:
        print_json({"passed": not report.failures, **asdict(report)})
    else:
        for result in report.results:
            said = f"{result.name}: {result.detail}" if result.detail else result.name
            console.print(f"{result.status:9}{said}", style=_STYLES[result.status])
    if report.failures:
        raise RunFailed(f"{len(report.failures)} of {len(report.results)} checks failed.")
