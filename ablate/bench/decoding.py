"""`ablate bench --decode`: prefill and decoding, for each way to make the cache smaller."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ablate.config.planner import Planner
from ablate.errors import UsageError
from ablate.measures.decode_speed import time_decoding
from ablate.measures.taking import for_decoding
from ablate.model.cost import cost
from ablate.model.transformer import Transformer
from ablate.spec import key_of
from ablate.training.kernel_check import checked_kernel
from ablate.training.memory import check_weights_fit
from ablate.training.runtime import runtime_for_inference

_VARIANTS = [f"attention={kind}" for kind in ("mha", "gqa", "mqa", "mla", "mamba2", "gated_deltanet", "kda")]
_VARIANTS += ["attention.share_kv=2"]
_VARIANTS += [
    f"pattern={kind}" for kind in ("sliding", "alternating", "local_global", "chunked", "hybrid", "hybrid_deltanet")
]


def measure_decoding(
    planner: Planner, overrides: Sequence[str], vocab_size: int | None, batches: list[int], contexts: list[int] | None
) -> dict[str, Any]:
    """Overrides that say anything of the attention or the pattern are measured alone."""
    spec = planner.spec(overrides)
    runtime = runtime_for_inference(spec.train.device, spec.train.precision)
    device, precision = runtime.device, runtime.precision
    is_given = any(
        key_of(override).partition(".")[0] in ("attention", "pattern", "preset", "init_from") for override in overrides
    )
    rows, notes = [], []
    contexts = contexts or [spec.train.seq_len, 4 * spec.train.seq_len]
    variants = [[]] if is_given else [[variant] for variant in _VARIANTS]
    if min(contexts) < 2:
        raise UsageError("--contexts should each be at least 2.")
    for context in contexts:
        for variant in variants:
            label = " ".join(variant) or "as given"
            try:
                trained = planner.architecture(planner.spec([*overrides, *variant]), vocab_size)
                architecture = trained.at_length(context)
                check_weights_fit(architecture, device, bytes_each=4)
                kernel, notices = checked_kernel(architecture, device, precision)
                notes += notices
            except UsageError as error:
                if is_given:
                    raise
                notes.append(f"{label} is refused: {error}")
                continue
            model = for_decoding(Transformer(architecture, kernel, seed=0), runtime)
            for batch in batches:
                measured = asdict(time_decoding(model, batch, context))
                predicted = batch * _predicted(model, context)
                rows.append({"variant": label, **measured, "predicted_cache_bytes": predicted, "kernel": kernel})
    if precision == "fp32":
        notes.append("`describe` gives the cache at 16 bits, and in fp32 it is twice that. A recurrent state is fp32.")
    return {**runtime.describe(), "rows": rows, "notes": list(dict.fromkeys(notes))}


def _predicted(model: Transformer, context: int) -> int:
    """What `describe` gives, at the model's own precision."""
    at_16_bits = round(cost(model.architecture).kv_bytes_per_token * context)
    fixed = model.loops * sum(getattr(module, "fp32_cache_bytes", 0) for module in model.modules())
    return fixed + (at_16_bits - fixed) * model.embedding.weight.element_size() // 2
