"""Looking at an architecture or a run: describe, survey, diagnose and check."""
