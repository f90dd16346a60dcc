"""What users' own tests call, as in `assert not ablate.testing.check(["activation=mish"]).failures`."""

from ablate.inspect.check import Report, Result, check

__all__ = ["Report", "Result", "check"]
