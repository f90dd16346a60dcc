"""Which of a family's tensors holds each of ablate's parameters, and how, in both directions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.hf.families import Family
from ablate.model.parameters import Linear, Role, Stack, Table
from ablate.model.transformer import Transformer

_RENAMED = {"embed_out.": "lm_head.", ".block_sparse_moe.": ".mlp."}
_RENAMED |= {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}


@dataclass(frozen=True)
class Link:
    theirs: str
    ours: dict[str, torch.Size]
    groups: int = 1
    transposed: bool = False
    offset: float = 0.0  # ours minus theirs
    unused_rows: int = 0

    @property
    def our_shape(self) -> torch.Size:
        """Of the first parameter. The others differ from it at most in their rows."""
        return next(iter(self.ours.values()))

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        rows = [shape[0] for shape in self.ours.values()]
        rest = self.our_shape[1:]
        wanted = (sum(rows) + self.unused_rows, *rest)
        flat = (tensor.T if self.transposed else tensor).flatten(len(rest))
        if flat.shape != wanted:
            implied = wanted[::-1] if self.transposed else wanted
            raise UsageError(f"{self.theirs} has the shape {tuple(tensor.shape)}, and the config implies {implied}.")
        grouped = flat[self.unused_rows :].unflatten(0, (self.groups, -1))
        parts = grouped.split([size // self.groups for size in rows], dim=1)
        return {
            name: torch.empty(part.shape).copy_(part).add_(self.offset).view(shape)
            for (name, shape), part in zip(self.ours.items(), parts, strict=True)
        }

    def join(self, weights: Mapping[str, Tensor]) -> Tensor:
        joined = torch.cat([weights[name].unflatten(0, (self.groups, -1)) for name in self.ours], 1).flatten(0, 1)
        joined = torch.cat([joined.new_zeros(self.unused_rows, *joined.shape[1:]), joined - self.offset])
        return (joined.T if self.transposed else joined).contiguous()


@dataclass(frozen=True)
class StackLink(Link):
    """A link that holds all experts together. They are the first dimension of each shape."""

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        count = len(self.ours)
        experts, rows, *rest = self.our_shape
        rows_first = tensor.mT if self.transposed and tensor.ndim == 3 else tensor
        if rows_first.shape != (experts, count * rows, *rest):
            implied = (experts, *rest, count * rows) if self.transposed else (experts, count * rows, *rest)
            raise UsageError(f"{self.theirs} has the shape {tuple(tensor.shape)}, and the config implies {implied}.")
        parts = rows_first.unflatten(1, (rows, count)).unbind(2) if self.transposed else rows_first.chunk(count, 1)
        return {name: torch.empty(part.shape).copy_(part) for name, part in zip(self.ours, parts, strict=True)}

    def join(self, weights: Mapping[str, Tensor]) -> Tensor:
        parts = [weights[name] for name in self.ours]
        if not self.transposed:
            return torch.cat(parts, 1)
        joined = torch.stack(parts, 2).flatten(1, 2)
        return (joined.mT if joined.ndim == 3 else joined).contiguous()

    def one_by_one(self) -> list[list[str]]:
        """For each expert, the names of its matrices in a checkpoint that does not stack them."""
        experts = self.our_shape[0]
        module = self.theirs.rpartition(".")[0]
        parts = [name.split(".")[-2] for name in self.ours]
        return [[f"{module}.{expert}.{part}_proj.weight" for part in parts] for expert in range(experts)]


def bare(name: str) -> str:
    """Checkpoints differ in whether they hold the bare stack or the model around it, and some have older names."""
    name = re.sub(r"^(model\.|transformer\.|gpt_neox\.|backbone\.)?(decoder\.)?", "", name)
    for older, newer in _RENAMED.items():
        name = name.replace(older, newer)
    return name


def links(family: Family, model: Transformer, present: Collection[str]) -> list[Link]:
    """`present` are the family's bare names, which settle the alternatives."""
    found: dict[tuple[str, int], dict[str, torch.Size]] = defaultdict(dict)
    for ours, theirs, groups in _modules(family, model):
        for name, parameter in _parameters(model, ours):
            leaf = "" if name == ours else f".{name.rpartition('.')[2]}"
            candidates = [f"{alternative}{leaf}" for alternative in theirs]
            stored_as = next((candidate for candidate in candidates if candidate in present), candidates[0])
            found[stored_as, groups][name] = parameter.shape
    return [_link(family, model, theirs, ours, groups) for (theirs, groups), ours in found.items()]


def _modules(family: Family, model: Transformer) -> Iterator[tuple[str, list[str], int]]:
    for ours, theirs in {**family.outer, "head": "lm_head", "head_bias": "lm_head.bias"}.items():
        if ours != "blocks":
            yield ours, [theirs], 1
    for index, layer in enumerate(model.architecture.layers()):
        mixer = model.get_submodule(f"blocks.{index}.mixer")
        names = dict(family.inner)
        head_width = model.architecture.model.head_width
        if not layer.mixer.attends:
            names = {ours: theirs for ours, theirs in names.items() if not ours.startswith("mixer.")}
            names |= family.recurrent
            head_width = cast(int, mixer.key_dim)
        for ours, spelling in names.items():
            theirs, _, by = spelling.partition("/")
            groups = len(mixer.get_parameter(f"{by}.weight")) // head_width if by else 1
            alternatives = [f"{family.outer['blocks']}.{index}.{spelling}" for spelling in theirs.split("|")]
            yield f"blocks.{index}.{ours}", alternatives, groups


def _parameters(model: nn.Module, path: str) -> list[tuple[str, Tensor]]:
    """The parameter or buffer at this path, or those of the module there, or none."""
    found: object = model
    for part in path.split("."):
        found = getattr(found, part, None)
    if isinstance(found, Tensor):
        return [(path, found)]
    return list(found.named_parameters(path)) if isinstance(found, nn.Module) else []


def _link(family: Family, model: Transformer, theirs: str, ours: dict[str, torch.Size], groups: int) -> Link:
    owner, _, leaf = next(iter(ours)).rpartition(".")
    module = model.get_submodule(owner)
    is_weight = leaf == "weight"
    if isinstance(module, Stack):
        return StackLink(theirs, ours, transposed=family.interleaved_experts)
    is_gain = is_weight and isinstance(module, nn.RMSNorm | nn.LayerNorm) and "linear_attn" not in theirs
    return Link(
        theirs,
        ours,
        groups,
        transposed=family.transposed and is_weight and isinstance(module, Linear) and module.role is not Role.HEAD,
        offset=float(family.gains_from_one and is_gain),
        unused_rows=family.unused_positions if isinstance(module, Table) and module.role is Role.POSITIONS else 0,
    )
