"""Options within options. `pattern.mixer=kda` chooses one, and `pattern.mixer.key_dim=8` then sets its field."""

from collections.abc import Callable, Sequence

from hydra.core.override_parser.types import Override, OverrideType

from ablate.config.layers import Values
from ablate.errors import UsageError, suggest
from ablate.spec import GROUPS, inner_groups, show


def with_inner_options(
    values: Values, edits: Sequence[Override], defaults_of: Callable[[str, str], Values]
) -> tuple[Values, list[Override]]:
    """The values with each inner option's fields filled in from its own file, and the edits that are left."""
    left = list(edits)
    for group, fields in values.items():
        option = GROUPS.get(group, {}).get(fields.get("kind", "")) if isinstance(fields, dict) else None
        for name, inner_group in inner_groups(option).items() if option else ():
            key, given = f"{group}.{name}", fields.get(name)
            for edit in [edit for edit in left if _chooses(edit, key)]:
                given = edit.value()
                left.remove(edit)
            if given == "???":
                continue
            chosen = given if isinstance(given, dict) else {"kind": given}
            if show(chosen.get("kind")) not in (kinds := GROUPS[inner_group]):
                raise UsageError(
                    f"{key} has no option {show(chosen.get('kind'))!r}. {suggest(show(chosen.get('kind')), kinds)}"
                )
            values = values | {group: values[group] | {name: defaults_of(inner_group, chosen["kind"]) | chosen}}
    return values, left


def _chooses(edit: Override, key: str) -> bool:
    if edit.type != OverrideType.CHANGE or edit.key_or_group not in (key, f"{key}.kind"):
        return False
    value = edit.value()
    return not isinstance(value, dict) or "kind" in value
