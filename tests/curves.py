"""Made-up curves of loss against learning rate. Each takes the octaves from its best rate, and gives the rise."""

import math


def bowl(octaves):
    return (0.06 if octaves > 0 else 0.03) * octaves**2


def sharp_v(octaves):
    return 0.09 * octaves if octaves > 0 else -0.07 * octaves


def cliff(octaves):
    """The loss falls until the run breaks down, and further up it diverges."""
    if octaves > 1.3:
        return None
    return min(0.9, 2.5 * octaves) if octaves > 0 else -0.05 * octaves + 0.02 * octaves**2


def flat_basin(octaves):
    return bowl(math.copysign(max(0, abs(octaves) - 1), octaves))


def lopsided(rng):
    """Slopes of up to 0.1 an octave, rounded over a quarter of an octave or more. Half of them end in a cliff."""
    below, above = rng.uniform(0.01, 0.1, 2)
    rounding = math.exp(rng.uniform(math.log(0.25), math.log(1.5)))
    edge = rng.uniform(0, 1.5) if rng.uniform() < 0.5 else math.inf
    wall = math.exp(rng.uniform(math.log(0.5), math.log(10)))

    def curve(octaves):
        if octaves > edge + 1:
            return None
        rise = (above if octaves > 0 else below) * (math.hypot(octaves, rounding) - rounding)
        return rise + min(1.0, wall * max(0, octaves - edge))

    return curve


def as_at_scale(rng):
    """The range of the curves that Li et al. 2025 (Step Law) measured from 215M to 1B parameters."""
    below = math.exp(rng.uniform(math.log(0.002), math.log(0.019)))
    above = math.exp(rng.uniform(math.log(0.003), math.log(0.077)))
    edge = rng.uniform(2, 3)
    return lambda octaves: None if octaves > edge else (above if octaves > 0 else below) * octaves**2
