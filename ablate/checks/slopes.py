"""What a coordinate check measured, and whether it kept its size."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Quantity = Literal["activation", "change", "weight", "update"]
TITLES: dict[Quantity, str] = {
    "activation": "activations at the start",
    "change": "change in the activations",
    "weight": "matrices at the start",
    "update": "updates of the weights",
}
# A wrong rule is off by a power of 1/2 or more. Small models also have random terms that fade as they grow, so
# there is more room below.
LEAST_SLOPE, MOST_SLOPE = -0.4, 0.25
_FITTED = 3


@dataclass(frozen=True)
class Sizes:
    quantity: Quantity
    name: str
    values: list[float]  # one for each size of model


@dataclass(frozen=True)
class Coordinates:
    axis: str  # "width" or "depth"
    x: list[int]
    sizes: list[Sizes]

    def slope(self, sizes: Sizes) -> float:
        """The power of the model's size that these values go with. Only the largest sizes count, since the
        rules hold in the limit."""
        if not np.isfinite(sizes.values).all():
            return math.inf
        return float(np.polyfit(np.log(self.x[-_FITTED:]), np.log(sizes.values[-_FITTED:]), 1)[0])

    def is_off(self, sizes: Sizes) -> bool:
        # The branches of a deep model are unrelated at first, so they rightly add up to less and less.
        may_shrink = self.axis == "depth" and sizes.quantity == "activation"
        return self.slope(sizes) > MOST_SLOPE or (self.slope(sizes) < LEAST_SLOPE and not may_shrink)

    def fault(self, quantity: Quantity) -> str | None:
        off = [size for size in self.sizes if size.quantity == quantity and self.is_off(size)]
        if not off:
            return None
        worst = max(off, key=lambda line: abs(self.slope(line)))
        others = f", and {len(off) - 1} more are off" if len(off) > 1 else ""
        return f"{worst.name} goes as {self.axis}^{self.slope(worst):.2f}{others}."
