"""Reading a transformers config so that no field is ignored."""

import importlib.util
import logging
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from ablate.errors import UsageError
from ablate.spec import show

log = logging.getLogger(__name__)

# Known to change no logit: bookkeeping, training's settings, and leftovers in published configs that
# transformers does not read either.
_HARMLESS = re.compile(
    r""".*(_token_id|dropout|_pdrop)|summary_.*|output_.*|_name_or_path|architectures|transformers.*|model_type|
    (torch_)?dtype|return_dict|id2label|label2id|_?num_labels|problem_type|task_specific_params|use_cache|
    cache_implementation|chunk_size_feed_forward|gradient_checkpointing|initializer_range|init_std|layerdrop|
    tokenizer_class|is_decoder|pretraining_tp|slow_but_exact|reorder_and_upcast_attn|n_ctx|seq_length|prefix|
    attention_softmax_in_fp32|bias_dropout_fusion|masked_softmax_fusion|offset_alibi|skip_bias_add(_qkv)?|rotary|
    is_llama_config|_?sliding_window_pattern|sliding_window_size|max_window_layers|use_sliding_window|
    no_rope_layer_interval|layer_switch|order_of_interleaved_layers|position_embedding_type|kv_channels|
    use_embedding_sharing|use_gated_activation|use_parallel_(block|embedding)|_?attn_implementation.*""",
    re.VERBOSE,
)
_SOUNDS_STRUCTURAL = re.compile(
    "rope|rotary|cap|window|norm|scal|bias|expert|moe|alibi|clip|attn|attention|head|layer|act|emb|mult|causal|mlp"
)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("This needs the transformers package: pip install -e '.[hf]'")


def parse_config(values: Mapping[str, Any]) -> Any:
    """transformers' own class fills in the defaults and upgrades old spellings. No code of the model's runs."""
    require_transformers()
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))
    except Exception as error:  # its validators raise what they like
        raise UsageError(f"transformers refuses the config: {' '.join(str(error).split())}") from None


class Fields:
    """A config that remembers which fields were read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        config = parse_config(values)
        self._values = config.to_dict()
        self._aliases = config.attribute_map
        self._defaults = parse_config({"model_type": values["model_type"]}).to_dict()
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        """The field's value, or None for a field that the config lacks."""
        self._read.add(name := self._aliases.get(name, name))
        return self._values.get(name)

    def known(self, name: str) -> Any:
        """The field's value, or None for a field that this family does not have, even if the file does."""
        return self[name] if self._aliases.get(name, name) in self._defaults else None

    def skip(self, *names: str) -> None:
        self._read.update(names)

    def require(self, name: str, *allowed: object) -> None:
        if self[name] not in allowed:
            refuse(name, self[name], f"only {show(allowed[0])} is")

    def check_all_read(self) -> None:
        unread = {k: v for k, v in self._values.items() if k not in self._read and not _HARMLESS.fullmatch(k)}
        for name, value in unread.items():
            if name in self._defaults and value != self._defaults[name]:
                refuse(name, value, f"only {show(self._defaults[name])} is")
            if name not in self._defaults and (value or name == "is_causal") and _SOUNDS_STRUCTURAL.search(name):
                refuse(name, value, "this family has no such field")
        if strangers := [name for name, value in unread.items() if name not in self._defaults and value]:
            log.warning(f"Neither transformers nor ablate reads these fields of the config: {', '.join(strangers)}.")


def refuse(name: str, value: object, why: str) -> NoReturn:
    raise UsageError(f"the config's {name}={show(value)} is not supported: {why}.")
