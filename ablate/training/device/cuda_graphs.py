"""CUDA graphs: a small model's forward and backward pass as one launch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_WARMUP_PASSES = 3  # compiling and tuning must be over before the capture


class CapturedPass:
    """Each call overwrites the parameters' gradients in place, so they must never be set to None."""

    def __init__(self, backward: Callable[[Tensor, Tensor], Tensor], model: nn.Module, *batch: Tensor) -> None:
        self._batch = [tensor.clone() for tensor in batch]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARMUP_PASSES):
                backward(*self._batch)
                model.zero_grad()
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # On the stream of the warm-up, to which autograd has tied the parameters' gradients.
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._result = backward(*self._batch)

    def __call__(self, *batch: Tensor) -> Tensor:
        for captured, tensor in zip(self._batch, batch, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return self._result
