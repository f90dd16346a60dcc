"""What modules leave as attributes during a training pass: `aux_loss`, `metrics` and `batch_sums`.

Sums are added up over all micro-batches and ranks before their module sees them, in `summarize_batch`. So what it
makes of them does not depend on how a batch is divided.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ablate.errors import UsageError
from ablate.model.transformer import Transformer

AUX_LOSS = "train/aux_loss"
_LEFT = frozenset({"aux_loss", "metrics", "batch_sums"})


class Reports:
    def __init__(self, model: Transformer) -> None:
        self._layer_of: dict[nn.Module, int | None] = dict.fromkeys(model.modules())
        self._by_layer = [list(block.modules()) for block in model.blocks]
        for index, modules in enumerate(self._by_layer):
            self._layer_of |= dict.fromkeys(modules, index)
        self._outside = [module for module, index in self._layer_of.items() if index is None]
        self.needs_whole_batch = any(hasattr(module, "summarize_batch") for module in self._layer_of)
        self._whole: dict[Any, Tensor] = {}
        self.begin()

    def begin(self) -> None:
        """Forget what an evaluation or a recomputed block has left."""
        self._losses: list[Tensor] = []
        self._metrics: dict[str, dict[int | None, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._sums: dict[Any, Tensor] = {}
        for module in self._layer_of:
            for name in _LEFT & vars(module).keys():
                del vars(module)[name]

    def after_block(self, index: int) -> None:
        """Collect the reports at once, since a looped block overwrites what it left."""
        for module in self._by_layer[index]:
            self._take_from(module)

    def after_model(self) -> None:
        for module in self._outside:
            self._take_from(module)

    def is_empty(self) -> bool:
        return not (self._losses or self._metrics or self._sums)

    def own_sums(self) -> Tensor:
        """The sums of this pass, in a row and with no gradient."""
        return torch.cat([sums.detach().flatten() for sums in self._sums.values()])

    def finish(
        self, like: Tensor, of_whole_batch: Callable[[Tensor], Tensor], parts: Tensor | float
    ) -> dict[str, Tensor]:
        """The sum of the auxiliary losses, and each metric's mean in each layer and over all.

        This pass is one of so many `parts`. Its loss is weighted down by that, so its sums' gradient is scaled up.
        """
        self._whole = {}
        if self._sums:
            totals = of_whole_batch(self.own_sums()).split([sums.numel() for sums in self._sums.values()])
            for (module, of_module), total in zip(list(self._sums.items()), totals, strict=True):
                self._whole[module] = total.view_as(of_module)
                module.summarize_batch(self._whole[module] + (of_module - of_module.detach()) * parts)
                self._take_from(module)
        found = {AUX_LOSS: torch.stack(self._losses).sum()} if self._losses else {}
        for name, by_layer in sorted(self._metrics.items()):
            means = {layer: _mean([value.to(like) for value in values]) for layer, values in by_layer.items()}
            found[f"plugin/{name}"] = _mean([value.to(like) for values in by_layer.values() for value in values])
            found |= {f"part/{name}/layer_{layer}": mean for layer, mean in means.items() if layer is not None}
        self._losses, self._sums = [], {}  # which hold the pass's graph
        return found

    @torch.no_grad()
    def after_step(self) -> None:
        for module, sums in self._whole.items():
            if hasattr(module, "after_step"):
                module.after_step(sums)

    def _take_from(self, module: nn.Module) -> None:
        left = vars(module)
        if _LEFT.isdisjoint(left):
            return
        if (loss := left.pop("aux_loss", None)) is not None:
            self._losses.append(loss.float().reshape(()))
        if (sums := left.pop("batch_sums", None)) is not None:
            if not hasattr(module, "summarize_batch"):
                raise UsageError(f"{type(module).__name__} sets batch_sums, and has no summarize_batch to take them.")
            self._sums[module] = self._sums.get(module, 0) + sums.float()
        for name, value in left.pop("metrics", {}).items():
            self._metrics[name][self._layer_of[module]].append(_as_number(name, value))


def _as_number(name: str, value: Tensor | float) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    if tensor.numel() and not tensor.untyped_storage().size():
        raise UsageError(f"The metric {name} is a parameter, which FSDP frees after its block. Report its .clone().")
    return tensor.float().mean()


def _mean(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean()
