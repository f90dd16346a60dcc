"""Under `pytest --auto-precision`, Python imports this in every process that a test starts."""

from pretended_cpu import pretend

pretend()
