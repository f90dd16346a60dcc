"""The one model that every combination of options builds.

Shapes: B batch, T positions, D width, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ablate.model.architecture import Architecture
from ablate.model.kernels.choice import KERNELS
from ablate.model.layer import Frame
from ablate.model.parameters import Linear, Role, Table
from ablate.model.positions import Scheme
from ablate.model.stability import softcap

_VOCABULARY_MULTIPLE = {"cuda": 128}


class Transformer(nn.Module):
    """Its weights are unset until `initialize` or `load_state_dict`."""

    recompute_blocks = False  # activation checkpointing: keep only each block's input for the backward pass

    def __init__(self, architecture: Architecture, kernel: str) -> None:
        super().__init__()
        self.architecture, self.kernel = architecture, KERNELS[kernel]
        self.separator = architecture.separator if architecture.model.mask_documents else None
        shape, vocab_size, layers = architecture.model, architecture.vocab_size, architecture.layers()
        self.embedding = Table(vocab_size, shape.d_model, Role.TOKENS)
        self.embedding_scale = shape.d_model**0.5 if shape.scale_embeddings else 1.0
        self.dropout = nn.Dropout(shape.dropout)

        # Layers with equal position specs share one scheme, and so its parameters.
        positions = list(dict.fromkeys([architecture.position, *(layer.position for layer in layers)]))
        self.schemes = nn.ModuleList(position.build(shape, architecture.seq_len) for position in positions)
        self.scheme_of_block = [positions.index(layer.position) for layer in layers]
        self.blocks = nn.ModuleList(architecture.block.build(layer, kernel) for layer in layers)

        already_normed = architecture.norm_placement.on_stream
        self.final_norm = nn.Identity() if already_normed else architecture.norm.build(shape.d_model)
        self.head = None
        if not shape.tie_embeddings:
            self.head = Linear(shape.d_model, vocab_size, bias=False, role=Role.HEAD)
        self.head_bias = nn.Parameter(torch.zeros(vocab_size)) if shape.has_bias("head") else None
        capped = architecture.stability.logit_softcap
        self.logit_cap = capped.cap if capped else None

    def initialize(self, seed: int) -> "Transformer":
        self.architecture.init.apply(self, self.architecture.model, seed)
        return self

    def forward(self, tokens_BT: Tensor) -> Tensor:
        return self.logits(self.stream(tokens_BT))

    def stream(self, tokens_BT: Tensor) -> Tensor:
        """The residual stream after the last layer."""
        positions_T = torch.arange(tokens_BT.shape[1], device=tokens_BT.device)
        documents = None
        if self.separator is not None:
            documents = self.kernel.describe_documents((tokens_BT == self.separator).cumsum(1))
        frames = [Frame(positions_T, scheme, documents) for scheme in self.schemes if isinstance(scheme, Scheme)]
        embedded_BTD = self.embedding(tokens_BT) * self.embedding_scale
        x_BTD: Tensor = self.dropout(frames[0].scheme.embed(embedded_BTD, positions_T))
        for block, scheme in zip(self.blocks, self.scheme_of_block, strict=True):
            if self.recompute_blocks and self.training:
                x_BTD = checkpoint(block, x_BTD, frames[scheme], use_reentrant=False)
            else:
                x_BTD = block(x_BTD, frames[scheme])
        return x_BTD

    def logits(self, x_BTD: Tensor) -> Tensor:
        logits_BTV = F.linear(self.final_norm(x_BTD), *self.padded_head())[..., : self.architecture.vocab_size]
        return softcap(logits_BTV.to(torch.promote_types(logits_BTV.dtype, torch.float32)), self.logit_cap)

    def padded_head(self) -> tuple[Tensor, Tensor | None]:
        """A GPU's fast kernels need a round vocabulary. The added rows are no parameters, and never scored."""
        weight_VD, bias_V = (self.embedding if self.head is None else self.head).weight, self.head_bias
        if not (extra := -len(weight_VD) % _VOCABULARY_MULTIPLE.get(weight_VD.device.type, 1)):
            return weight_VD, bias_V
        return F.pad(weight_VD, (0, 0, 0, extra)), None if bias_V is None else F.pad(bias_V, (0, extra))
