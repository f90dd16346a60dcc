"""From overrides to a run's values. Every route comes through here, so an override means the same on each.

Hydra parses the overrides and works out which files they choose. Each file is read once, so an edit cannot reach
the queued jobs of a sweep. Lowest first, the values come from the options' files, from what is inherited, from
the user's own files, and from the overrides.
"""

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override, OverrideType, RangeSweep
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from ablate.config import overrides
from ablate.config.editing import as_config, edited, resolved
from ablate.config.inheriting import GO_ON_TOP, Inherited, from_origin
from ablate.config.inner import with_inner_options
from ablate.config.layers import Layers, Values
from ablate.config.library import Library
from ablate.config.resolvers import own_globals
from ablate.errors import UsageError, nearest, suggest
from ablate.spec import flatten, show


class Composer:
    def __init__(
        self, config_dir: str | None = None, config_name: str | None = None, lines: Sequence[str] = ()
    ) -> None:
        """`lines` are the command's overrides, of which `hydra.searchpath` says where else to look for files."""
        with self._composing():
            self.library = Library(config_dir, config_name or "config", lines)
        self._parsed: dict[str, Override] = {}

    @classmethod
    @functools.cache
    def bundled(cls) -> Self:
        return cls()

    def groups(self) -> dict[str, list[str]]:
        return self.library.groups()

    def parse(self, lines: Sequence[str]) -> list[Override]:
        """Parse overrides, and check the options that they choose."""
        for line in lines:
            if line not in self._parsed:
                override = copy.copy(overrides.parse(line))
                override.config_loader = self.library  # for glob()
                if self._is_choice(override):
                    override = self._with_plain_choice(override)
                    self._check_options(override)
                self._parsed[line] = override
        return [self._parsed[line] for line in lines]

    def values(self, lines: Sequence[str], inherited: Inherited | None = None) -> Values:
        """One job's resolved config, as plain values."""
        with self._composing(lines):
            return resolved(self.unresolved(lines, inherited))

    def unresolved(self, lines: Sequence[str], inherited: Inherited | None = None) -> Values:
        """The same, with its interpolations as they were written."""
        parsed = [override for override in self.parse(lines) if not override.is_hydra_override()]
        edits = [override for override in parsed if not self._is_choice(override)]
        with self._composing(lines):
            ConfigLoaderImpl.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=True)
            layers = self.layers(lines)
            inherited = inherited or self._from_origin(parsed, layers)
            values = self._on_top_of(inherited, lines) if inherited else layers.values
            values, edits = with_inner_options(values, edits, self._defaults_of)
            self._check_keys(edits, values)
            return edited(values, edits)

    def shared_values(self, lines: Sequence[str]) -> Values:
        """What all runs of a multirun have in common, for a launcher's settings to refer to."""
        fixed = [override for override in self.parse(lines) if not override.is_sweep_override()]
        with self._composing():
            values = self.layers([str(override.input_line) for override in fixed]).values
            known = dict(flatten(values))
            edits = [edit for edit in fixed if edit.key_or_group in known and not self._is_choice(edit)]
            return edited(values, edits)

    def layers(self, lines: Sequence[str], implied: Sequence[str] = ()) -> Layers:
        """The files that these overrides choose. `implied` are the choices of a stored run or model."""
        with self._composing():
            return self.library.layers(self.choices(lines), self.parse(implied))

    def choices(self, lines: Sequence[str]) -> list[Override]:
        return [override for override in self.parse(lines) if self._is_choice(override)]

    def hydra_settings(self, lines: Sequence[str]) -> DictConfig:
        """A config whose `hydra` node is what Hydra makes of these overrides."""
        fixed = [choice for choice in self.choices(lines) if not choice.is_sweep_override()]
        with self._composing():
            return self.library.with_hydra_node(fixed, self.parse(lines))

    def _on_top_of(self, inherited: Inherited, lines: Sequence[str]) -> Values:
        chosen = {choice.key_or_group for choice in self.choices(lines) if choice.type == OverrideType.CHANGE}
        for file in inherited.asking(self.layers(lines)):
            chosen |= file.chooses
        for group, none in GO_ON_TOP.items():
            if f"{group}={self.layers(lines).options.get(group)}" in inherited.holds:  # naming it again changes nothing
                lines = [*lines, f"{group}={none}"]
        return inherited.beneath(self.layers(lines, inherited.choices(chosen)), self._defaults_of)

    def _defaults_of(self, group: str, option: str) -> Values:
        files = self.layers([f"{group}={overrides.quoted(option)}"]).files
        return cast(Values, Layers([file for file in files if file.group == group], {}, []).values[group])

    def _from_origin(self, parsed: Sequence[Override], layers: Layers) -> Inherited | None:
        edits = [override for override in parsed if override.key_or_group == "init_from"]
        if not edits and not layers.values.get("init_from"):
            return None
        if (name := as_config(edited(layers.values, edits)).init_from) is None:
            return None
        asked = [override.key_or_group for override in parsed]
        for file in (file for file in layers.files if file.is_users):
            asked += [*file.chooses, *dict(flatten(file.values))]
        return from_origin(str(name), asked, layers.options.get("preset"))

    @contextmanager
    def _composing(self, lines: Sequence[str] | None = None) -> Iterator[None]:
        def hydra_setting(key: str) -> Any:
            if key in ("job.num", "job.id", "runtime.output_dir"):
                raise UsageError(f"${{hydra:{key}}} has no value, since a run's config is fixed before it is launched.")
            value = OmegaConf.select(self.hydra_settings(lines or []).hydra, key, default=_NOTHING)
            if value is _NOTHING:
                raise UsageError(f"${{hydra:{key}}}: Hydra has no such setting.")
            return value

        with hydra_errors(), own_globals(None if lines is None else hydra_setting):
            yield

    def _is_choice(self, override: Override) -> bool:
        key = override.key_or_group
        if "." in key or override.is_hydra_override() or isinstance(override.value(), dict):
            return False
        return self.library.repository.group_exists(key)

    def _with_plain_choice(self, choice: Override) -> Override:
        """`norm=${oc.env:NORM}` as the option that it names."""
        value = choice.value()
        if not (isinstance(value, str) and "${" in value):
            return choice
        with self._composing():
            option = OmegaConf.to_container(OmegaConf.create({"option": value}), resolve=True)["option"]  # type: ignore[index, call-overload]
        return overrides.parse(f"{choice.get_key_element()}={show(option)}")

    def _check_options(self, choice: Override) -> None:
        group = choice.key_or_group
        options = self.library.repository.get_group_options(group)
        if choice.is_delete() and choice.value() is None:
            return
        if choice.is_interval_sweep() or isinstance(choice.value(), RangeSweep):
            raise UsageError(f"{choice.input_line}: {group} takes options, not numbers. {suggest('', options)}")
        for value in choice.sweep_iterator() if choice.is_sweep_override() else [choice.value()]:
            chosen = value if isinstance(value, list) else [value]
            if isinstance(value, list) and group != "stability" and self.library.takes_one_option(group):
                raise UsageError(f"{group} takes one option, not a list. To try several: ablate -m {group}=a,b")
            names = [str(getattr(option, "text", option)) for option in chosen]
            for name in names:
                if name not in options and not (group == "tokenizer" and overrides.names_a_tokenizer(name)):
                    raise UsageError(f"{group} has no option {name!r}. {suggest(name, options)}")
            if "none" in names and len(names) > 1:
                raise UsageError(f"{choice.input_line}: none cannot be combined with other options.")

    def _check_keys(self, edits: Sequence[Override], values: Values) -> None:
        for edit in edits:
            keys = [edit.key_or_group]
            if isinstance(edit.value(), dict) and not edit.is_add() and not edit.is_force_add():
                keys += dict(flatten(cast(Values, edit.value()), f"{edit.key_or_group}."))
            for key in keys:
                if not _has_key(values, key):
                    raise UsageError(self._why_unknown(key, values))

    def _why_unknown(self, key: str, values: Values) -> str:
        groups, group = self.groups(), key.partition(".")[0]
        if isinstance(values.get(group), dict):
            holders = [name for name in groups.get(group, []) if self._option_has(group, name, key)]
            if holders:
                chosen = values[group].get("kind", f"[{','.join(values[group])}]")
                return f"{group}={chosen} has no {key}. It belongs to {group}={' or '.join(holders)}."
        names = {*groups, *(leaf for leaf, _ in flatten(values) if not leaf.endswith(".kind"))}
        same_leaf = [name for name in sorted(names) if name.endswith(f".{key.rpartition('.')[2]}")]
        return f"There is no key or group {key!r}. {nearest(key, same_leaf or names, cutoff=0)}"

    def _option_has(self, group: str, option: str, key: str) -> bool:
        return self.library.takes_one_option(group) and _has_key(self.layers([f"{group}={option}"]).values, key)


_NOTHING = object()


def _has_key(values: Any, key: str) -> bool:
    if key.rpartition(".")[0] == overrides.NAMED_BY_THE_USER:
        return True
    for name in key.split("."):
        if not isinstance(values, dict):
            return isinstance(values, list)  # then the rest is an index, which OmegaConf checks
        if name not in values:
            return False
        values = values[name]
    return True


@contextmanager
def hydra_errors() -> Iterator[None]:
    """Report what Hydra and OmegaConf refuse as the user's mistake."""
    try:
        yield
    except InterpolationResolutionError as error:
        cause = str(error).splitlines()[0].removeprefix("UsageError raised while resolving interpolation: ")
        raise UsageError(f"{error.full_key}: {cause}" if error.full_key else cause) from None
    except (HydraException, OmegaConfBaseException) as error:
        message = f"{error} {error.__cause__ or ''}".partition("Config search path")[0].strip()
        if re.search(r"Could not override '\w+@", message):
            message += "\nIf so, make the file's first line: # @package _global_"
        raise UsageError(message) from None
