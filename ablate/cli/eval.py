import argparse

from ablate.cli.arguments import parser_for, path
from ablate.errors import UsageError
from ablate.records.files import staged
from ablate.records.run import RunFolder
from ablate.tables import table
from ablate.terminal import console, print_json, printable


def main(arguments: list[str]) -> None:
    parser = parser_for("eval", run=True)
    parser.add_argument("--times", type=int, default=8, metavar="N", help="how many training lengths; default: 8")
    parser.add_argument(
        "--rope", default="none", choices=["none", "linear", "ntk", "yarn", "llama3"], help="rescale it"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--tasks", metavar="NAME,...", help="score on these lm-evaluation-harness tasks or task files")
    parser.add_argument("--limit", type=int, metavar="N", help="with --tasks, only the first N questions of each")
    args = parser.parse_intermixed_args(arguments)
    if args.tasks is None:
        _by_position(args)
    else:
        _on_tasks(args)


def _on_tasks(args: argparse.Namespace) -> None:
    if (args.times, args.rope) != (8, "none"):
        raise UsageError("--times and --rope have no effect with --tasks.")
    if args.limit is not None and args.limit < 1:
        raise UsageError(f"--limit {args.limit} should be at least 1.")
    names = [args.tasks] if path(args.tasks).is_file() else [name.strip() for name in args.tasks.split(",")]
    if not all(names):
        raise UsageError("--tasks takes names or files, separated by commas.")

    from ablate.inspect.scoring import score_on_tasks

    found = score_on_tasks(args.run, names, args.device, args.limit)
    if args.json:
        print_json({"tasks": found})
        return
    columns = {
        "task": list(map(printable, found)),
        "questions": [f"{score['questions']:,}" for score in found.values()],
    }
    for title, key in (("accuracy", "accuracy"), ("bits per byte", "bits_per_byte")):
        columns[title] = ["" if score[key] is None else f"{score[key]:.4f}" for score in found.values()]
    console.print(table(columns, numeric=[False, True, True, True]))


def _by_position(args: argparse.Namespace) -> None:
    if args.limit is not None:
        raise UsageError("--limit goes with --tasks.")
    if not 2 <= args.times <= 1024:
        raise UsageError(f"--times {args.times} should be from 2 to 1,024.")
    folder = RunFolder.open(args.run)
    if (record := folder.record()).status != "finished":
        raise UsageError(f"{args.run} has no final weights: its status is {record.status}.")

    from ablate.jobs.reopening import reopened
    from ablate.measures.taking import curve_name, evaluate_long
    from ablate.report.run_plots import evaluation_plot
    from ablate.tracking.mirror import mirror_curves
    from ablate.training.runtime import runtime_for_inference

    job = reopened(folder)
    runtime = runtime_for_inference(args.device, job.spec.train.precision)
    curve = evaluate_long(job, runtime, folder, record, args.times, args.rope)
    mirror_curves(job, folder, record, {curve_name(args.rope, args.times): curve})
    with staged(plot := folder.path / "eval.png") as draft:
        draft.write_bytes(evaluation_plot(folder.evaluations()))
    if args.json:
        print_json(curve.model_dump() | {"rope": args.rope, "plot": str(plot)})
        return
    by_position = curve.x_name == "position"
    places = [f"{x - curve.x[0] + 1}-{x}" if by_position else str(x) for x in curve.x]
    columns = {curve.x_name: places, curve.y_name: ["not finite" if y is None else f"{y:.4f}" for y in curve.y]}
    beyond = f" Past that the mean loss is {curve.beyond:.4f}." if curve.beyond else ""
    trained = f"It was trained up to a {curve.x_name} of {curve.trained_to}.{beyond} {curve.note}".strip()
    console.print(table(columns, numeric=[True, True]), trained, f"Plot: {plot}", sep="\n")
