from ablate.cli.arguments import parser_for, path
from ablate.errors import UsageError
from ablate.records.files import staged
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("export", run=True)
    parser.add_argument("dir", type=path, metavar="DIR", help="a new or empty folder")
    args = parser.parse_intermixed_args(arguments)
    if args.dir.exists() and (not args.dir.is_dir() or any(args.dir.iterdir())):
        raise UsageError(f"{args.dir} exists and is not empty. Name a new folder.")

    from ablate.hf.exporting import export
    from ablate.jobs.opening import codec_of, open_origin

    origin = open_origin(args.run)
    with staged(args.dir.resolve()) as draft:
        family = export(origin.architecture, origin.weights(), codec_of(origin), draft)
    if args.json:
        print_json({"path": str(args.dir), "family": family})
    else:
        console.print(f"Wrote {args.dir}, which AutoModelForCausalLM loads as {family}.")
