"""Applying the overrides that set or delete a key, and resolving interpolations."""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast, get_args

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf

from ablate.config.layers import Values
from ablate.config.overrides import NAMED_BY_THE_USER
from ablate.errors import UsageError
from ablate.spec import Option, Spec, flatten, show, within

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def edited(values: Values, edits: Sequence[Override]) -> Values:
    """The values after these overrides, with their interpolations as they were written."""
    for edit in edits:
        values = _after_plain_edit(values, edit) or _after_any_edit(values, edit)
    return values


def resolved(values: Values) -> Values:
    """OmegaConf is slow to hold values, so it gets only the keys that interpolations are in or could name."""
    leaves = [(key, str(value)) for key, value in flatten(values)]
    open_leaves = {key: text for key, text in leaves if "${" in text or "???" in text}
    text = " ".join(open_leaves.values())
    holders = {key.partition(".")[0] for key in open_leaves}
    has_computed_name = "{${" in text
    needed = {key: value for key, value in values.items() if key in holders or key in text or has_computed_name}
    if any(resolver in text for resolver in ("oc.", "hydra:", "now:")):  # these look beyond the values
        return values | _resolve(needed)
    return values | cast(Values, json.loads(_resolve_once(json.dumps(needed, default=str))))


def as_config(values: Values) -> DictConfig:
    config = OmegaConf.create(values)
    OmegaConf.set_struct(config, True)
    return config


def _resolve(values: Values) -> Values:
    return cast(Values, OmegaConf.to_container(as_config(values), resolve=True, throw_on_missing=True))


@functools.lru_cache(maxsize=1024)
def _resolve_once(values: str) -> str:
    return json.dumps(_resolve(json.loads(values)))


def _after_plain_edit(values: Values, edit: Override) -> Values | None:
    """KEY=VALUE where both the old and the new value are no mappings. For anything else, None."""
    *parents, leaf = edit.key_or_group.split(".")
    # Hydra lets + set a key that is null, as this one's default was in a release.
    is_change = edit.type == OverrideType.CHANGE or (edit.is_add() and edit.key_or_group == "train.micro_batch_size")
    if not is_change or edit.package or isinstance(edit.value(), dict):
        return None
    top = holder = dict(values)
    for name in parents:
        if not isinstance(holder.get(name), dict):
            return None
        holder[name] = dict(holder[name])
        holder = holder[name]
    if leaf not in holder or isinstance(holder[leaf], dict):
        return None
    holder[leaf] = edit.value()
    return top


def _after_any_edit(values: Values, edit: Override) -> Values:
    config = as_config(values)
    if within(edit.key_or_group, [NAMED_BY_THE_USER]):
        OmegaConf.set_struct(config[NAMED_BY_THE_USER], False)
    if edit.is_delete() and not edit.key_or_group.startswith(f"{NAMED_BY_THE_USER}."):
        _turn_off(config, edit)
    else:
        ConfigLoaderImpl._apply_overrides_to_config([edit], config)
    return cast(Values, OmegaConf.to_container(config))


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
    node: Any = config
    for name in key.split("."):
        if spec is None or (field := spec.model_fields.get(name)) is None:
            return None
        types = (field.annotation, *get_args(field.annotation))
        node = node.get(name)
        spec = next((cls for cls in types if isinstance(cls, type) and issubclass(cls, Spec)), None)
        if node is None:
            node = {}
        elif spec is not None and issubclass(spec, Option):
            spec = spec.options.get(node.get("kind"))
    return field
