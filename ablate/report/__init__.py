"""Runs and verdicts, shown to people."""
