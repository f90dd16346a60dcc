"""The GPU tables of docs/performance.md, from the files that benchmarks/gpu.py writes."""

import json
from pathlib import Path

FIGURES = Path(__file__).absolute().parent / "figures"
DOCS = FIGURES.parent.parent / "docs" / "performance.md"
NULL_GPU = "null GPU"
BEGIN, END = "<!-- benchmarks/gpu.py writes these tables. -->\n", "<!-- The tables end here. -->\n"


def tests(figures):
    return f"{figures['passed']} pass, and {len(figures['failed'])} fail"


def speed(figures):
    alone = figures["alone"]
    return (
        f"{alone['tokens_per_s']:,.0f} tokens/s in {alone['peak_memory_bytes'] / 2**30:.1f} GiB, with {alone['kernel']}"
    )


def against_peers(figures):
    best = max(figures["peers"], key=lambda peer: peer["tokens_per_s"])
    missing = "".join(f"; {name} was not installed" for name in figures["missing_peers"])
    return f"{best['ablate_ratio']:.2f}x {best['peer']}{missing}"


def sweep(figures):
    busy = "the load was not read" if figures["busy_percent"] is None else f"{figures['busy_percent']:.0f}% busy"
    return f"{figures['startup_seconds'][1]:.1f} s; {busy}"


def decode(figures):
    return "; ".join(f"`{variant}` {row['decode_tokens_per_s']:,.0f}" for variant, row in figures.items())


def rate(figures):
    losses = [f"{lr:g}: {'diverged' if loss is None else f'{loss:.3f}'}" for lr, loss in figures["losses"]]
    return f"{'; '.join(losses)}; in {figures['epochs']:.2g} epochs"


def activation(figures):
    return f"In {figures['steps']} steps: {figures['answer']}"


def options(figures):
    ratios = {option: figure["tokens_per_s"] / figures["default"]["tokens_per_s"] for option, figure in figures.items()}
    slowest = sorted(set(ratios) - {"default"}, key=ratios.get)
    named = [option for index, option in enumerate(slowest) if index == 0 or ratios[option] < 0.85]
    return f"of {len(slowest)}, the slowest: {'; '.join(f'`{option}` {ratios[option]:.2f}x' for option in named)}"


ROWS = [  # the part, a figure that it must have, what it measures, the target, and how to say it
    ("tests", "passed", "`pytest -m gpu`", "all pass", tests),
    ("peers", "alone", "`size=124m`, in batches of 32", "500,000 tokens/s on an H100, in 24 GiB", speed),
    ("peers", "peers", "the same, against the best peer", "1.2x", against_peers),
    ("sweep", "startup_seconds", "a second run's first step at `size=10m`, and the load", "10 s; 90% busy", sweep),
    ("decode", "attention=mqa", "decoded tokens/s at `size=124m`, in 16 rows of 4,096", "", decode),
    ("rate", "losses", "the loss by learning rate at `size=10m`, on Python source", "", rate),
    ("activation", "answer", "`activation` at `size=10m`, on a shorter budget", "", activation),
    ("options", "default", "each option's speed at `size=124m`", "0.85x the default; T5's bias 0.6x", options),
]


def read(folder):
    """By card and part."""
    cards = {}
    for path in sorted(folder.glob("*/*.json")):
        part = json.loads(path.read_text())
        cards.setdefault(part["card"], {})[path.stem] = part
    return cards


def tables(cards):
    return "\n".join(table(card, parts) for card, parts in (cards or {"On one card": {}}).items())


def table(card, parts):
    releases = sorted({part["versions"]["torch"] for part in parts.values()})
    lines = [f"| {', torch '.join([card, *releases])} | Target | Measured |", "|---|---|---|"]
    for name, needed, what, target, describe in ROWS:
        part, measured = parts.get(name), "not measured"
        if part and needed in part["figures"]:
            measured = describe(part["figures"]) + ("" if part["complete"] else " (the part is not finished)")
        lines.append(f"| {what} | {target} | {measured} |")
    return "\n".join(lines) + "\n"


def docs_from(folder):
    cards = read(folder)
    for card, parts in cards.items():
        if card == NULL_GPU or any(part["rehearsal"] for part in parts.values()):
            raise ValueError(
                f"{folder} holds a rehearsal's figures for the {card}, which measure nothing. Delete them."
            )
    text = DOCS.read_text()
    return f"{text.partition(BEGIN)[0]}{BEGIN}{tables(cards)}{END}{text.partition(END)[2]}"


def update_docs():
    DOCS.write_text(docs_from(FIGURES))
