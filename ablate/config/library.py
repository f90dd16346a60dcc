"""The config files on the search path, and which of them some choices select."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra._internal import defaults_list as hydra_lists
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import GroupDefault, InputDefault, ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ablate.config import overrides
from ablate.config.bundled import bundled
from ablate.config.layers import ConfigFile, Layers, Values, applicable, check_file, own_groups
from ablate.config.repository import Repository, plugged_in
from ablate.errors import UsageError
from ablate.paths import user_path
from ablate.spec import key_of, show


class Library(ConfigLoaderImpl):
    """Hydra's own loader, over a repository that reads each file once."""

    repository: Repository

    def __init__(self, config_dir: str | None, config_name: str, lines: Sequence[str]) -> None:
        search_path = create_config_search_path(f"file://{bundled('conf')}")
        if config_dir:
            if not user_path(config_dir).is_dir():
                raise UsageError(f"--config-dir {config_dir}: no such folder.")
            folder = f"file://{user_path(config_dir).absolute()}"
            search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = Repository(search_path)
        self.config_name = config_name
        self._files: dict[tuple[str | None, str | None], ConfigFile] = {}
        self._layers: dict[tuple[object, ...], Layers] = {}
        self._extend_search_path(lines)

    def __getstate__(self) -> dict[str, Any]:
        """A launcher may send it to a process that has not loaded the plug-ins, whose classes key the cache."""
        return self.__dict__ | {"_layers": {}}

    def _extend_search_path(self, lines: Sequence[str]) -> None:
        """Add the folders of `hydra.searchpath`, from the overrides or else from the primary config."""
        primary = self.repository.load_config(self.config_name)
        more = OmegaConf.select(primary.config, "hydra.searchpath") if primary else None
        for line in (line for line in lines if key_of(line) == "hydra.searchpath"):
            more = overrides.parse(line).value()
        if isinstance(more, str) or not isinstance(more, Sequence | None):
            raise UsageError("hydra.searchpath takes a list, as in 'hydra.searchpath=[file:///my/conf]'.")
        for path in more or []:
            self.config_search_path.prepend("hydra.searchpath", str(path), SearchPathQuery(provider="schema"))
        self.repository = Repository(self.config_search_path)
        for source in self.repository.get_sources():
            if source.provider == "hydra.searchpath" and not source.available():
                raise UsageError(f"hydra.searchpath: there is no {source.full_path()}.")

    def _process_config_searchpath(self, *arguments: object) -> None:
        """The search path is whole from the start."""

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Load only a file's settings for Hydra, and a copy of those, since Hydra's merging changes what it is
        given."""
        if str(default.config_path).startswith("hydra/"):
            return copy.deepcopy(super()._load_single_config(default, repo))
        values = self._file(default).values
        settings = OmegaConf.create({"hydra": values["hydra"]} if "hydra" in values else {})
        return ConfigResult("file", str(default.config_path), settings, {})

    def groups(self) -> dict[str, list[str]]:
        names = self.repository.get_group_options("", ObjectType.GROUP)
        shown = [name for name in names if name != "hydra" and not name.startswith("_")]
        return {name: self.repository.get_group_options(name) for name in shown}

    def takes_one_option(self, group: str) -> bool:
        """Whether config.yaml lists the group. A user's own group is added with `+`, any number of times."""
        return group in own_groups()

    def layers(self, choices: Sequence[Override], implied: Sequence[Override] = ()) -> Layers:
        # With the options' classes, since a plug-in can be defined anew.
        key = tuple(
            (choice.input_line, plugged_in(choice.key_or_group).get(str(choice.value())))
            for choice in [*implied, *choices]
        )
        if (len(implied), *key) not in self._layers:
            self._layers[len(implied), *key] = self._select(choices, implied)
        return self._layers[len(implied), *key]

    def with_hydra_node(self, choices: Sequence[Override], parsed: Sequence[Override]) -> DictConfig:
        """Hydra's own composition, of which only the `hydra` node counts."""
        settings = [override for override in parsed if override.is_hydra_override()]
        self.validate_sweep_overrides_legal(settings, RunMode.MULTIRUN, from_shell=True)
        lines = [str(override.input_line) for override in [*self._for_hydra(choices), *settings]]
        with _quick_defaults_lists():
            config = ConfigLoaderImpl.load_configuration(self, self.config_name, lines, RunMode.MULTIRUN)
        config.hydra.overrides.task = [override.input_line for override in parsed if not override.is_hydra_override()]
        return config

    def _select(self, choices: Sequence[Override], implied: Sequence[Override]) -> Layers:
        for_hydra = self._for_hydra([*implied, *choices])
        with _quick_defaults_lists():
            listed = hydra_lists.create_defaults_list(self.repository, self.config_name, for_hydra, True, False)
        defaults = [default for default in listed.defaults if not str(default.config_path).startswith("hydra/")]
        options = listed.overrides.known_choices
        files = [self._file(default) for default in defaults]
        for file in files:
            check_file(file, options)
        # Adding to the tricks, or taking one away, leaves a preset's fields for the others.
        named = {choice.key_or_group for choice in choices if choice.type == OverrideType.CHANGE}
        edited = {choice.key_or_group for choice in [*implied, *choices]} - named
        tricks = [
            str(default.config_path).removeprefix("stability/")
            for default in defaults
            if str(default.config_path).startswith("stability/") and not str(default.parent).startswith("stability/")
        ]
        return Layers(applicable(files, named, edited), options, tricks)

    def _for_hydra(self, choices: Sequence[Override]) -> list[Override]:
        """The same choices, with `stability` as one list, and with a deleted group as its option `none`."""
        of_tricks = [choice for choice in choices if choice.key_or_group == "stability"]
        others = [self._without_deletion(choice) for choice in choices if choice.key_or_group != "stability"]
        if not of_tricks:
            return others
        tricks = [] if of_tricks[0].type == OverrideType.CHANGE else self.layers(others).tricks
        for choice in of_tricks:
            tricks = _tricks_after(tricks, choice)
        return [*others, overrides.parse(f"stability={show(tricks)}")]

    def _without_deletion(self, choice: Override) -> Override:
        group = choice.key_or_group
        if choice.is_add() and group in own_groups():
            raise UsageError(f"{choice.input_line}: {group} always has one option. Leave out the +.")
        if not choice.is_delete() or group not in own_groups():
            return choice
        if "none" not in self.repository.get_group_options(group):
            raise UsageError(f"{choice.input_line}: {group} cannot be turned off. Choose an option: {group}=...")
        return overrides.parse(f"{group}=none")

    def _file(self, default: ResultDefault) -> ConfigFile:
        key = (default.config_path, default.package)
        path = str(default.config_path)
        group, _, option = path.partition("/")
        if key not in self._files or option in plugged_in(group):
            loaded = super()._load_single_config(default, self.repository)
            values = cast(Values, OmegaConf.to_container(loaded.config))
            values.get(default.package or "", values).pop("defaults", None)
            overriding = [
                line for line in loaded.defaults_list or [] if isinstance(line, GroupDefault) and line.override
            ]
            chooses = frozenset(str(line.group).removeprefix("/") for line in overriding)
            self._files[key] = ConfigFile(path, default.package or "", values, chooses)
        return self._files[key]


@contextmanager
def _quick_defaults_lists() -> Iterator[None]:
    """Hydra builds a table of choices for each file's list, which takes most of its time. Only `${...}` needs it."""
    build_table = hydra_lists._create_interpolation_map
    no_table = OmegaConf.create()

    def build_if_needed(overrides: Any, defaults_list: list[InputDefault], self_added: bool) -> DictConfig:
        is_needed = any(entry.is_interpolation() for entry in defaults_list)
        return build_table(overrides, defaults_list, self_added) if is_needed else no_table

    hydra_lists._create_interpolation_map = build_if_needed
    try:
        yield
    finally:
        hydra_lists._create_interpolation_map = build_table


def _tricks_after(tricks: list[str], choice: Override) -> list[str]:
    value = choice.value()
    named = [] if value is None else [str(name) for name in (value if isinstance(value, list) else [value])]
    if choice.is_delete():
        if absent := [name for name in named if name not in tricks]:
            raise UsageError(f"{choice.input_line} deletes nothing, since {absent[0]} is not on.")
        return [name for name in tricks if named and name not in named]
    return list(dict.fromkeys([*tricks, *named] if choice.is_add() else named))
