"""`ablate describe`: an architecture in words and figures."""

import itertools
from dataclasses import asdict
from typing import Any, get_args

from ablate.config.planner import Planner
from ablate.model.architecture import Architecture
from ablate.model.cost import cost
from ablate.model.kernels.choice import hardware_of
from ablate.model.layer import Layer, Plain
from ablate.model.masks import Causal
from ablate.model.objectives import NextToken
from ablate.model.shape import CanonSite
from ablate.spec import Option, flatten, show
from ablate.training.devices import choose_device, choose_precision
from ablate.training.ranks import Ranks


def describe(planner: Planner, overrides: list[str], vocab_size: int | None) -> dict[str, Any]:
    spec = planner.spec(overrides)
    architecture = planner.architecture(spec, vocab_size)
    device = choose_device(spec.train.device, Ranks())
    shape, layers = architecture.model, architecture.layers()
    ffn_width = layers[-1].ffn.active_width(layers[-1])
    hardware = hardware_of(device, choose_precision(spec.train.precision, device))
    return {
        "embedding": _embedding(architecture),
        "layers": [_layer(architecture, layer) for layer in layers],
        "head": _head(architecture),
        **{key: getattr(shape, key) for key in ("d_model", "n_layers", "n_heads")},
        "head_dim": shape.head_width,
        "ffn_width": ffn_width,
        "seq_len": architecture.seq_len,
        "vocab_size": architecture.vocab_size,
        **asdict(cost(architecture)),
        **ratios(shape.d_model, shape.n_layers, shape.n_heads * shape.head_width, ffn_width),
        "kernel": architecture.kernel(hardware),
    }


def ratios(d_model: int, n_layers: int, heads_width: int, ffn_width: int) -> dict[str, float]:
    """The FFN's hidden width, and all heads' width together, over the model's; and that over the depth."""
    return {"ffn_ratio": ffn_width / d_model, "head_ratio": heads_width / d_model, "aspect_ratio": d_model / n_layers}


def stack(description: dict[str, Any]) -> list[tuple[str, str]]:
    """The lines that show the layers. Equal neighbours share a line, and a period is shown once."""
    layers = description["layers"]
    lines = [("embedding", description["embedding"])]
    first = 0
    period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[: len(layers) - n])
    for text, run in itertools.groupby(layers if period == 1 else layers[:period]):
        last = first + len(list(run)) - 1
        lines.append((f"layers {first}-{last}" if last > first else f"layer {first}", text))
        first = last + 1
    if first < len(layers):
        lines.append((f"layers {first}-{len(layers) - 1}", "and so on, in turn"))
    return [*lines, ("head", description["head"])]


def _named(option: Option) -> str:
    fields = [f"{key}={show(value)}" for key, value in flatten(option.dump(neutral=False)) if key != "kind"]
    return f"{option.kind} ({', '.join(fields)})" if fields else option.kind


def _embedding(architecture: Architecture) -> str:
    shape = architecture.model
    parts = [f"{architecture.vocab_size:,} x {architecture.model.d_model}"]
    if shape.scale_embeddings:
        parts.append("scaled by the root of the width")
    if "embed" in architecture.period()[0].position_hooks:
        parts.append(f"plus {architecture.position.kind} positions")
    if shape.embedding_norm:
        parts.append(architecture.norm.kind)
    return ", ".join(parts)


def _layer(architecture: Architecture, layer: Layer) -> str:
    mixer, tricks = [_named(layer.mixer)], layer.stability
    if layer.mixer.attends:
        mask = layer.mask
        mixer += ["global" if mask == Causal() else f"{type(mask).__name__.lower()} of {getattr(mask, 'size', '')}"]
        mixer += ["no positions" if layer.position_hooks <= {"embed"} else _named(layer.position)]
        if tricks.qk_norm:
            mixer.append(f"QK-norm ({tricks.qk_norm.scope})")
        if tricks.attn_softcap:
            mixer.append(f"cap {tricks.attn_softcap.cap:g}")
    ffn = f"{_named(layer.ffn)} of width {layer.ffn.active_width(layer)}, {_named(layer.activation)}"
    wiring = [_named(architecture.block), f"{layer.placement.kind} {layer.norm.kind}"]
    if layer.residual != Plain():
        wiring.append(f"residual {_named(layer.residual)}")
    if sites := [site for site in get_args(CanonSite) if layer.shape.has_canon(site)]:
        wiring.append(f"Canon {''.join(sites)}")
    if layer.shape.loops > 1:
        wiring.append(f"in {layer.shape.loops} loops")
    return " | ".join([", ".join(wiring), ", ".join(mixer), "no FFN" if layer.ffn.is_absent else ffn])


def _head(architecture: Architecture) -> str:
    shape, cap = architecture.model, architecture.stability.logit_softcap
    parts = [] if architecture.norm_placement.on_stream else [architecture.norm.kind]
    parts += ["tied to the embedding" if shape.tie_embeddings else f"{shape.d_model} x {architecture.vocab_size:,}"]
    if shape.logit_scale != 1:
        parts.append(f"times {shape.logit_scale:g}")
    if cap:
        parts.append(f"cap {cap.cap:g}")
    if architecture.objective != NextToken():
        parts.append(f"trained on {_named(architecture.objective)}")
    return ", ".join(parts)
