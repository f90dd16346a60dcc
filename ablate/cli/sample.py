import itertools
import math

from ablate.cli.arguments import parser_for
from ablate.errors import UsageError
from ablate.terminal import print_json, printable


def main(arguments: list[str]) -> None:
    parser = parser_for("sample", run=True)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="default: the start of a document")
    parser.add_argument("--tokens", type=int, metavar="N", help="the most to add; default: 200, or what fits")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest; default: 0.8")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw only among the K likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_intermixed_args(arguments)
    if any(number is not None and not 1 <= number <= 2**24 for number in (args.tokens, args.top_k)):
        raise UsageError("--tokens and --top-k should be from 1 to 2^24.")
    if not (0 <= args.temperature < math.inf and 0 <= args.seed < 2**63):
        raise UsageError("--temperature and --seed should be 0 or more.")

    from ablate.jobs.opening import codec_of, open_origin
    from ablate.model.decoding import generate
    from ablate.training.devices import choose_device
    from ablate.training.ranks import Ranks

    origin = open_origin(args.run)
    if (codec := codec_of(origin)) is None:
        raise UsageError(f"{args.run} has no tokenizer, so there is no way from text to its tokens.")
    prompt = codec.encode_prompt(args.prompt, as_published=not origin.is_run)
    model = origin.model().to(choose_device(args.device, Ranks()))
    # By default it stays within the context that it was trained at.
    room = model.architecture.seq_len + 1 - len(prompt)
    least = 1 if model.longest else 32
    count = args.tokens or min(200, max(room, least))
    drawn = generate(model, prompt, count, args.temperature, args.top_k, args.seed, codec.vocab_size)
    special = origin.special_tokens()
    ends = {codec.separator, *(special.end_ids if special else [])}
    tokens = list(itertools.takewhile(lambda token: token not in ends, drawn))
    text = codec.show(prompt + tokens, "")[len(codec.show(prompt, "")) :]
    if args.json:
        print_json({"prompt": args.prompt, "text": text, "tokens": tokens})
    else:
        print(printable(args.prompt + text))
