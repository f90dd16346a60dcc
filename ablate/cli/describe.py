from ablate.cli.arguments import parser_for, planned
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("describe", overrides=True)
    parser.add_argument("--vocab-size", type=int, metavar="N", help="in place of the tokenizer's")
    args = parser.parse_intermixed_args(arguments)

    from ablate.inspect.describe import describe, stack

    described = describe(*planned(args), args.vocab_size)
    if args.json:
        print_json(described)
        return
    figures = {key: value for key, value in described.items() if key not in ("embedding", "layers", "head")}
    lines = [(key, value if isinstance(value, str) else f"{round(value, 3):,}") for key, value in figures.items()]
    console.print("\n".join(f"{key:22}{text}".rstrip() for key, text in [*stack(described), ("", ""), *lines]))
