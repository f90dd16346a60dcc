"""What users' own tests call: `check` for a part, and `simulate` for a sweep's protocol."""

from ablate.api.checking import check
from ablate.api.simulating import SimulatedRun, Simulation, simulate
from ablate.checks.parts import Report, Result

__all__ = ["Report", "Result", "SimulatedRun", "Simulation", "check", "simulate"]
