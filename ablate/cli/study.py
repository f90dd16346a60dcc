import difflib

from ablate.cli.arguments import add_config_flags, parser_for
from ablate.config.application import open_application
from ablate.config.overrides import quote_text
from ablate.errors import UsageError
from ablate.spec import key_of
from ablate.study.commands import sweep
from ablate.study.file import SETTINGS


def main(arguments: list[str], command: str) -> None:
    parser = parser_for("sweep")
    parser.add_argument("file", metavar="NAME|FILE", help="a sweep that ships with ablate, or a path")
    parser.add_argument("overrides", nargs="*", help=f"for every arm; or the file's own {', '.join(SETTINGS)}")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and train nothing")
    add_config_flags(parser)
    args = parser.parse_intermixed_args(arguments)
    if args.json and not args.dry_run:
        raise UsageError("--json goes with --dry-run. For a sweep's results: ablate report --json")
    for key in set(map(key_of, args.overrides)) - {*SETTINGS, "seed", "measure"}:
        if meant := difflib.get_close_matches(key, SETTINGS, 1, 0.75):
            raise UsageError(f"There is no key {key!r}. Did you mean {meant[0]}?")
    settings = [override for override in args.overrides if key_of(override) in SETTINGS]
    overrides = [quote_text(override) for override in args.overrides if key_of(override) not in SETTINGS]
    with open_application(args.config_dir, args.config_name, overrides) as application:
        sweep(application, args.file, settings, command, args.dry_run, args.json)
