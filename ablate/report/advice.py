"""A diagnosis in words: what it points to, and the commands that would test that."""

import shlex
from typing import Any

from ablate.analysis.diagnosis import Diagnosis, Event
from ablate.records.run import RunFolder
from ablate.spec import show

_POINTS_TO = {
    "nothing_unusual": "Nothing unusual.",
    "attention_logits": "Attention logit growth: queries and keys grow until each head attends to one token. "
    "A rate that is too high drives it.",
    "vanishing_gradient": "The gradient no longer reaches the early layers, so they stop learning.",
    "output_logits": "The output logits drift away from log-probabilities, which costs precision.",
    "activations": "The weights grow so fast that the residual stream explodes. The rate is too high.",
    "bad_batch": "A bad batch: its text is unlike that of the batches around it.",
    "unknown": "Unknown: none of the signals that ablate knows moved first.",
}
_POST_NORM = " That is how post-norm fails when its first updates are too large for its depth."


def meaning(diagnosis: Diagnosis, config: dict[str, Any]) -> str:
    text = _POINTS_TO[diagnosis.finding]
    if diagnosis.finding == "vanishing_gradient" and config["norm_placement"]["kind"] == "post":
        text += _POST_NORM + " This run has no warmup." * (not config["schedule"]["warmup"])
    return text


def trials(diagnosis: Diagnosis, folder: RunFolder) -> list[str]:
    if (first := diagnosis.first) is None:
        return []
    config, record = folder.config(), folder.record()
    step, lower = folder.last_checkpoint_before(first.step), f"optimizer.lr={config['optimizer']['lr'] / 4:.3g}"
    lacking = [trick for trick, fields in config["stability"].items() if fields is None]
    warmup, post = config["schedule"]["warmup"], config["norm_placement"]["kind"] == "post"
    longer = (warmup if warmup < 1 else warmup / record.steps) < 0.3
    can_norm = "qk_norm" in lacking and config["attention"]["kind"] != "mla"
    skipping = step, f"train.skip_batches={show([*config['train']['skip_batches'], first.step])}"
    tried = {
        "attention_logits": [(0, "+stability=[qk_norm]")] * can_norm + [(step, lower)],
        "vanishing_gradient": [(0, "schedule.warmup=0.3")] * longer + [(0, lower)] + [(0, "norm_placement=pre")] * post,
        "output_logits": [(step, "+stability=[z_loss]")] * ("z_loss" in lacking) + [(step, lower)],
        "activations": [(0, lower)],
        "bad_batch": [skipping],
        "unknown": [(step, "train.probe_every=1"), (step, lower)]
        + [(step, "train.precision=fp32")] * (record.precision != "fp32")
        + [skipping] * first.sudden,
    }[diagnosis.finding]
    return [shlex.join(["ablate", "fork", str(folder.path), "--step", str(at), override]) for at, override in tried]


def line(event: Event) -> str:
    return f"step {event.step}" + f", layer {event.layer}" * (event.layer is not None) + f": {event.text}"
