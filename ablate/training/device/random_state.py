"""A run's own random state. Dropout takes no generator, so the state is put into torch's for as long as it is used."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class RandomState:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
        self._states = [generator.get_state() for generator in self._generators]
        with self.in_use():
            self.reseed(seed)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        of_process = self._exchange(self._states)
        try:
            yield
        finally:
            self._states = self._exchange(of_process)

    def reseed(self, seed: int) -> None:
        """Only while it is in use."""
        for generator in self._generators:
            generator.manual_seed(seed)

    def _exchange(self, states: list[Tensor]) -> list[Tensor]:
        before = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        return before
