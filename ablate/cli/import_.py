import shlex
from pathlib import Path

from ablate.cli.arguments import parser_for, path
from ablate.records.files import slug
from ablate.terminal import console, print_json


def main(arguments: list[str]) -> None:
    parser = parser_for("import")
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder with config.json and safetensors")
    parser.add_argument("dir", nargs="?", type=path, metavar="DIR", help="default: outputs/models/NAME")
    args = parser.parse_intermixed_args(arguments)

    from ablate.hf.importing import Published
    from ablate.jobs.opening import import_model
    from ablate.model.cost import cost

    model = Published(args.model)
    target = args.dir or Path("outputs", "models", slug(model.folder.resolve().name if model.folder else args.model))
    import_model(model, target)
    family = model.config["model_type"]
    params = cost(model.architecture).params
    if args.json:
        print_json({"path": str(target), "family": family, "params": params, **model.architecture.dump()})
    else:
        console.print(f"Imported {args.model} ({family}, {params:,} parameters) to {target}")
        console.print(f"To train on from it: ablate {shlex.quote(f'init_from={target}')} optimizer.lr=1e-4")
