"""Applying the overrides that set or delete a key."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from ablate.config.layers import Values
from ablate.errors import UsageError
from ablate.spec import GROUPS, Spec, show

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def edited(values: Values, edits: Sequence[Override]) -> DictConfig:
    config = OmegaConf.create(values)
    OmegaConf.set_struct(config, True)
    for edit in edits:
        if edit.is_delete():
            _turn_off(config, edit)
        else:
            ConfigLoaderImpl._apply_overrides_to_config([edit], config)
    return config


def _turn_off(config: DictConfig, deletion: Override) -> None:
    """Hydra would remove the key, and its spec would then put the default back."""
    key, line = deletion.key_or_group, deletion.input_line
    now = OmegaConf.select(config, key)
    if deletion.value() is not None and deletion.value() != now:
        raise UsageError(f"{line} deletes nothing, since {key} is {show(now)}.")
    field = _field_at(key, config)
    off: Any
    if field and not field.is_required() and field.default in (None, False, 0, ()):
        off = [] if field.default == () else field.default
    elif field and type(None) in get_args(field.annotation):
        off = None
    elif field and field.annotation is bool:
        off = False
    else:
        raise UsageError(f"{line}: {key} cannot be turned off, so it cannot be deleted. Give it a value: {key}=...")
    OmegaConf.update(config, key, off, merge=False)


def _field_at(key: str, config: DictConfig) -> "FieldInfo | None":
    from ablate.jobs.run_spec import RunSpec

    spec: type[Spec] | None = RunSpec
    field = None
    for name in key.split("."):
        if spec is None or (field := spec.model_fields.get(name)) is None:
            return None
        if spec is RunSpec and name in GROUPS:
            spec = GROUPS[name].get(config[name].get("kind"))
        else:
            types = (field.annotation, *get_args(field.annotation))
            spec = next((cls for cls in types if isinstance(cls, type) and issubclass(cls, Spec)), None)
    return field
