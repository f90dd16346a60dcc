from ablate.cli.arguments import parser_for, path, planned
from ablate.records.files import staged
from ablate.tables import table
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("profile", overrides=True)
    parser.add_argument("--vocab-size", type=int, metavar="N", help="train on random tokens, with no tokenizer")
    parser.add_argument("--plot", type=path, metavar="PNG", help="default: OUTPUT_DIR/profile.png")
    args = parser.parse_intermixed_args(arguments)

    from ablate.bench.operators import plot, profile_operators
    from ablate.bench.throughput import setting

    with setting(*planned(args), args.vocab_size) as chosen:
        result = profile_operators(chosen)
        target = args.plot or chosen.job()[0].spec.root / "profile.png"
    with staged(target) as draft:
        draft.write_bytes(plot(result))
    if args.json:
        print_json(result | {"plot": str(target)})
        return
    columns = {
        "operators": [row["class"] for row in result["classes"]],
        "FLOPs": [f"{row['flops_share']:.2%}" for row in result["classes"]],
        "time": [f"{row['time_share']:.1%}" for row in result["classes"]],
    }
    console.print(result["runtime"], table(columns, numeric=[False, True, True]), f"Plot: {target}", sep="\n")
