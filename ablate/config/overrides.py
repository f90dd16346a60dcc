"""Overrides as text: quoting them for Hydra's grammar, and expanding a multirun's."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override, Quote, QuotedString

from ablate.errors import UsageError
from ablate.spec import key_of

MOST_RUNS = 100_000

# Their values are text, which Hydra would otherwise refuse (~, accents, brackets) or read as a number.
_ONE_TEXT = ("output_dir", "data.cache_dir", "wandb.project", "wandb.entity", "wandb.group")
_SWEEPABLE_TEXT = (
    "data.path",
    "data.val_path",
    "data.field",
    "data.name",
    "data.subset",
    "data.revision",
    "label",
    "init_from",
    "data.split",
    "data.val_split",
    "tokenizer.name",
)


def quoted(text: str) -> str:
    """Text as an override's value, with nothing in it interpolated."""
    return _in_quotes(text.replace("${", r"\${"))


def _in_quotes(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()


def quote_text(override: str, *, multirun: bool = False) -> str:
    """Quote a path or a name for the user. In a multirun, commas separate paths unless the whole is one."""
    key, equals, value = override.partition("=")
    is_text = key_of(key) in _ONE_TEXT + _SWEEPABLE_TEXT or (key == "tokenizer" and names_a_tokenizer(value))
    if not is_text or not equals or value == "null":
        return override
    if len(value) > 1 and value[0] in "'\"" and value[-1] == value[0]:
        return override
    if value and len(value) < 255 and Path(value).expanduser().exists():
        return f"{key}={quoted(value)}"
    sweeps = multirun and key_of(key) not in _ONE_TEXT and "${" not in value
    return f"{key}={','.join(map(_in_quotes, value.split(',') if sweeps else [value]))}"


def names_a_tokenizer(option: str) -> bool:
    """`tokenizer=OWNER/MODEL` and `tokenizer=FILE.json` stand for `tokenizer=pretrained` with that name."""
    return "/" in option or option.lower().endswith(".json")


def axes(overrides: Sequence[Override]) -> dict[str, list[str]]:
    """Each key's values, as overrides. A later override of a key replaces an earlier one."""
    found: dict[str, list[str]] = {}
    for override in overrides:
        line = str(override.input_line)
        if not override.is_sweep_override():
            found[override.get_key_element()] = [line]
            continue
        if not override.is_discrete_sweep():
            raise UsageError(f"{line}: a grid takes lists and range(). An interval needs another hydra/sweeper.")
        values = list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
        if not values:
            raise UsageError(f"{line} has no values.")
        found[override.get_key_element()] = [f"{override.get_key_element()}={value}" for value in values]
    check_run_count(math.prod(map(len, found.values())))
    return found


def check_run_count(runs: int) -> None:
    if runs > MOST_RUNS:
        raise UsageError(f"This sweep has {runs:,} runs or more, and the limit is {MOST_RUNS:,}.")
