import logging

from ablate.cli.arguments import parser_for
from ablate.records.files import Damaged
from ablate.records.sweep_folder import sweep_at
from ablate.report.stored import stored_report
from ablate.report.terminal import terminal_report
from ablate.report.write import write_report
from ablate.terminal import console, print_json

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    args = parser_for("report", folder=True).parse_args(arguments)
    folder = sweep_at(args.dir)
    try:
        report = write_report(folder, folder.record())
        findings = report.kept or report.findings
    except Damaged as error:
        if not ((stored := stored_report(folder)) and stored.complete):
            raise
        log.warning(f"The stored report is kept and shown, since {error}")
        findings = stored
    if args.json:
        print_json(findings.model_dump(mode="json"))
    else:
        console.print(terminal_report(findings, folder))
