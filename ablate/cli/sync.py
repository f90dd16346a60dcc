from dataclasses import asdict

from ablate.cli.arguments import parser_for, print_json
from ablate.errors import RunFailed
from ablate.sweep.sync import sync
from ablate.terminal import console


def main(arguments: list[str]) -> None:
    args = parser_for("sync", folder=True).parse_args(arguments)
    result = sync(args.dir)
    if args.json:
        print_json(asdict(result))
    else:
        console.print(f"Uploaded {len(result.uploaded)} runs; {len(result.already_uploaded)} were there already.")
        for folder in result.empty:
            console.print(f"Skipped an empty log, as a killed job leaves, in {folder}")
        for folder in result.still_running:
            console.print(f"Skipped {folder}, which is still training")
    if result.failed:
        raise RunFailed("\n".join([result.output.strip(), "These were not uploaded:", *result.failed]))
