"""Intervals, looks and verdicts."""
