"""An architecture's design decisions, in a form that is equal wherever the function is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from ablate.model.architecture import Architecture
from ablate.model.layer import Layer
from ablate.model.masks import Causal, Chunk, Stride, Window
from ablate.model.mixers.attention import Attention, SharedHeads
from ablate.model.mixers.deltanet import DeltaNet
from ablate.model.mixers.latent import Latent
from ablate.model.positions import NoPosition, Position
from ablate.model.rope import Rope
from ablate.model.shape import BiasSite
from ablate.spec import Option, is_built_in

_LETTERS = {Causal: "G", Window: "L", Chunk: "C", Stride: "S"}


def knobs(architecture: Architecture) -> dict[str, Any]:
    """Without what only training feels: the init, dropout, z-loss, the kernel and document masks."""
    shape, layers, tricks = architecture.model, architecture.layers(), architecture.stability
    found: dict[str, Any] = {}
    for group in ("norm_placement", "norm", "activation", "block", "ffn"):
        found |= _fields(group, getattr(architecture, group))
    found |= {f"model.{key}": getattr(shape, key) for key in ("d_model", "n_layers", "n_heads")}
    found |= {"model.head_dim": shape.head_width, "FFN width": layers[0].ffn_width}
    found["model.bias"] = [site for site in get_args(BiasSite) if shape.has_bias(site)]
    for key in ("tie_embeddings", "scale_embeddings", "embedding_norm", "logit_scale"):
        found[f"model.{key}"] = getattr(shape, key)
    found |= _attention(architecture, layers) | _positions(architecture, layers)
    found["pattern"] = shortest_period(letters(architecture))
    found["pattern.window"] = next(
        (getattr(layer.mask, "size", None) for layer in layers if layer.mask != Causal()), None
    )
    if changed := _changed_by_pattern(architecture):
        found["pattern.changes"] = changed
    for mixer in {layer.mixer for layer in layers if isinstance(layer.mixer, DeltaNet)}:
        found |= {f"pattern.{key}": value for key, value in mixer}
    found["stability.qk_norm"] = tricks.qk_norm and tricks.qk_norm.scope
    found["stability.attn_softcap"] = tricks.attn_softcap and tricks.attn_softcap.cap
    found["stability.logit_softcap"] = tricks.logit_softcap and tricks.logit_softcap.cap
    return {key: float(f"{value:.9g}") if isinstance(value, float) else value for key, value in found.items()}


def letters(architecture: Architecture) -> str:
    """As `pattern.layers` has them, with S for a stride, D for DeltaNet and X for a plug-in's mask."""

    def letter(layer: Layer) -> str:
        if isinstance(layer.mixer, DeltaNet):
            return "D"
        stripped = layer.position == NoPosition() != architecture.position
        of_mask = _LETTERS.get(type(layer.mask), "X")
        return of_mask.lower() if stripped else of_mask

    return "".join(map(letter, architecture.layers()))


def shortest_period(text: str) -> str:
    return next(text[:n] for n in range(1, len(text) + 1) if text[n:] == text[: len(text) - n])


def _changed_by_pattern(architecture: Architecture) -> list[str]:
    """What a plug-in's pattern does to its layers that the letters and one window do not say."""
    base, layers = architecture.base_layer(), architecture.period()
    changed = set()
    for layer in layers:
        usual_position = base.position
        if isinstance(base.position, Rope) and isinstance(layer.mask, Window | Chunk):
            usual_position = base.position.in_windows()
        usual = replace(
            base,
            mask=layer.mask,
            mixer=layer.mixer if type(layer.mixer) is DeltaNet else base.mixer,
            position=NoPosition() if layer.position == NoPosition() else usual_position,
        )
        changed |= {name for name, value in vars(layer).items() if value != getattr(usual, name)}
    if len({layer.mask.size for layer in layers if isinstance(layer.mask, Window | Chunk | Stride)}) > 1:
        changed.add("window")
    return sorted(changed)


def _fields(group: str, option: Option) -> dict[str, Any]:
    return {group: option.kind} | {f"{group}.{key}": value for key, value in option}


def _attention(architecture: Architecture, layers: Sequence[Layer]) -> dict[str, Any]:
    mixer, shape = architecture.attention, architecture.model
    if not isinstance(mixer, Attention) or not is_built_in(mixer):
        return _fields("attention", mixer)
    found = {"attention.scale": mixer.scoring(layers[-1]).scale, "attention.sinks": mixer.sinks}
    found["attention.gate"] = mixer.gate
    if isinstance(mixer, Latent):
        ranks = {"attention": "mla", "attention.kv_rank": mixer.kv_rank, "attention.q_rank": mixer.q_rank}
        widths = {"attention.rope_dim": mixer.shared_width(shape), "attention.value_dim": mixer.widths(shape)[1]}
        return ranks | widths | found
    assert isinstance(mixer, SharedHeads)
    heads = mixer.count_kv_heads(shape)
    kind = "mha" if heads == shape.n_heads else "mqa" if heads == 1 else "gqa"
    return {"attention": kind, "attention.kv_heads": heads, "attention.v_norm": mixer.v_norm} | found


def _positions(architecture: Architecture, layers: Sequence[Layer]) -> dict[str, Any]:
    position, mixer, shape = architecture.position, architecture.attention, architecture.model
    width = mixer.shared_width(shape) if isinstance(mixer, Latent) else shape.head_width
    found = _position(position, width, architecture.seq_len)
    if isinstance(position, Rope) and _position(position.in_windows(), width, architecture.seq_len) != found:
        found["position.local_theta"] = position.local_theta
    return found


def _position(position: Position, head_width: int, seq_len: int) -> dict[str, Any]:
    if not isinstance(position, Rope) or not is_built_in(position):
        return _fields("position", position)
    (width, turning), scaling = position.span(head_width), position.scaling
    found: dict[str, Any] = {"position": "rope", "position.theta": position.theta, "position.pairing": position.pairing}
    if 2 * turning < head_width:
        found |= {"position": position.kind, "position.fraction": 2 * turning / head_width}
    if scaling == "ntk":
        found["position.theta"] *= position.factor ** (width / (width - 2))
    elif scaling != "none":
        found |= {"position.scaling": scaling, "position.factor": position.factor}
    if scaling in ("yarn", "llama3"):
        found |= {"position.original_context": position.context_before(seq_len), "position.magnitude": position.gain}
        found["position.slow_turns"], found["position.fast_turns"] = position.turns
    return found
