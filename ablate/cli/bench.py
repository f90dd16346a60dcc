from typing import Any

from ablate.cli.arguments import parser_for, planned
from ablate.errors import UsageError
from ablate.tables import table
from ablate.terminal import console, count, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("bench", overrides=True)
    parser.add_argument("--vocab-size", type=int, metavar="N", help="train on random tokens, with no tokenizer")
    parser.add_argument("--peers", action="store_true", help="also transformers' Llama and x-transformers")
    parser.add_argument("--all", action="store_true", help="also every option, against these overrides")
    parser.add_argument("--decode", action="store_true", help="time prefill and decoding in place of training")
    parser.add_argument("--batches", type=_sizes, metavar="N,N", help="with --decode; default: 1,16")
    parser.add_argument("--contexts", type=_sizes, metavar="N,N", help="with --decode; default: 1 and 4 train.seq_len")
    parser.add_argument("--seconds", type=float, help="how long to time each contender; default: 5")
    args = parser.parse_intermixed_args(arguments)
    others = ("peers", "all", "seconds") if args.decode else ("batches", "contexts")
    if unused := next((flag for flag in others if getattr(args, flag)), None):
        raise UsageError(f"--{unused} has no effect {'with' if args.decode else 'without'} --decode.")
    if args.decode:
        from ablate.bench.decoding import measure_decoding

        result = measure_decoding(*planned(args), args.vocab_size, args.batches or [1, 16], args.contexts)
        if args.json:
            print_json(result)
        else:
            _show_decoding(result)
        return
    if args.seconds is not None and not 0 < args.seconds < 1e6:
        raise UsageError(f"--seconds {args.seconds} should be above 0.")

    from ablate.bench.throughput import measure, setting

    with setting(*planned(args), args.vocab_size) as chosen:
        result = measure(chosen, args.seconds or 5.0, peers=args.peers, every_option=args.all)
    if args.json:
        print_json(result)
    else:
        _show(result)


def _sizes(text: str) -> list[int]:
    sizes = list(map(int, text.split(",")))
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes


def _show_decoding(result: dict[str, Any]) -> None:
    rows = result["rows"]
    columns = {
        "variant": [row["variant"] for row in rows],
        **{key: [f"{row[key]:,}" for row in rows] for key in ("context", "batch")},
        "prefill tokens/s": [f"{row['prefill_tokens_per_s']:,.0f}" for row in rows],
        "decode tokens/s": [f"{row['decode_tokens_per_s']:,.0f}" for row in rows],
        "cache bytes": [f"{row['cache_bytes']:,}" for row in rows],
        "predicted": [f"{row['predicted_cache_bytes']:,}" for row in rows],
        "FLOPs/byte": [f"{row['flops_per_byte']:.2f}" for row in rows],
    }
    console.print(result["runtime"], table(columns, numeric=[False, *[True] * 7]), *result["notes"], sep="\n")


def _show(result: dict[str, Any]) -> None:
    console.print(
        f"runtime      {result['runtime']}\n"
        f"tokens/s     {result['tokens_per_s']:,.0f}\n"
        f"utilisation  {result['utilisation']:.0%} of the {count(result['matrix_flops_per_s'])}FLOP/s that a large "
        f"matrix product reaches, at {count(result['flops_per_token'])}FLOPs per token\n"
        f"peak memory  {result['peak_memory_bytes'] / 2**30:.2f} GiB, "
        f"{result['training_memory_bytes'] / 2**30:.2f} of it for training\n"
        f"compiling    {result['compile_s']:.1f} s"
    )
    if peers := result.get("peers"):
        columns = {
            "peer": [peer["peer"] for peer in peers],
            "tokens/s": [f"{peer['tokens_per_s']:,.0f}" for peer in peers],
            "ablate is": [f"{peer['ablate_ratio']:.2f}x" for peer in peers],
        }
        console.print(table(columns, numeric=[False, True, True]))
    if options := result.get("options"):
        columns = {
            "option": [option["option"] for option in options],
            "tokens/s": [f"{option['tokens_per_s']:,.0f}" if "ratio" in option else "" for option in options],
            "of the default": [f"{option['ratio']:.2f}x" if "ratio" in option else "" for option in options],
            "per FLOP": [f"{option['ratio_per_flop']:.2f}x" if "ratio" in option else "" for option in options],
            "kernel": [option.get("kernel") or f"refused: {option['refused']}" for option in options],
        }
        console.print(table(columns, numeric=[False, True, True, True, False]))
