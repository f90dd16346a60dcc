"""Putting the overrides of a rung or an arm on top of those below it."""

import re
from collections.abc import Sequence

from ablate.config.composer import Composer
from ablate.config.overrides import quote_text
from ablate.errors import UsageError
from ablate.spec import flatten, key_of, within

TOKENS_PER_PARAM = "train.tokens_per_param"


class Stack:
    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        """`arguments` are the command line's, which nothing may silently overwrite."""
        self.composer, self.arguments = composer, arguments

    def on_top(self, below: list[str], added: Sequence[str]) -> list[str]:
        """`own` are an arm's or a rung's."""
        overrides = list(below)
        for override in added:
            scaled = self.scaled(overrides, override)
            overrides += [scaled] if scaled else self._not_on_the_command_line([override])
        return overrides

    def scaled(self, below: list[str], override: str) -> str | None:
        """KEY*=FACTOR as KEY=VALUE, by which a file can follow whatever size it is run at."""
        key, factor = key_of(override), override.partition("=")[2]
        if not key.endswith("*"):
            return None
        key = key.removesuffix("*")
        value = dict(flatten(self.composer.values(below))).get(key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UsageError(
                f"{override}: {key} is {'not set' if value is None else 'no number'}, so it has no multiple."
            )
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", factor):
            raise UsageError(f"{override}: the factor should be a number, such as 2 or 0.5.")
        product = value * float(factor)
        return (
            f"{key}={round(product) if isinstance(value, int) and key != TOKENS_PER_PARAM else float(f'{product:.6g}')}"
        )

    def checked(self, overrides: Sequence[str]) -> list[str]:
        lines = [quote_text(override) for override in overrides]
        for override in self.composer.parse(lines):
            if override.is_hydra_override():
                raise UsageError(f"{override.input_line} belongs on the command line.")
            if override.is_sweep_override():
                raise UsageError(f"{override.input_line} has several values. Make each an arm, or use one_factor.")
        return lines

    def _not_on_the_command_line(self, overrides: Sequence[str]) -> list[str]:
        given = {key_of(argument): argument for argument in self.arguments if not self._adds_an_option(argument)}
        for key in (key_of(override) for override in overrides if not self._adds_an_option(override)):
            if key in given and key != "seed":
                raise UsageError(f"it sets {key}, so {given[key]} on the command line would be ignored.")
            if within(key, ("output_dir", "label", "stale", "wandb", "measure", "tasks", "val_sets")):
                raise UsageError(f"{key} applies to the whole sweep, and belongs in base.")
        return self.checked(overrides)

    def _adds_an_option(self, override: str) -> bool:
        return override.startswith("+") and key_of(override) in self.composer.groups()
