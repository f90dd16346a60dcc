from collections.abc import Callable
from typing import TYPE_CHECKING

from ablate.cli.arguments import add_config_flags, add_dry_run_flags, parser_for
from ablate.errors import RunFailed
from ablate.study.commands import DryRun, SweepRequest, requested_sweep
from ablate.study.file import SETTINGS
from ablate.terminal import print_json

if TYPE_CHECKING:
    from ablate.study.driver import Concluded


def main(arguments: list[str], command: str) -> None:
    parser = parser_for("sweep")
    parser.add_argument("file", metavar="NAME|FILE", help="a sweep that ships with ablate, or a path")
    parser.add_argument("overrides", nargs="*", help=f"for every arm; or the file's own {', '.join(SETTINGS)}")
    parser.add_argument("--final", action="store_true", help="judge once more, on fresh seeds and unseen held-out text")
    add_dry_run_flags(parser)
    add_config_flags(parser)
    args = parser.parse_intermixed_args(arguments)
    dry_run = DryRun.asked(args.dry_run, args.json, args.devices)
    request = SweepRequest(args.file, args.overrides, command, args.final, args.config_dir, args.config_name)
    conclude(lambda: requested_sweep(request, dry_run), as_json=args.json)


def conclude(train: Callable[[], "Concluded | None"], *, as_json: bool) -> None:
    """With --json the report is printed, also where some runs failed."""
    concluded = None
    try:
        concluded = train()
    except RunFailed as failure:
        concluded = getattr(failure, "concluded", None)
        raise
    finally:
        if as_json and concluded:
            print_json(concluded.findings.model_dump(mode="json") | {"path": str(concluded.folder.path)})
