"""`ablate OVERRIDES` and `ablate -m OVERRIDES`, with Hydra's own flags."""

import argparse
import os
import textwrap
from contextlib import suppress

from omegaconf import DictConfig

from ablate.cli import COMMANDS, UPLOAD_OR_DELETE
from ablate.cli.arguments import add_dry_run_flags, raise_mistakes
from ablate.config.application import Application, argument_parser, open_application
from ablate.config.composer import Composer
from ablate.config.overrides import quote_text
from ablate.errors import UsageError, nearest
from ablate.execute.hydra_task import HydraTask
from ablate.terminal import print_json
from ablate.version import __version__


def main(arguments: list[str], command: str) -> None:
    if "--version" in arguments:
        print(f"ablate {__version__}")
        return
    parser = argument_parser()
    add_dry_run_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    raise_mistakes(parser)
    args = parser.parse_intermixed_args(arguments)
    for flag in ("config_path", "experimental_rerun"):
        if getattr(args, flag):
            raise UsageError(f"--{flag.replace('_', '-')} is not supported. Add configs with --config-dir.")
    overrides = [quote_text(override, multirun=args.multirun) for override in args.overrides]
    with open_application(args.config_dir, args.config_name, overrides) as application:
        if args.help:
            print(_help(application.composer))
        elif args.hydra_help:
            application.hydra.hydra_help(application.config_name, parser, args)
        elif args.shell_completion:
            _complete(application, args.overrides)
        else:
            _run(application, args, command)


def _run(application: Application, args: argparse.Namespace, command: str) -> None:
    hydra, name, overrides = application.hydra, application.config_name, application.lines
    if overrides and "=" not in overrides[0] and not overrides[0].startswith("~"):
        raise UsageError(f"{overrides[0]!r} is neither a command nor key=value. {_advice(overrides[0])}")
    application.composer.parse(overrides)
    if args.multirun + args.run + bool(args.cfg) + bool(args.info) > 1:
        raise UsageError("Give only one of --run, --multirun, --cfg and --info.")
    is_multirun = args.multirun or (not (args.cfg or args.info) and application.asks_for_multirun)
    if (args.dry_run or args.devices is not None) and not is_multirun:
        raise UsageError("--dry-run and --devices go with -m. For one run's cost: ablate describe")
    if args.json and (args.cfg or args.info):
        raise UsageError("--cfg and --info are Hydra's, and print no JSON. For one run's cost: ablate describe --json")
    if args.info:
        hydra.show_info(args.info, name, overrides)
    elif args.cfg:
        hydra.show_cfg(name, [*overrides, *_worked_out_steps(application)], args.cfg, args.package, args.resolve)
    elif args.resolve or args.package:
        raise UsageError("--resolve and --package go with --cfg job.")
    elif is_multirun:
        from ablate.cli.study import conclude
        from ablate.study.commands import DryRun, multirun

        if args.run:
            raise UsageError("--run goes against hydra.mode=MULTIRUN. For one run, give hydra.mode=RUN.")
        dry_run = DryRun.asked(args.dry_run, args.json, args.devices)
        conclude(lambda: multirun(application, command, dry_run), as_json=args.json)
        if args.json and application.sweeper is None:  # which keeps its own results there
            print_json({"path": str(application.sweep_dir)})
    else:
        _run_once(application, as_json=args.json)


def _worked_out_steps(application: Application) -> list[str]:
    """Counting parameters needs torch, so it is done only where they set the budget."""
    if application.composer.values(application.lines)["train"]["tokens_per_param"] is None:
        return []
    from ablate.config.planner import Planner

    return [f"train.steps={Planner(application.composer).spec(application.lines).train.steps}"]


def _run_once(application: Application, *, as_json: bool) -> None:
    def task(config: DictConfig) -> float:
        folder, record = HydraTask(application.loader).train(config)
        if as_json:
            print_json(record.model_dump() | {"path": str(folder.path)})
        return record.objective

    application.run_once(task)


def _advice(word: str) -> str:
    """A command that uploads or deletes is never suggested, since a suggestion gets followed without a thought."""
    if word in ("train", "run"):
        return f"Training needs no command, so leave out {word!r}: ablate size=micro"
    question = nearest(word, COMMANDS, cutoff=0)
    is_harmless = question == nearest(word, set(COMMANDS) - set(UPLOAD_OR_DELETE), cutoff=0)
    return question if is_harmless else "`ablate --help` lists the commands."


def _complete(application: Application, query: list[str]) -> None:
    words = os.environ.get("COMP_LINE", "").split(" ")
    if query and query[0].startswith("query="):
        if len(words) == 2 and (commands := [name for name in COMMANDS if name.startswith(words[1])]):
            print(*commands, sep="\n" if query[0].endswith("fish") else " ")
        if len(words) > 2 and words[1] in COMMANDS:
            return  # the shell completes a path
    with suppress(UsageError):  # a line with a mistake in it has no completions
        application.hydra.shell_completion("config", query)


def _help(composer: Composer) -> str:
    defaults = composer.values([])
    lines = [
        "Find out whether a transformer architecture change really helps.\n",
        "Commands:",
        f"  {'ablate OVERRIDES':32}train one run",
        f"  {'ablate -m OVERRIDES':32}train every combination of comma-separated values; --dry-run shows the plan",
        *(f"  {f'ablate {name} ' + text.split(': ')[0]:32}{text.split(': ')[1]}" for name, text in COMMANDS.items()),
        "\nGroups, with the default first:",
    ]
    for group, options in composer.groups().items():
        value = defaults.get(group)
        default = value.get("kind", "none") if isinstance(value, dict) else value
        listed = ", ".join(sorted(options, key=lambda option: option != default))
        lines.append(textwrap.fill(listed, 100, initial_indent=f"  {group:16}", subsequent_indent=" " * 18))
    lines += [
        "\nExamples:",
        "  ablate preset=gemma2 position=alibi optimizer.lr=3e-3 model.n_layers=6",
        "  ablate -m norm_placement=pre,post 'stability=[],[z_loss,qk_norm]' seed=0,1,2",
        f"  {'ablate --plugin my_idea.py activation=mish':48}your own parts, with any command",
        f"  {'ablate --cfg job --resolve':48}every key, with its value",
        f"""  {'eval "$(ablate -sc install=bash)"':48}tab completion (also zsh and fish)""",
    ]
    return "\n".join(lines)
