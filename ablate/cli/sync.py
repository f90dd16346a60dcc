from dataclasses import asdict
from pathlib import Path

from ablate.cli.arguments import parser_for
from ablate.errors import RunFailed
from ablate.records.sweep_folder import SweepFolder
from ablate.terminal import console, print_json
from ablate.tracking.sync import sync


def main(arguments: list[str]) -> None:
    args = parser_for("sync", folder=True).parse_args(arguments)
    result = sync(args.dir)
    if args.json:
        print_json(asdict(result))
    else:
        summaries = sum(SweepFolder(Path(folder)).exists() for folder in result.uploaded)
        sent = f"{len(result.uploaded) - summaries} runs"
        if summaries:
            sent += f" and {summaries} sweep summaries"
        console.print(f"Uploaded {sent}; {len(result.already_uploaded)} were there already.")
        for folder in result.empty:
            console.print(f"Skipped an empty log, as a killed job leaves, in {folder}")
        for folder in result.still_running:
            console.print(f"Skipped {folder}, which is still training")
    if result.failed:
        raise RunFailed("\n".join([result.output.strip(), "These were not uploaded:", *result.failed]))
