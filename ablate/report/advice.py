"""A diagnosis in words: what it points to, and the commands that would test that."""

import shlex
from collections.abc import Iterator
from typing import Any

from ablate.analysis.diagnosis import Diagnosis
from ablate.records.run import RunFolder
from ablate.records.signs import Event
from ablate.spec import show

_POINTS_TO = {
    "nothing_unusual": "Nothing unusual.",
    "attention_logits": "Attention logit growth: queries and keys grow until each head attends to one token. "
    "A learning rate that is too high drives it.",
    "vanishing_gradient": "The gradient no longer reaches the early layers, so they stop learning.",
    "output_logits": "The output logits drift away from log-probabilities, which costs precision.",
    "activations": "The weights grow so fast that the residual stream explodes. The learning rate is too high.",
    "collapsed_router": "A collapsed router: a few experts get nearly all tokens, and the rest do not learn.",
    "bad_batch": "A bad batch: its text is unlike that of the batches around it.",
    "unknown": "Unknown: none of the signals that ablate knows moved first.",
}
_POST_NORM = " That is how post-norm fails when its first updates are too large for its depth."


def meaning(diagnosis: Diagnosis, config: dict[str, Any]) -> str:
    text = _POINTS_TO[diagnosis.finding]
    if diagnosis.finding == "vanishing_gradient" and config["norm_placement"]["kind"] == "post":
        text += _POST_NORM
        if not config["schedule"]["warmup"]:
            text += " This run has no warmup."
    return text


def trials(diagnosis: Diagnosis, folder: RunFolder) -> list[str]:
    """The forks that would test the diagnosis, as commands."""
    return [
        shlex.join(["ablate", "fork", str(folder.path), "--step", str(step), override])
        for step, override in fixes(diagnosis, folder)
    ]


def fixes(diagnosis: Diagnosis, folder: RunFolder) -> Iterator[tuple[int, str]]:
    """Each override worth trying, with the step to fork at."""
    if (first := diagnosis.first) is None:
        return
    config, record = folder.config(), folder.record()
    step = folder.last_checkpoint_before(first.began)
    lower = f"optimizer.lr={config['optimizer']['lr'] / 4:.3g}"
    skipping = f"train.skip_batches={show([*config['train']['skip_batches'], first.step])}"
    match first.points_to:
        case "attention_logits":
            if config["stability"]["qk_norm"] is None and config["attention"]["kind"] != "mla":
                yield 0, "+stability=[qk_norm]"
            yield step, lower
        case "vanishing_gradient":
            warmup = config["schedule"]["warmup"]
            if (warmup if warmup < 1 else warmup / record.steps) < 0.3:
                yield 0, "schedule.warmup=0.3"
            yield 0, lower
            if config["norm_placement"]["kind"] == "post":
                yield 0, "norm_placement=pre"
        case "output_logits":
            if config["stability"]["z_loss"] is None:
                yield step, "+stability=[z_loss]"
            yield step, lower
        case "activations":
            yield 0, lower
        case "collapsed_router":
            if (ffn := config["ffn"]).keys() >= {"balance", "bias_rate"}:  # a plug-in's router may have neither
                yield 0, f"ffn.balance={max(0.01, 10 * ffn['balance']):.3g}"
                yield 0, f"ffn.bias_rate={max(0.01, 10 * ffn['bias_rate']):.3g}"
            yield 0, lower
        case "bad_batch":
            yield step, skipping
        case "unknown":
            yield step, "train.probe_every=1"
            yield step, lower
            if record.precision != "fp32":
                yield step, "train.precision=fp32"
            if first.sudden:
                yield step, skipping


def line(event: Event) -> str:
    where = f"step {event.step}" if event.layer is None else f"step {event.step}, layer {event.layer}"
    return f"{where}: {event.text}"
