"""Which files some choices select, and in what order they merge.

Hydra's own answer takes 30 ms, nearly all of it to prepare for a `${...}` in each file's defaults list, and a
multirun can ask a thousand times. So ordinary lists are followed here, with Hydra's own entries and overrides.
Hydra answers for the others: those with a deletion or a mistake.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import Overrides, create_defaults_list
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault, ResultDefault
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf


@dataclass(frozen=True)
class DefaultsList:
    files: list[ResultDefault]  # the lowest first
    options: dict[str, str | None]  # the choice in each group


def defaults_list(repository: IConfigRepository, config_name: str, choices: Sequence[Override]) -> DefaultsList:
    """A run's own files, without those of Hydra's groups."""
    overrides = Overrides(repository, list(choices))
    primary = ConfigDefault(path=config_name, primary=True)
    primary.update_parent("", "")
    try:
        files = _Walk(repository, overrides).follow(primary, parent=None)
        if overrides.deletions or not all(override.used for override in overrides.override_metadata.values()):
            raise _NotOrdinary
    except _NotOrdinary:
        listed = create_defaults_list(repository, config_name, list(choices), prepend_hydra=True, skip_missing=False)
        files = listed.defaults
        overrides = listed.overrides
    own_files = [file for file in files if not str(file.config_path).startswith("hydra/")]
    return DefaultsList(own_files, overrides.known_choices)


class _NotOrdinary(Exception):
    pass


@dataclass(frozen=True)
class _Walk:
    repository: IConfigRepository
    overrides: Overrides
    may_override: bool = True  # which a file that an interpolation names may not

    def follow(self, entry: InputDefault, parent: str | None) -> list[ResultDefault]:
        """The file that an entry of `parent`'s list names, among the files that its own list names."""
        is_repeated = isinstance(entry, GroupDefault) and entry.get_override_key() in self.overrides.known_choices
        if is_repeated or entry.is_missing():
            raise _NotOrdinary
        self.overrides.set_known_choice(entry)
        if entry.get_name() is None:
            return []
        path = entry.get_config_path()
        loaded = self.repository.load_config(path)
        if loaded is None and entry.is_optional():
            return []
        if loaded is None:
            raise _NotOrdinary
        entry.set_package_header(loaded.header["package"])
        file = ResultDefault(path, parent, entry.get_final_package(), primary=entry.primary)

        children = _entries(loaded.defaults_list or [])
        if entry.primary:
            children += self.overrides.append_group_defaults
        for child in children:
            child.update_parent(entry.get_group_path(), file.package)
            if isinstance(child, GroupDefault) and child.override:
                if not self.may_override:
                    raise _NotOrdinary
                if not child.get_group_path().startswith("hydra/"):
                    self.overrides.add_override(path, child)
        return self._follow_list([child for child in children if not child.is_override()], file)

    def _follow_list(self, entries: Sequence[InputDefault], file: ResultDefault) -> list[ResultDefault]:
        """From the last entry, so that a file's overrides are known before the groups above it are reached."""
        parts: list[list[ResultDefault]] = []
        interpolations = {}  # by their place in `parts`, to be followed once the other choices are known
        for written in reversed(entries):
            for entry in reversed(_chosen(written, self.overrides)):
                if entry.is_self():
                    parts.append([file])
                elif entry.is_interpolation():
                    interpolations[len(parts)] = entry
                    parts.append([])
                else:
                    parts.append(self.follow(entry, file.config_path))
        if interpolations:
            known_choices = OmegaConf.create(self.overrides.known_choices)
            for place, entry in interpolations.items():
                entry.resolve_interpolation(known_choices)
                parts[place] = replace(self, may_override=False).follow(entry, file.config_path)
        return [listed for part in reversed(parts) for listed in part]


def _entries(written: Sequence[InputDefault]) -> list[InputDefault]:
    """A copy of a file's list, in which the file itself has a place."""
    entries = [copy.copy(entry) for entry in written]
    selves = [entry for entry in entries if entry.is_self()]
    are_overrides = [entry.is_override() for entry in entries if not entry.is_self()]
    overrides_come_last = are_overrides == sorted(are_overrides)
    if len(selves) > 1 or not overrides_come_last:
        raise _NotOrdinary
    return entries if selves else [*entries, ConfigDefault(path="_self_")]


def _chosen(entry: InputDefault, overrides: Overrides) -> list[InputDefault]:
    """An entry after the overrides. One that holds several options, as `stability` does, gives an entry for each."""
    if not isinstance(entry, GroupDefault):
        return [entry]
    overrides.override_default_option(entry)
    if not entry.is_options():
        return [entry]
    options: list[InputDefault] = []
    for name in entry.get_options():
        if "${" in name:
            raise _NotOrdinary
        option = ConfigDefault(path=f"{entry.group}/{name}", package=entry.package, optional=entry.optional)
        option.update_parent(entry.parent_base_dir, entry.parent_package)
        options.append(option)
    return options
