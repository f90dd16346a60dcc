from ablate.cli.arguments import parser_for, planned
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    args = parser_for("prepare", overrides=True).parse_intermixed_args(arguments)
    planner, overrides = planned(args)
    corpus = planner.corpus(planner.spec(overrides))
    counts = {key: getattr(corpus, key) for key in ("documents", "bytes", "tokens", "hash", "vocab_size")}
    counts |= {"train_tokens": len(corpus.train), "scored_tokens": corpus.val_tokens, "val_hash": corpus.val_hash}
    if args.json:
        print_json(counts)
    else:
        console.print("\n".join(f"{key:14}{'unknown' if value is None else value}" for key, value in counts.items()))
