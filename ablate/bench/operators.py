"""`ablate profile`: each class of operator's share of a step's FLOPs, beside its share of the time."""

import io
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.profiler import ProfilerActivity, profile

from ablate.bench.throughput import Workload
from ablate.errors import UsageError
from ablate.training.device.ranks import Ranks
from ablate.training.loop import Trainer

CLASSES = ("matrix products", "norms", "softmax", "element-wise", "data movement", "optimizer")
_STEPS = 5
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# FLOPs for each element of the largest input. An operator that is not listed moves or views data.
_PER_ELEMENT = {
    **dict.fromkeys(["add", "sub", "mul", "div", "neg", "pow", "rsqrt", "sum", "mean", "exp", "sin", "cos"], 1),
    **dict.fromkeys(["tanh", "clamp_min", "threshold_backward", "where", "logsumexp"], 1),
    **dict.fromkeys(["sigmoid", "sigmoid_backward", "tanh_backward", "elu", "elu_backward", "native_dropout"], 3),
    **dict.fromkeys(["silu", "_softmax_backward_data", "_log_softmax_backward_data", "_fused_rms_norm"], 4),
    **dict.fromkeys(["_softmax", "_log_softmax"], 5),
    **dict.fromkeys(["silu_backward", "gelu", "native_layer_norm", "_fused_rms_norm_backward"], 8),
    **dict.fromkeys(["gelu_backward", "native_layer_norm_backward"], 12),
}
_FLOPS_TO_UPDATE_A_PARAMETER = 18  # clipping and AdamW


def profile_operators(workload: Workload) -> dict[str, Any]:
    as_given, _ = workload.job()
    asked = as_given.spec
    if asked.train.compile is True or getattr(asked.attention, "kernel", "auto") not in ("auto", "dense"):
        raise UsageError("A profile is of eager, dense attention, since a fused kernel mixes the classes.")
    job, runtime = workload.job("train.compile=false", "attention.kernel=dense", f"train.steps={10**6}")
    cuda = runtime.device.type == "cuda"
    with runtime.applied():
        trainer = Trainer(job, runtime, Ranks())
        steps = trainer.steps(1, needs_model_at=lambda step: True)
        for _ in range(3):
            next(steps)
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if cuda else [ProfilerActivity.CPU]
        with profile(activities=activities) as timed:
            for _ in range(_STEPS):
                next(steps)
        # Apart, since recording shapes keeps tensors alive, which doubles the time of the small operators.
        with profile(activities=activities[:1], record_shapes=True, with_flops=True) as counted:
            next(steps)
    flops, micros = Counter[str](), Counter[str]()
    flops["optimizer"] = _FLOPS_TO_UPDATE_A_PARAMETER * sum(p.numel() for p in trainer.model.parameters())
    for event, kind in _classified(timed.events()):
        micros[kind] += event.self_device_time_total if cuda else event.self_cpu_time_total
    for event, kind in _classified(counted.events()):
        if _name(event) in _PRODUCTS:
            flops[kind] += event.flops
        elif kind != "optimizer":
            flops[kind] += _small_flops(event)
    classes = [
        {
            "class": kind,
            "flops_per_step": flops[kind],
            "flops_share": flops[kind] / flops.total(),
            "time_share": micros[kind] / micros.total(),
        }
        for kind in CLASSES
    ]
    return {**runtime.describe(), "seconds_per_step": micros.total() / _STEPS / 1e6, "classes": classes}


def _classified(events: Any) -> Iterator[tuple[Any, str]]:
    """A norm may be made of plain operators, so each goes by what it is part of, in the backward pass too."""
    operators = [event for event in events if event.name.startswith("aten::") and event.device_type.name == "CPU"]
    forward = [event for event in operators if not any(map(_is_backward, _lineage(event)))]
    # A number belongs to the last operator that bears it, which is the one that made an autograd node.
    by_node = {event.sequence_nr: _part_of(event) for event in forward if event.sequence_nr >= 0}
    for event in operators:
        node = next(filter(_is_backward, _lineage(event)), None)
        whole = _part_of(event) or (by_node.get(node.sequence_nr) if node else None)
        yield event, whole or _class_by_itself(event)


def _class_by_itself(event: Any) -> str:
    """The class of the nearest operator that computes anything, among this one and its callers."""
    for outer in _lineage(event):
        if _name(outer) in _PRODUCTS:
            return "matrix products"
        if _name(outer) in _PER_ELEMENT:
            return "element-wise"
    return "data movement"


def _part_of(event: Any) -> str | None:
    names = " ".join(outer.name for outer in _lineage(event))
    if "Optimizer." in names or "_foreach_" in names:
        return "optimizer"
    if "layer_norm" in names or "rms_norm" in names:
        return "norms"
    return "softmax" if "softmax" in names or "logsumexp" in names else None


def _small_flops(event: Any) -> int:
    if any(_name(outer) in _PER_ELEMENT for outer in _lineage(event.cpu_parent)):
        return 0  # counted in the operator that calls it
    sizes = [math.prod(shape) for shape in event.input_shapes if shape and isinstance(shape[0], int)]
    return int(_PER_ELEMENT.get(_name(event), 0) * max(sizes, default=0))


def _lineage(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _is_backward(event: Any) -> bool:
    return bool(event.name.startswith("autograd::engine::evaluate_function"))


def _name(event: Any) -> str:
    return str(event.name.removeprefix("aten::").removesuffix("_"))


def plot(result: dict[str, Any]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    rows = result["classes"]
    for offset, key, colour, hatch in ((-0.2, "flops", "#0072B2", ""), (0.2, "time", "#E69F00", "//")):
        shares = [100 * row[f"{key}_share"] for row in rows]
        label = "share of the FLOPs" if key == "flops" else "share of the time"
        places = [index + offset for index in range(len(rows))]
        bars = axes.barh(places, shares, 0.38, color=colour, hatch=hatch, edgecolor="white", label=label)
        axes.bar_label(bars, [f"{share:.2g}%" if share < 10 else f"{share:.0f}%" for share in shares], padding=3)
    axes.set_yticks(range(len(rows)), [row["class"] for row in rows])
    axes.set(
        xlim=(0, 108), xticks=[], title=f"A training step on {result['device_name']}, {result['precision']}, eager"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()
