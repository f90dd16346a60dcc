from typing import Any

from rich.text import Text

from ablate.cli.arguments import parser_for
from ablate.tables import table
from ablate.terminal import console, print_json

_LEGEND = (
    "* marks a choice that is not the commonest, or a figure more than 1.5 times from the median.\n"
    "pattern has a letter for each layer: G global, L windowed, C chunked, D DeltaNet, K KDA, M Mamba-2,\n"
    "and lower case with no positions. With experts, ffn_ratio is that of one."
)


def main(arguments: list[str]) -> None:
    parser = parser_for("survey")
    parser.add_argument("models", nargs="*", metavar="CONFIG_OR_MODEL", help="a config.json, a folder or a hub name")
    parser.add_argument("--config-dir", "-cd", help="a folder with your own presets")
    args = parser.parse_intermixed_args(arguments)

    from ablate.config.planner import open_planner
    from ablate.inspect.survey import survey

    result = survey(open_planner([], args.config_dir)[0], args.models)
    if args.json:
        print_json(result)
        return
    usual = result["consensus"]
    rows = [*result["presets"], {"name": "(consensus)", "model": "", "departs": [], **usual}, *result["models"]]
    columns = {key: [_cell(row, key) for row in rows] for key in ("name", *usual, "model")}
    console.print(table(columns, numeric=[False] * len(columns)), _LEGEND, sep="\n\n")
    for row in result["models"]:
        departures = [f"{key} ({_text(row[key])} for {_text(usual[key])})" for key in row["departs"]]
        console.print(f"{row['name']} departs in {', '.join(departures) or 'nothing'}.")


def _cell(row: dict[str, Any], key: str) -> Text:
    return Text(f"{_text(row[key])}*", "yellow") if key in row["departs"] else Text(_text(row[key]))


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
