import difflib

from hydra._internal.hydra import Hydra

from ablate.cli.arguments import parser_for
from ablate.cli.train import hydra_errors, load
from ablate.config.overrides import quote_text, quoted
from ablate.errors import UsageError
from ablate.spec import key_of, show
from ablate.sweep.file import SETTINGS, find, load_plugins, read
from ablate.sweep.task import task


def main(arguments: list[str]) -> None:
    parser = parser_for("sweep")
    parser.add_argument("file", metavar="NAME|FILE", help="a sweep that ships with ablate, or a path")
    parser.add_argument("overrides", nargs="*", help=f"for every arm; or the file's own {', '.join(SETTINGS)}")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and train nothing")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own presets and sizes")
    args = parser.parse_intermixed_args(arguments)
    if args.json and not args.dry_run:
        raise UsageError("--json goes with --dry-run. For a sweep's results: ablate report --json")
    for key in set(map(key_of, args.overrides)) - {*SETTINGS, "seed", "measure"}:
        if meant := difflib.get_close_matches(key, SETTINGS, 1, 0.75):
            raise UsageError(f"There is no key {key!r}. Did you mean {meant[0]}?")
    settings = [quoted(override) for override in args.overrides if key_of(override) in SETTINGS]
    overrides = [quote_text(override) for override in args.overrides if key_of(override) not in SETTINGS]
    path = find(args.file)
    load_plugins(path, read(path, [override for override in args.overrides if key_of(override) in SETTINGS]))
    sweeper = {"file": quoted(args.file), "settings": settings, "dry_run": args.dry_run, "json": args.json}
    overrides += ["hydra/sweeper=study", *(f"hydra.sweeper.{key}={show(value)}" for key, value in sweeper.items())]
    loader = load(args.config_dir)
    if several := [override.input_line for override in loader.parse(overrides) if override.is_sweep_override()]:
        raise UsageError(f"{several[0]} has several values. In a sweep they belong in the file, as arms or a ladder.")
    with hydra_errors():
        Hydra("ablate", loader).multirun(loader.config_name, task, [*overrides, "hydra.mode=MULTIRUN"])
