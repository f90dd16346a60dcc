"""The quantities that a sweep can judge, each with its direction and the least difference worth acting on."""

import math
from dataclasses import dataclass, replace

from ablate.records.measures import Need
from ablate.records.run import RunRecord

_SOLVED = 0.9  # the accuracy from which a task counts as solved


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
    timed: bool = False
    is_share: bool = False  # from 0 to 1
    all_or_nothing: bool = False  # 0 or 1
    needs: tuple[Need, ...] = ()
    absent: str = ""  # why a finished run may have no value

    def of(self, record: RunRecord) -> float | None:
        """A run's value, which is None after a divergence."""
        if self.name == "diverged":
            return float(record.status == "diverged") if record.done else None
        if self.name == "solved":
            accuracy = METRICS["accuracy"].of(record)
            return None if accuracy is None else float(accuracy >= _SOLVED)
        value = getattr(record, self.name) if self.name in RunRecord.model_fields else record.measures.get(self.name)
        if value is None or record.status != "finished":
            return None
        return math.log10(max(abs(value), 1e-12)) if self.log else abs(value)


def _probed(name: str, title: str, unit: str, *, log: bool = False, higher_is_better: bool = False) -> Metric:
    absent = "it ran with train.probe_every=null"
    return Metric(name, title, unit, 0.1, log=log, higher_is_better=higher_is_better, needs=("probes",), absent=absent)


def _spike_score(name: str, title: str) -> Metric:
    absent = "a spike score takes at least 200 steps"
    return Metric(name, title, "percent of steps", 0.1, needs=("many_steps",), absent=absent)


def _cap_activity(name: str, title: str, unit: str, cap: Need) -> Metric:
    return Metric(name, title, unit, 0.01, is_share=True, needs=(cap, "probes"), absent="it has no such cap")


def _speed(name: str, title: str) -> Metric:
    return Metric(name, title, "tokens per second", 0.05, relative=True, higher_is_better=True, timed=True)


_ALL = [
    Metric("val_loss", "Final validation loss", "nats per token", 0.01),
    Metric(
        "val_bits_per_byte",
        "Final validation loss",
        "bits per byte",
        0.01,
        needs=("bytes",),
        absent="its bytes are not known",
    ),
    Metric(
        "accuracy",
        "Accuracy",
        "share of answers",
        0.02,
        higher_is_better=True,
        is_share=True,
        needs=("task",),
        absent="its data is no task",
    ),
    Metric(
        "solved",
        "How often the task is solved",
        "share of runs",
        0.2,
        higher_is_better=True,
        is_share=True,
        all_or_nothing=True,
        needs=("task",),
        absent="its data is no task",
    ),
    Metric("diverged", "How often training diverges", "share of runs", 0.2, is_share=True, all_or_nothing=True),
    Metric(
        "long_context_loss",
        "Loss from 1 to 8 times the training length",
        "nats per token",
        0.01,
        needs=("text",),
        absent="its positions cannot extrapolate",
    ),
    Metric("sensitivity", "Sensitivity to the learning rate", "nats per token", 0.01),
    _spike_score("loss_spike_score", "The loss's spike score"),
    _spike_score("grad_spike_score", "The gradient norm's spike score"),
    Metric(
        "clip_rate",
        "The clip rate",
        "share of steps",
        0.02,
        is_share=True,
        needs=("clipping",),
        absent="it does not clip",
    ),
    _probed("max_attention_logit", "The largest attention logit", "log10", log=True),
    _probed("attention_entropy", "The lowest layer's attention entropy", "nats", higher_is_better=True),
    _probed("log_z", "The final distance of mean log Z from 0", "nats"),
    _probed("residual_rms", "The largest final residual RMS", "log10", log=True),
    _probed("update_ratio", "The largest layer's median update ratio", "log10", log=True),
    _probed("layer_grad_norm", "The largest layer's median gradient norm", "log10", log=True),
    _cap_activity("attn_cap_active", "How often the attention cap acts", "share of scores", "attention_cap"),
    _cap_activity("logit_cap_active", "How often the output cap acts", "share of logits", "output_cap"),
    Metric("kv_bytes_per_token", "The size of the cache", "bytes per token", 0.05, relative=True, exact=True),
    _speed("tokens_per_s", "Training speed"),
    _speed("prefill_tokens_per_s", "Prefill speed"),
    _speed("decode_tokens_per_s", "Decoding speed"),
]
# The metrics of each task and each further validation text, by the first and the last part of their names.
_OF_SCORES = {
    ("task", "accuracy"): Metric("", "Accuracy on {}", "share of answers", 0.02, higher_is_better=True, is_share=True),
    ("task", "bits_per_byte"): Metric("", "Loss on the right answers of {}", "bits per byte", 0.01),
    ("val", "loss"): Metric("", "Validation loss on {}", "nats per token", 0.01),
    ("val", "bits_per_byte"): Metric("", "Validation loss on {}", "bits per byte", 0.01),
}
SCORE_NAMES = [f"{kind}/NAME/{figure}" for kind, figure in _OF_SCORES]


def split_score(name: str) -> tuple[str, str, str] | None:
    """A name such as task/piqa/accuracy, in its three parts."""
    kind, _, rest = name.partition("/")
    scored, _, figure = rest.rpartition("/")
    return (kind, scored, figure) if scored and (kind, figure) in _OF_SCORES else None


class _Metrics(dict[str, Metric]):
    def __missing__(self, name: str) -> Metric:
        if (parts := split_score(name)) is None:
            raise KeyError(name)
        kind, scored, figure = parts
        pattern = _OF_SCORES[kind, figure]
        return replace(pattern, name=name, title=pattern.title.format(scored), absent=f"{scored} gave it none")


METRICS = _Metrics({metric.name: metric for metric in _ALL})
LOSSES = ("val_loss", "val_bits_per_byte")
