"""Hydra's config loader, extended in five ways.

Each file is read once, so an edit cannot reach the queued jobs of a sweep. Replacing a group drops the
preset's fields for it. Mistakes name the nearest valid choice. And a job's values come without composing
Hydra's own settings, once for each choice of groups. `init_from` brings its model's settings.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ablate import plugins
from ablate.config import resolvers
from ablate.config.bundled import bundled
from ablate.config.inheriting import as_overrides, from_origin
from ablate.config.overrides import names_a_tokenizer
from ablate.config.repository import Repository, plugged_in
from ablate.errors import UsageError, nearest, suggest
from ablate.spec import flatten

resolvers.register()

_REQUEUES = 100  # at Slurm's time limit; submitit's own default is to give up


class Loader(ConfigLoaderImpl):
    def __init__(self, config_dir: Path | None = None, config_name: str = "config") -> None:
        version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(f"file://{bundled('conf')}")
        if config_dir is not None:
            search_path.prepend("command-line", f"file://{config_dir}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = Repository(search_path)
        self.config_name = config_name
        self._replaced: set[str] = set()
        self._parsed: dict[str, Override] = {}
        self._files: dict[tuple[str | None, str | None], dict[str, Any]] = {}
        self._composed: dict[tuple[object, ...], dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """submitit sends the loader to each job, and the plug-ins go with it."""
        return self.__dict__ | {"plugins": plugins.loaded(), "_composed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for plugin in state.pop("plugins"):
            plugins.activate(plugin)
        self.__dict__ |= state

    @classmethod
    @functools.cache
    def bundled(cls) -> Self:
        return cls()

    def groups(self) -> dict[str, list[str]]:
        names = [name for name in self.list_groups("") if name != "hydra" and not name.startswith("_")]
        return {name: self.repository.get_group_options(name) for name in sorted(names)}

    def parse(self, lines: Sequence[str]) -> list[Override]:
        """Parse overrides, and check the options that they choose."""
        for line in lines:
            if line not in self._parsed:
                try:
                    override = OverridesParser.create(self).parse_override(line)
                except (OverrideParseException, HydraException) as error:
                    reason = str(error).splitlines()[0]
                    if line.partition("=")[0].endswith("*"):
                        reason = "*= works only in a sweep file's arms and rungs."
                    raise UsageError(f"{line!r} is not an override of the form key=value: {reason}") from None
                override.config_loader = self  # for glob()
                if self.is_group(override) and not override.is_hydra_override():
                    self._check_options(override)
                self._parsed[line] = override
        return [self._parsed[line] for line in lines]

    def is_group(self, override: Override) -> bool:
        key = override.key_or_group
        return "." not in key and self.repository.group_exists(key) and not isinstance(override.value(), dict)

    def on_top_of(self, inherited: Mapping[str, Any], lines: Sequence[str]) -> list[str]:
        """Overrides for a dumped spec with these applied. A replaced option keeps the fields that it shares."""
        choices, fields = as_overrides(inherited)
        own = [override for override in self.parse(lines) if self.is_group(override)]
        kept = [line for group, line in choices.items() if group not in _replaced_groups(own)]
        known = dict(flatten(self._compose([*self.parse(kept), *own])))
        return [*kept, *(line for key, line in fields.items() if key in known), *lines]

    def _expanded(self, lines: Sequence[str]) -> list[str]:
        named = [it for it in self.parse(lines) if it.key_or_group == "init_from" and not it.is_sweep_override()]
        if not named or named[-1].value() is None:
            return list(lines)
        return self.on_top_of(from_origin(str(named[-1].value()), lines), lines)

    def values(self, lines: Sequence[str]) -> dict[str, Any]:
        """One job's resolved config, as plain values."""
        overrides = [override for override in self.parse(self._expanded(lines)) if not override.is_hydra_override()]
        try:
            self.validate_sweep_overrides_legal(overrides, RunMode.RUN, from_shell=True)
            composed = self._compose([override for override in overrides if self.is_group(override)])
            changes = [override for override in overrides if not self.is_group(override)]
            for override in changes:
                self._check_key(override.key_or_group, composed)
            config = OmegaConf.create(composed)
            OmegaConf.set_struct(config, True)
            self._apply_overrides_to_config(changes, config)
            return plain(config)
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(f"{error} {error.__cause__ or ''}".strip()) from None

    def _compose(self, choices: list[Override]) -> dict[str, Any]:
        # By their classes, since a plug-in can be defined anew.
        key = tuple((it.input_line, plugged_in(it.key_or_group).get(str(it.value()))) for it in choices)
        if key not in self._composed:
            listed = create_defaults_list(self.repository, self.config_name, choices, True, skip_missing=False)
            self._replaced, merged = _replaced_groups(choices), dict[str, Any]()
            for default in listed.defaults:
                if not str(default.config_path).startswith("hydra/"):
                    merged = _merge(merged, self._without_replaced(default, self._file(default)))
            self._composed[key] = {key: value for key, value in merged.items() if key != "hydra"}
        return self._composed[key]

    def _file(self, default: ResultDefault) -> dict[str, Any]:
        key = default.config_path, default.package
        group, _, option = str(default.config_path).partition("/")
        if key not in self._files or option in plugged_in(group):
            loaded = super()._load_single_config(default, self.repository).config
            values = self._files[key] = cast(dict[str, Any], OmegaConf.to_container(loaded))
            values.get(default.package or "", values).pop("defaults", None)
        return self._files[key]

    def _without_replaced(self, default: ResultDefault, values: dict[str, Any]) -> dict[str, Any]:
        if not str(default.config_path).startswith("preset/"):
            return values
        return {key: value for key, value in values.items() if key == "preset" or key not in self._replaced}

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded = copy.deepcopy(super()._load_single_config(default, repo))
        if str(default.config_path).startswith("preset/"):
            values = self._without_replaced(default, self._file(default))
            loaded.config = OmegaConf.create(values)
        return loaded

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed = OverridesParser.create(self).parse_overrides(overrides)
        applied = overrides if run_mode == RunMode.MULTIRUN else self._expanded(overrides)
        self._replaced = _replaced_groups([override for override in parsed if self.is_group(override)])
        if run_mode == RunMode.MULTIRUN:
            # A multirun's own config has the default option of each swept group, which may lack a field that
            # all the swept options have, as in `pattern=sliding,chunked pattern.window=8`.
            applied = [str(it.input_line) for it in parsed if it.is_hydra_override() or "." not in it.key_or_group]
            for override in (it for it in parsed if "." not in it.key_or_group and not it.is_hydra_override()):
                self._check_key(override.key_or_group, self._compose([]))
        config = super().load_configuration(config_name, applied, run_mode, from_shell, validate_sweep_overrides)
        config.hydra.overrides.task = [it.input_line for it in parsed if not it.is_hydra_override()]
        if config.hydra.runtime.choices["hydra/launcher"] == "submitit_slurm" and not any(
            override.key_or_group == "hydra.launcher.max_num_timeout" for override in parsed
        ):
            config.hydra.launcher.max_num_timeout = _REQUEUES
        return config

    def _check_options(self, override: Override) -> None:
        group, options = override.key_or_group, self.repository.get_group_options(override.key_or_group)
        if override.is_delete() or (override.is_sweep_override() and not override.is_discrete_sweep()):
            return
        values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
        for value in values:
            chosen = value if isinstance(value, list) else [value]
            if isinstance(value, list) and group != "stability":
                raise UsageError(f"{group} takes one option, not a list. To try several: ablate -m {group}=a,b")
            for option in chosen:
                name = str(getattr(option, "text", option))
                if name not in options and not (group == "tokenizer" and names_a_tokenizer(name)):
                    raise UsageError(f"{group} has no option {name!r}. {suggest(name, options)}")
            if "none" in chosen and len(chosen) > 1:
                raise UsageError(f"{override.input_line}: none cannot be combined with other options.")

    def _check_key(self, key: str, composed: dict[str, Any]) -> None:
        known = [leaf for leaf, _ in flatten(composed)]
        if any(key == leaf or leaf.startswith(f"{key}.") or key.startswith(f"{leaf}.") for leaf in known):
            return
        groups, group = self.groups(), key.partition(".")[0]
        holders = [
            option
            for option in groups.get(group, [])
            if key in dict(flatten(self._compose(self.parse([f"{group}={option}"]))))
        ]
        if holders and group in composed:
            chosen = composed[group].get("kind", f"[{','.join(composed[group])}]")
            raise UsageError(f"{group}={chosen} has no {key}. It belongs to {group}={' or '.join(holders)}.")
        names = {*groups, *(leaf for leaf in known if not leaf.endswith(".kind"))}
        same_leaf = [name for name in sorted(names) if name.endswith(f".{key.rpartition('.')[2]}")]
        raise UsageError(f"There is no key or group {key!r}. {nearest(key, same_leaf or names, cutoff=0)}")


def plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _replaced_groups(choices: list[Override]) -> set[str]:
    return {choice.key_or_group for choice in choices if not choice.is_add()}


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        both_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_nested else value
    return merged
