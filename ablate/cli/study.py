import difflib

from ablate.cli.arguments import add_config_flags, add_dry_run_flags, parser_for
from ablate.config.application import open_application
from ablate.config.overrides import quote_text
from ablate.errors import UsageError
from ablate.spec import key_of
from ablate.study.commands import DryRun, sweep
from ablate.study.file import SETTINGS


def main(arguments: list[str], command: str) -> None:
    parser = parser_for("sweep")
    parser.add_argument("file", metavar="NAME|FILE", help="a sweep that ships with ablate, or a path")
    parser.add_argument("overrides", nargs="*", help=f"for every arm; or the file's own {', '.join(SETTINGS)}")
    add_dry_run_flags(parser)
    add_config_flags(parser)
    args = parser.parse_intermixed_args(arguments)
    dry_run = DryRun.asked(args.dry_run, args.json, args.devices)
    for key in set(map(key_of, args.overrides)) - {*SETTINGS, "seed", "measure"}:
        if meant := difflib.get_close_matches(key, SETTINGS, 1, 0.75):
            raise UsageError(f"There is no key {key!r}. Did you mean {meant[0]}?")
    settings = [override for override in args.overrides if key_of(override) in SETTINGS]
    overrides = [quote_text(override) for override in args.overrides if key_of(override) not in SETTINGS]
    with open_application(args.config_dir, args.config_name, overrides) as application:
        sweep(application, args.file, settings, command, dry_run)
