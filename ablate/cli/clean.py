from collections.abc import Sequence

from ablate.archive.cleaning import USUAL_KINDS, Item, Kind, carry_out, plan_cleaning
from ablate.cli.arguments import parser_for
from ablate.errors import UsageError, suggest
from ablate.records.sweep_folder import output_folder
from ablate.tables import table
from ablate.terminal import console, count, counted, print_json, printable

_TITLES: dict[Kind, str] = {
    "stale": "stale runs",
    "failed": "failed runs",
    "unused": "runs that no sweep uses",
    "checkpoints": "checkpoints of runs that are done",
    "caches": "prepared data",
}
_MOST_NAMED = 10


def main(arguments: list[str]) -> None:
    parser = parser_for("clean", folder=True)
    parser.allow_abbrev = False
    parser.add_argument("--yes", action="store_true", help="remove it")
    parser.add_argument("--unused", action="store_true", help="also the finished runs that no sweep uses")
    parser.add_argument("--only", metavar="KIND,...", help=f"of {', '.join(USUAL_KINDS)}")
    args = parser.parse_args(arguments)
    names = USUAL_KINDS if args.only is None else args.only.split(",")
    if unknown := [name for name in names if name not in USUAL_KINDS]:
        raise UsageError(f"--only has no kind {unknown[0]!r}. {suggest(unknown[0], USUAL_KINDS)}")
    kinds = [kind for kind in _TITLES if kind in names or (kind == "unused" and args.unused)]
    root = output_folder(args.dir, allowed="an output folder").root
    plan = plan_cleaning(root, kinds)
    items = carry_out(root, plan) if args.yes else plan.items
    if len(items) < len(plan.items):
        plan.notes.append(f"{counted(len(plan.items) - len(items), 'item')} came into use meanwhile, and stayed.")
    size = sum(item.bytes for item in items)
    if args.json:
        listed = [{"kind": item.kind, "path": str(item.path), "bytes": item.bytes} for item in items]
        print_json({"removed": args.yes, "bytes": size, "items": listed, "notes": plan.notes})
        return
    for kind in kinds:
        _show(kind, [item for item in items if item.kind == kind], root=str(root))
    for note in plan.notes:
        console.print(printable(note))
    if not items:
        console.print("There is nothing to free.")
    elif args.yes:
        console.print(f"Freed {count(size)}B.")
    else:
        console.print(f"This would free {count(size)}B. Nothing is removed without --yes.")


def _show(kind: Kind, items: Sequence[Item], root: str) -> None:
    if not items:
        return
    largest = sorted(items, key=lambda item: -item.bytes)[:_MOST_NAMED]
    names = [printable(str(item.path.relative_to(root))) for item in largest]
    sizes = [f"{count(item.bytes)}B" for item in largest]
    if rest := len(items) - len(largest):
        names.append(f"{rest:,} more, which --json lists")
        sizes.append("")
    total = f"{count(sum(item.bytes for item in items))}B"
    console.print(table({f"{_TITLES[kind]}: {len(items):,}": names, total: sizes}, numeric=[False, True]), end="\n\n")
