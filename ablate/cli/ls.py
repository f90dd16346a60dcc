from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from ablate.archive.inventory import Kept, bytes_in, matching, runs_at
from ablate.cli.arguments import parser_for, path
from ablate.errors import UsageError
from ablate.records.sweep_folder import output_folder
from ablate.report.index import questions_in
from ablate.tables import line_width
from ablate.terminal import console, count, counted, print_json, printable

_DATE = "%Y-%m-%d %H:%M"


def main(arguments: list[str]) -> None:
    parser = parser_for("ls")
    parser.add_argument("words", nargs="*", metavar="DIR | KEY=VALUE", help="default: outputs, and every run in it")
    parser.add_argument("--sweeps", action="store_true", help="list every question with its answer")
    args = parser.parse_intermixed_args(arguments)
    has_folder = bool(args.words) and ("=" not in args.words[0] or path(args.words[0]).is_dir())
    folder, conditions = (path(args.words[0]), args.words[1:]) if has_folder else (Path("outputs"), args.words)
    if args.sweeps and conditions:
        raise UsageError(f"{conditions[0]} chooses runs, and has no effect with --sweeps.")
    if args.sweeps:
        _list_sweeps(output_folder(folder, allowed="an output folder").root, as_json=args.json)
    else:
        _list_runs(matching(runs_at(folder), conditions), as_json=args.json)


def _list_runs(runs: Sequence[Kept], *, as_json: bool) -> None:
    sizes = [bytes_in(run.folder.path) for run in runs]
    if as_json:
        keys = {"label", "status", "seed", "val_loss", "val_bits_per_byte", "overrides", "hash"}
        rows = [
            run.record.model_dump(include=keys)
            | {"path": str(run.folder.path), "date": run.date.astimezone().isoformat(timespec="seconds")}
            | {"bytes": size, "sweeps": run.sweeps, "stale": bool(run.stale), "stale_reasons": run.stale}
            for run, size in zip(runs, sizes, strict=True)
        ]
        print_json({"runs": rows})
        return
    columns = {
        "date": [run.date.strftime(_DATE) for run in runs],
        "seed": [str(run.record.seed) for run in runs],
        "loss": [run.record.status if run.record.val_loss is None else f"{run.record.val_loss:.4f}" for run in runs],
        "size": [f"{count(size)}B" for size in sizes],
        "stale": ["stale" if run.stale else "" for run in runs],
        "sweeps": [printable(",".join(run.sweeps[:2]) + (",..." if run.sweeps[2:] else "")) for run in runs],
    }
    # A run has one line, which ends with its folder's whole name, so that it can be searched and copied.
    filled = [[name, *cells] for name, cells in columns.items() if any(cells)]
    padded = [[cell.rjust(width) for cell in column] for column in filled for width in [max(map(len, column))]]
    names = ["run", *(printable(run.folder.path.name) for run in runs)] if runs else []
    for index, cells in enumerate(zip(*padded, names, strict=True)):
        console.print("  ".join(cells), style=None if index else "bold")
    console.print(f"{counted(len(runs), 'run')}, {count(sum(sizes))}B, {sum(bool(run.stale) for run in runs)} stale")


def _list_sweeps(root: Path, *, as_json: bool) -> None:
    questions = questions_in(root)[::-1]
    if as_json:
        rows = [
            {
                "name": question.folder.path.name,
                "path": str(question.folder.path),
                "question": question.question,
                "answer": question.answer,
            }
            | {
                "status": question.status,
                "date": question.date.astimezone().isoformat(timespec="seconds"),
                "error": question.error,
            }
            for question in questions
        ]
        print_json({"sweeps": rows})
        return
    for question in questions:
        status = "" if question.status == "answered" else f"  ({question.status})"
        lines = [
            Text(printable(f"{question.date.strftime(_DATE)}  {question.folder.path.name}{status}"), "dim"),
            Text(printable(question.question), "bold"),
            Text(printable(question.answer or question.error or "There is no answer yet.")),
        ]
        for line in Text("\n").join(lines).wrap(console, line_width()):
            line.rstrip()
            console.print(line)
        console.print()
    console.print(counted(len(questions), "sweep"))
