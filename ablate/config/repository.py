"""Hydra's config files, each read once, and beside them the options that plug-ins define."""

import copy
from typing import Any, Self

from hydra._internal.config_repository import ConfigRepository
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from ablate.config.overrides import names_a_tokenizer
from ablate.spec import GROUPS, Option, Spec, is_built_in


class Repository(ConfigRepository):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.files: dict[str, ConfigResult | None] = {}
        self.groups: dict[str, bool] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def load_config(self, config_path: str) -> ConfigResult | None:
        group, _, option = config_path.partition("/")
        if group == "tokenizer" and names_a_tokenizer(option):
            named = copy.deepcopy(self.load_config("tokenizer/pretrained"))
            assert named is not None
            OmegaConf.update(named.config, "name", option)
            return named
        if part := plugged_in(group).get(option):
            return ConfigResult("plug-in", config_path, OmegaConf.create(self._defaults(part)), {"package": None}, [])
        if config_path not in self.files:
            self.files[config_path] = super().load_config(config_path)
        return self.files[config_path]

    def group_exists(self, config_path: str) -> bool:
        if config_path not in self.groups:
            self.groups[config_path] = super().group_exists(config_path)
        return self.groups[config_path]

    def config_exists(self, config_path: str) -> bool:
        group, _, option = config_path.partition("/")
        return option in plugged_in(group) or super().config_exists(config_path)

    def get_group_options(self, group_name: str, results_filter: ObjectType | None = ObjectType.CONFIG) -> list[str]:
        more = plugged_in(group_name) if results_filter == ObjectType.CONFIG else {}
        return sorted({*super().get_group_options(group_name, results_filter), *more})

    def _defaults(self, part: type[Option]) -> dict[str, Any]:
        """The class's own, and for what it inherits from one of ablate's options, that option's file."""
        parent = next(cls for cls in part.__mro__ if is_built_in(cls) and issubclass(cls, Option))
        file = self.load_config(f"{part.group}/{parent.kind}") if hasattr(parent, "kind") else None
        inherited: Any = OmegaConf.to_container(file.config) if file else {}
        values: dict[str, Any] = {"kind": part.kind}
        for name, field in part.model_fields.items():
            default = "???" if field.is_required() else field.get_default(call_default_factory=True)
            if name in inherited and field.default == parent.model_fields[name].default:
                default = inherited[name]
            values[name] = default.dump() if isinstance(default, Spec) else default
        return values


def plugged_in(group: str) -> dict[str, type[Option]]:
    return {kind: option for kind, option in GROUPS.get(group, {}).items() if not is_built_in(option)}
