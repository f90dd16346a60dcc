"""A stored model's or run's settings as overrides, for `init_from` and forks to start from."""

from collections.abc import Mapping, Sequence
from typing import Any

from ablate.config.overrides import quoted
from ablate.errors import UsageError
from ablate.spec import flatten, key_of, show


def as_overrides(values: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Of a dumped spec: the choice for each group, and the override for each field."""
    choices, fields = {}, {}
    for key, value in flatten(values):
        if key.endswith(".kind"):
            choices[key.removesuffix(".kind")] = f"{key.removesuffix('.kind')}={value}"
        elif not (key.startswith("stability.") and value is None):
            fields[key] = f"{key}={_literal(value)}"
    if "stability" in values:
        choices["stability"] = f"stability={show([name for name, trick in values['stability'].items() if trick])}"
    return choices, fields


def from_origin(name: str, lines: Sequence[str]) -> dict[str, Any]:
    """What a run with these overrides inherits: the model and its tokenizer, and not the data or the budget."""
    from ablate.config.origins import open_origin

    origin, keys = open_origin(name), {key_of(line): line for line in lines}
    if "preset" in keys:
        raise UsageError(f"init_from decides the architecture, so {keys['preset']} would be ignored.")
    values = {group: part.dump() for group, part in origin.architecture.groups().items() if group != "init"}
    values["attention"].pop("kernel", None)
    if values["position"].get("scaling") in ("yarn", "llama3"):  # which would otherwise follow the new context
        position: Any = origin.architecture.position
        values["position"]["original_context"] = position.context_before(origin.architecture.seq_len)
    if origin.is_run and "size" not in keys:
        values["train"] = {"seq_len": origin.architecture.seq_len}
    if tokenizer := origin.tokenizer():
        if other := next((line for key, line in keys.items() if key.partition(".")[0] == "tokenizer"), None):
            raise UsageError(
                f"init_from={name} brings its own tokenizer, whose ids its weights know. Leave out {other}."
            )
        values["tokenizer"] = tokenizer.dump()
    return values


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return quoted(value) if isinstance(value, str) else show(value)
