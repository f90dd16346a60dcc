from dataclasses import asdict
from pathlib import Path

from ablate.cli.arguments import parser_for
from ablate.errors import UploadFailed
from ablate.records.sweep_folder import SweepFolder
from ablate.terminal import console, print_json
from ablate.tracking.sync import Synced, sync


def main(arguments: list[str]) -> None:
    parser = parser_for("sync", folder=True)
    parser.add_argument("--include-disabled", action="store_true", help="also upload runs trained with wandb off")
    parser.add_argument("--include-deleted", action="store_true", help="upload runs deleted on the server, as new ones")
    args = parser.parse_args(arguments)
    result = sync(args.dir, include_disabled=args.include_disabled, include_deleted=args.include_deleted)
    if args.json:
        print_json(asdict(result))
    else:
        _print(result)
    problems = []
    if result.failed:
        problems += [result.output.strip(), "These were not uploaded:", *result.failed]
    if result.deleted:
        problems += ["These were deleted on the server, which refuses their ids (409):", *result.deleted]
        problems.append("--include-deleted uploads them as new runs.")
    if problems:
        raise UploadFailed("\n".join(problems))


def _print(result: Synced) -> None:
    summaries = sum(SweepFolder(Path(folder)).exists() for folder in result.uploaded)
    sent = f"{len(result.uploaded) - summaries} runs"
    if summaries:
        sent += f" and {summaries} sweep summaries"
    console.print(f"Uploaded {sent}; {len(result.already_uploaded)} were there already.")
    for folder, steps in result.steps_added.items():
        console.print(f"Sent {steps} steps that the server lacked, from {folder}")
    for folder in result.empty:
        console.print(f"Skipped an empty log, as a killed job leaves, in {folder}")
    for folder in result.still_running:
        console.print(f"Skipped {folder}, which is still training")
    if result.disabled:
        console.print(f"Skipped {len(result.disabled)} runs trained with wandb off. --include-disabled uploads them.")
