"""The quantities that a sweep can judge, each with its direction and the least difference worth acting on."""

import math
from dataclasses import dataclass

from ablate.records.run import RunRecord


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    unit: str
    margin: float
    relative: bool = False  # the margin is a share of the baseline's mean
    higher_is_better: bool = False
    log: bool = False  # judged by its log10, since it spans orders of magnitude
    exact: bool = False  # the same on every seed
    measure: str | None = None  # what `measure=` must hold
    absent: str = ""  # why a finished run may have no value

    def of(self, record: RunRecord) -> float | None:
        """None after a divergence."""
        value = getattr(record, self.name) if self.name in RunRecord.model_fields else record.measures.get(self.name)
        if value is None or record.status != "finished":
            return None
        return math.log10(max(abs(value), 1e-12)) if self.log else abs(value)


_PROBES = "it ran with train.probe_every=null"
_SHORT = "a spike score takes at least 200 steps"
_ALL = [
    Metric("val_loss", "Final validation loss", "nats per token", 0.01),
    Metric("val_bits_per_byte", "Final validation loss", "bits per byte", 0.01, absent="its bytes are not known"),
    Metric("accuracy", "Accuracy", "share of answers", 0.02, higher_is_better=True, absent="its data is no task"),
    Metric(
        "long_context_loss",
        "Loss from 1 to 8 times the training length",
        "nats per token",
        0.01,
        measure="long_context",
        absent="its positions cannot extrapolate",
    ),
    Metric("sensitivity", "Sensitivity to the learning rate", "nats per token", 0.01),
    Metric("loss_spike_score", "The loss's spike score", "percent of steps", 0.1, absent=_SHORT),
    Metric("grad_spike_score", "The gradient norm's spike score", "percent of steps", 0.1, absent=_SHORT),
    Metric("clip_rate", "The clip rate", "share of steps", 0.02, absent="it does not clip"),
    Metric("max_attention_logit", "The largest attention logit", "log10", 0.1, log=True, absent=_PROBES),
    Metric("attention_entropy", "The lowest layer's attention entropy", "nats", 0.1, False, True, absent=_PROBES),
    Metric("log_z", "The final distance of mean log Z from 0", "nats", 0.1, absent=_PROBES),
    Metric("residual_rms", "The largest final residual RMS", "log10", 0.1, log=True, absent=_PROBES),
    Metric("update_ratio", "The largest layer's median update ratio", "log10", 0.1, log=True, absent=_PROBES),
    Metric("layer_grad_norm", "The largest layer's median gradient norm", "log10", 0.1, log=True, absent=_PROBES),
    Metric("attn_cap_active", "How often the attention cap acts", "share of scores", 0.01, absent="it has no such cap"),
    Metric("logit_cap_active", "How often the output cap acts", "share of logits", 0.01, absent="it has no such cap"),
    Metric("kv_bytes_per_token", "The size of the cache", "bytes per token", 0.05, relative=True, exact=True),
    Metric("tokens_per_s", "Training speed", "tokens per second", 0.05, relative=True, higher_is_better=True),
    Metric("prefill_tokens_per_s", "Prefill speed", "tokens per second", 0.05, True, True, measure="decode"),
    Metric("decode_tokens_per_s", "Decoding speed", "tokens per second", 0.05, True, True, measure="decode"),
]
METRICS = {metric.name: metric for metric in _ALL}
LOSSES = ("val_loss", "val_bits_per_byte")
