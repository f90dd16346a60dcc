from ablate.cli.arguments import parser_for
from ablate.records.sweep import sweep_at
from ablate.report.write import terminal_report, write_report
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    args = parser_for("report", folder=True).parse_args(arguments)
    folder = sweep_at(args.dir)
    findings = write_report(folder)
    if args.json:
        print_json(findings.model_dump(mode="json"))
    else:
        console.print(terminal_report(findings, folder))
