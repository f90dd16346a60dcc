"""What users' own tests call: `check` for a part, and `simulate` for a sweep's protocol."""

from ablate.inspect.check import Report, Result, check
from ablate.study.simulation import SimulatedRun, Simulation, simulate

__all__ = ["Report", "Result", "SimulatedRun", "Simulation", "check", "simulate"]
