"""Putting the overrides of a rung or an arm on top of those below it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ablate.config.composer import Composer
from ablate.config.overrides import Changes, quote_text
from ablate.errors import UsageError
from ablate.spec import flatten, key_of, within

TOKENS_PER_PARAM = "train.tokens_per_param"


@dataclass(frozen=True)
class Stacked:
    """A config: the overrides that the user wrote, and the values that ablate has worked out on top of them."""

    overrides: list[str]
    changes: Changes = field(default_factory=dict)

    def changed(self, changes: Changes) -> "Stacked":
        return Stacked(self.overrides, {**self.changes, **changes})

    def overridden(self, overrides: Sequence[str]) -> "Stacked":
        keys = set(map(key_of, overrides))
        kept = {key: value for key, value in self.changes.items() if key not in keys}
        return Stacked([*self.overrides, *overrides], kept)

    @property
    def keys(self) -> set[str]:
        """Those that it sets."""
        return {*map(key_of, self.overrides), *self.changes}


class Stack:
    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        """`arguments` are the command line's, which nothing may silently overwrite."""
        self.composer = composer
        self.arguments = arguments

    def on_top(self, below: Stacked, added: Sequence[str]) -> Stacked:
        """`added` are an arm's or a rung's."""
        for override in added:
            self._refuse_overwriting(override)
            below = self.with_one(below, override)
        return below

    def with_one(self, below: Stacked, override: str) -> Stacked:
        if key_of(override).endswith("*"):
            return below.changed(self._multiplied(below, override))
        return below.overridden(self.checked([override]))

    def checked(self, overrides: Sequence[str]) -> list[str]:
        lines = [quote_text(override) for override in overrides]
        for override in self.composer.parse(lines):
            if override.is_hydra_override():
                raise UsageError(f"{override.input_line} belongs on the command line.")
            if override.is_sweep_override():
                raise UsageError(f"{override.input_line} has several values. Make each an arm, or use one_factor.")
        return lines

    def _multiplied(self, below: Stacked, override: str) -> Changes:
        """KEY*=FACTOR, by which a file can follow whatever size it is run at."""
        key = key_of(override).removesuffix("*")
        factor = override.partition("=")[2]
        value = dict(flatten(self.composer.values(below.overrides, changes=below.changes))).get(key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            what = "not set" if value is None else "no number"
            raise UsageError(f"{override}: {key} is {what}, so it has no multiple.")
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", factor):
            raise UsageError(f"{override}: the factor should be a number, such as 2 or 0.5.")
        product = value * float(factor)
        is_whole = isinstance(value, int) and key != TOKENS_PER_PARAM
        return {key: round(product) if is_whole else float(f"{product:.6g}")}

    def _refuse_overwriting(self, override: str) -> None:
        if self._adds_an_option(override):
            return
        key = key_of(override)
        given = {key_of(argument): argument for argument in self.arguments if not self._adds_an_option(argument)}
        if key in given and key != "seed":
            raise UsageError(f"it sets {key}, so {given[key]} on the command line would be ignored.")
        if within(key, ("output_dir", "label", "stale", "wandb", "measure", "tasks", "val_sets")):
            raise UsageError(f"{key} applies to the whole sweep, and belongs in base.")

    def _adds_an_option(self, override: str) -> bool:
        return override.startswith("+") and key_of(override) in self.composer.groups()
