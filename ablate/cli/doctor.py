from typing import Any

from ablate.cli.arguments import parser_for
from ablate.errors import CheckFailed
from ablate.terminal import console, counted, print_json

_GIB = 2**30


def main(arguments: list[str]) -> None:
    parser = parser_for("doctor")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    args = parser.parse_args(arguments)

    from ablate.inspect.doctor import check_kernels, describe_machine
    from ablate.training.devices import card_obstacle, choose_device
    from ablate.training.ranks import Ranks

    device = choose_device(args.device, Ranks())
    machine, checks = describe_machine(device, args.precision), []
    if not args.json:
        _show_machine(machine)
    for check in check_kernels(device, machine["precision"]) if machine["precision"] else ():
        checks.append(check)
        if not args.json:
            outcome = f"FAILED: {check['fault']}" if check["fault"] else "agrees with the reference"
            console.print(f"{check['kernel']:14}{check['features']:24}{outcome}")
    if args.json:
        print_json(machine | {"checks": checks})
    if obstacle := card_obstacle(device):
        raise CheckFailed(obstacle)
    if failed := dict.fromkeys(check["kernel"] for check in checks if check["fault"]):
        raise CheckFailed(
            f"These kernels failed a check, and no run takes them for those features: {', '.join(failed)}."
        )


def _show_machine(machine: dict[str, Any]) -> None:
    cpu, obstacle = machine["cpu"], machine["cannot_compile"]
    lines = {
        "versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "CPU": f"{cpu['name']}, {counted(cpu['threads'], 'thread')}, {cpu['bytes'] / _GIB:.0f} GiB",
    }
    for index, card in enumerate(machine["cards"]):
        lines[f"cuda:{index}"] = f"{card['name']}, capability {card['capability']}, {card['bytes'] / _GIB:.0f} GiB"
        if card["unusable"]:
            lines[f"cuda:{index}"] += ", for which this torch has no kernels"
    if not machine["cards"]:
        lines["GPU"] = "torch sees none" if machine["cuda"] else "none, since this build of torch has no CUDA"
    lines["runs use"] = f"{machine['device']}, in {machine['precision']}" if machine["precision"] else "nothing"
    lines["compiler"] = f"none, so runs are eager: {obstacle}" if obstacle else machine["compiler"]
    lines["Triton"] = machine["triton"] or "is not installed"
    for flash in machine["flash_attn"]:
        state = flash["unusable"] or "is usable"
        lines[f"flash-attn {flash['version']}"] = f"{flash['release']} {state}" if flash["release"] else state
    lines["wandb"] = machine["wandb"]
    console.print("\n".join(f"{title:14}{text}" for title, text in lines.items()), end="\n\n")
