from ablate.cli.arguments import parser_for, planned
from ablate.records.run import RunFolder
from ablate.terminal import print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("fork", run=True, overrides=True)
    parser.add_argument("--step", type=int, metavar="N", help="0, or a kept checkpoint; default: the last healthy one")
    args = parser.parse_intermixed_args(arguments)
    folder = RunFolder.open(args.run)

    from ablate.config.forking import forked
    from ablate.execute.run import run

    planner, overrides = planned(args)
    step = folder.last_checkpoint_before(folder.record().first_sign_of_divergence) if args.step is None else args.step
    made, record = run(forked(planner, folder, step, overrides))
    if args.json:
        print_json(record.model_dump() | {"path": str(made.path)})
