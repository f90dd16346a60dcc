import logging

from ablate.cli.arguments import parser_for, path
from ablate.errors import UsageError
from ablate.records.files import staged
from ablate.terminal import console, print_json

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = parser_for("export", run=True)
    parser.add_argument("dir", type=path, metavar="DIR", help="a new or empty folder")
    args = parser.parse_intermixed_args(arguments)
    if args.dir.exists() and (not args.dir.is_dir() or any(args.dir.iterdir())):
        raise UsageError(f"{args.dir} exists and is not empty. Name a new folder.")

    from ablate.hf.export_tokens import ExportedTokens
    from ablate.hf.exporting import export
    from ablate.jobs.opening import codec_of, open_origin

    origin = open_origin(args.run)
    tokens = ExportedTokens(codec_of(origin), origin.special_tokens(), origin.architecture.vocab_size, origin.is_run)
    if tokens.codec and not tokens.own and not origin.is_run:
        log.warning("This import holds no special tokens or chat template. To export them, import the model again.")
    with staged(args.dir.resolve()) as draft:
        exported = export(origin.model(), tokens, draft)
    if args.json:
        print_json({"path": str(args.dir), "family": exported.family, "logit_error": exported.logit_error})
    else:
        console.print(f"Wrote {args.dir}, which AutoModelForCausalLM loads as {exported.family}.")
        console.print(f"Loaded again, its logits are the model's to within {exported.logit_error:.0e} of their size.")
